"""Write a model for transformers or llama.cpp, with any LoRA adapters merged, or write the adapters for peft."""

import argparse

from config import run_command
from config.arguments import MODEL_HELP, add_allow_changed_model


def main() -> None:
    """Read the command line, and run."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--format", choices=("transformers", "gguf", "peft"), default="transformers")
    parser.add_argument("--out", required=True, metavar="PATH", help="a new folder, or for GGUF a new file")
    parser.add_argument("--dtype", choices=("fp32", "fp16", "bf16", "q8_0"), default="fp32", help="q8_0 is for GGUF")
    add_allow_changed_model(parser)
    arguments = parser.parse_args()

    from interop import export_model

    out = export_model(arguments.model, arguments.format, arguments.out, arguments.allow_changed_model, arguments.dtype)
    print(out)


if __name__ == "__main__":
    run_command(main)
