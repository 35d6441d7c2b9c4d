"""Greedy generation beside transformers' `generate`, on the same weights, in interleaved rounds."""

import argparse
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from statistics import median

import torch
from transformers import AutoModelForCausalLM

from benchmarks.setting import hardware, table, with_spread
from config import GenerationConfig, get_config
from interop import export_model, load_model
from model.sampling import Sample, grow
from training import train_model

NEW_TOKENS = 64


def compare(label: str, name: str, rounds: int) -> tuple[str, ...]:
    """One row of the table: both speeds, their ratio, and whether the ids are equal."""
    (ours, tokenizer), theirs = load_model(name), AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = torch.tensor([tokenizer.encode_prompt("The function returns a list of")])
    options = {"do_sample": False, "max_new_tokens": NEW_TOKENS, "eos_token_id": None, "pad_token_id": 0}
    our_speeds, their_speeds = [], []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        sample = Sample(prompt[0].tolist(), NEW_TOKENS, stop_ids=(), seed=None)
        list(grow(ours, [sample], GenerationConfig(temperature=0), ours.vocab_size))
        middle = time.perf_counter()
        expected = theirs.generate(prompt, attention_mask=torch.ones_like(prompt), **options)[0, prompt.size(1) :]
        our_speeds.append(NEW_TOKENS / (middle - start))
        their_speeds.append(len(expected) / (time.perf_counter() - middle))
    ratios = [a / b for a, b in zip(our_speeds[1:], their_speeds[1:], strict=True)]  # the first round warms up
    same = "yes" if sample.ids == expected.tolist() else "no"
    return label, f"{median(our_speeds):.0f}", f"{median(their_speeds):.0f}", with_spread(ratios), same


def main() -> None:
    """Read the command line, and run."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a transformers folder or a Hub name")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        train_model(get_config("demo", [f"run_dir={folder}/run", "training.max_steps=20", "runtime.device=cpu"]))
        demo = export_model(f"{folder}/run", "transformers", Path(folder, "export"))
        rows = [compare("the demo's", str(demo), 15), compare(arguments.model, arguments.model, 5)]
    print(f"\nOn {hardware()}\n\n" + table(("Model", "Our tokens/s", "transformers'", "Ratio", "Same ids"), rows))


if __name__ == "__main__":
    main()
