"""Continue a prompt, or chat. Sampling follows the model's generation settings, unless a flag says otherwise."""

import argparse
import re

from config import GenerationConfig, run_command
from config.arguments import MODEL_HELP, add_allow_changed_model, count

ESCAPES = {r"\n": "\n", r"\r": "\r", r"\t": "\t", r"\\": "\\"}


def unescape(text: str) -> str:
    """Turn the two characters that a shell passes on for '\\n' into one."""
    return re.sub(r"\\.", lambda match: ESCAPES.get(match[0], match[0]), text)


def main() -> None:
    """Read the command line, and run."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--prompt", action="append", default=[], metavar="TEXT", help="repeat it for a batch")
    parser.add_argument("--chat", action="store_true", help="hold a conversation; with --prompt, answer once")
    parser.add_argument("--system", metavar="TEXT", help="a chat's system turn")
    parser.add_argument("--input", metavar="FILE", help="answer each row's question, messages or prompt, as JSONL")
    parser.add_argument("--question-key", action="append", metavar="FIELD", help="a field of the prompt")
    parser.add_argument("--output", metavar="FILE", help="write the replies as JSONL to this new file")
    parser.add_argument("--samples", type=count, metavar="K", help="make K replies to each prompt, as JSONL")
    parser.add_argument("--device", default="auto", help="auto, cpu, mps or cuda")
    for key, setting in GenerationConfig.model_fields.items():
        if key != "stop":
            parser.add_argument("--" + key.replace("_", "-"), help=setting.description)
    stop = r"a string that ends the output, and is left out of it; \n, \r, \t and \\ are escapes"
    parser.add_argument("--stop", action="append", type=unescape, metavar="TEXT", help=stop)
    add_allow_changed_model(parser)
    arguments = parser.parse_args()
    if (arguments.output or arguments.samples) and not (arguments.input or arguments.prompt):
        parser.error("--output and --samples need --input or --prompt")

    from generation.terminal import run_in_terminal  # only now, so that --help does not wait for torch

    run_in_terminal(arguments)


if __name__ == "__main__":
    run_command(main)
