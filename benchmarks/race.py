"""Learning per token and per second. `train` runs the races, and `clock` turns their tokens into seconds.

Results are kept under --out, so the same command again trains nothing.
"""

import argparse
import json
import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from benchmarks import race_clock
from benchmarks.peer_race import train_peer
from benchmarks.peers import Nanochat, NanochatRecipe, Peer, Transformers, nanochat_commit, nanochat_dtype
from benchmarks.race_clock import Entry
from benchmarks.setting import corpus_overrides, corpus_parser, hardware, table
from checkpoint import write_atomically
from config import Config, UserError, get_config, given_settings
from experiments.jobs import run_one
from launch import World, make_plan
from launch.memory import keep_freed_memory

STEPS = {"short": 244, "long": 977, "full": 3906}
# A name such as speedrun-8x200 is a whole run, schedule included, of 200 steps of 8 sequences. These lengths aim
# at nanochat's final score on the corpora of docs/benchmarks.md.
ENTRIES = {
    "short": ["nanochat", "transformers", "standard", "speedrun", "speedrun-8x200"],
    "long": ["nanochat", "standard-16x1200", "speedrun", "speedrun-16x480"],
    "full": ["nanochat", "standard", "speedrun", "speedrun-16x1500"],
}
NAME = re.compile(r"nanochat|transformers|(standard|speedrun)(?:-(\d+)x(\d+))?")
NANOCHAT_RECIPE = NanochatRecipe(0.03, 0.225, 0.006, 0.75, weight_decay=0.1, warmup_steps=5)  # the best that we found
TRANSFORMERS_LR = 0.003


def entry_config(arguments: argparse.Namespace, length: str, name: str) -> Config:
    """The settings of one run in the race of this length."""
    match = NAME.fullmatch(name)
    if not match:
        raise UserError(f"{name} is not nanochat, transformers, standard, speedrun, or a name like speedrun-8x200.")
    variant, batch_size, steps = match.groups()
    folder = Path(arguments.out, length)
    overrides = [*corpus_overrides(arguments), f"tokenizer.file={folder / 'tokenizer.json'}"]
    overrides += [f"run_dir={folder / name}", f"training.max_steps={steps or STEPS[length]}"]
    overrides += ["training.validate_every=1000", "training.checkpoint_every=1000"]
    if variant:
        overrides.append(f"model.variant={variant}")
    if batch_size:
        overrides += [f"training.batch_size={batch_size}", f"training.micro_batch_size={batch_size}"]
    return get_config("race", overrides + arguments.set)


def train(arguments: argparse.Namespace, config: Config, name: str) -> dict[str, Any]:
    """The tokens and the bits per byte at each validation of a run, which is trained unless its result is there."""
    file = Path(f"{config.run_dir}.result.json")
    inputs = {"settings": given_settings(config)}
    recipe = replace(NANOCHAT_RECIPE, **arguments.nanochat_recipe)
    if name == "nanochat":
        commit = nanochat_commit(arguments.nanochat)
        inputs["nanochat"] = asdict(recipe) | {"commit": commit, "dtype": nanochat_dtype(config)}
    if file.exists() and json.loads(file.read_text()).get("inputs") == inputs:
        return json.loads(file.read_text())

    if name in ("nanochat", "transformers"):
        plan = make_plan(config, World())
        keep_freed_memory()
        torch.manual_seed(config.seed)
        peer: Peer
        if name == "nanochat":
            peer = Nanochat(config, plan.tokenizer.vocab_size, arguments.nanochat, recipe)
        else:
            peer = Transformers(config, plan.tokenizer.vocab_size, TRANSFORMERS_LR)
        curve: dict[str, Any] = train_peer(peer, plan)
    else:
        result = run_one(config)
        curve = {"tokens": result.tokens, "bits_per_byte": result.scores}
    write_atomically(file, json.dumps(curve | {"inputs": inputs}))
    return curve


def run(arguments: argparse.Namespace) -> str:
    """Train or clock the chosen entries, and return the table."""
    entries = []
    for length in arguments.length or ["short"]:
        for name in arguments.only or ENTRIES[length]:
            if name != "nanochat" or arguments.nanochat:
                entries.append(Entry(length, name, entry_config(arguments, length, name)))
    if arguments.action == "clock":
        return race_clock.report(entries, arguments.rounds, arguments.nanochat, Path(arguments.out, "race.png"))
    rows = []
    for entry in entries:
        curve = train(arguments, entry.config, entry.name)
        rows.append((entry.length, entry.name, f"{curve['tokens'][-1]:,}", f"{curve['bits_per_byte'][-1]:.4f}"))
    return table(("Race", "Trainer", "Tokens", "Bits per byte"), rows)


def main() -> None:
    """Read the command line, and print the table."""
    parser = corpus_parser(__doc__)
    parser.add_argument("action", nargs="?", choices=("train", "clock"), default="train")
    parser.add_argument("--length", action="append", choices=STEPS, help="default: short. Repeat it for several.")
    parser.add_argument("--only", action="append", metavar="NAME", help="such as nanochat, standard or speedrun-8x200")
    parser.add_argument("--nanochat", metavar="PATH", help="your own checkout of nanochat, to race against")
    parser.add_argument("--nanochat-recipe", type=json.loads, default={}, help='such as {"matrix_lr": 0.02}')
    parser.add_argument("--rounds", type=int, default=21, help="of the clock. Medians of 7 vary by 15%% on a busy CPU.")
    parser.add_argument("--set", action="append", default=[], help="a setting for all runs, such as seed=24")
    parser.add_argument("--out", default="runs/benchmark-race", help="use another for other data, code or --set")
    arguments = parser.parse_args()
    fields = asdict(NANOCHAT_RECIPE).keys()
    if not isinstance(arguments.nanochat_recipe, dict) or arguments.nanochat_recipe.keys() - fields:
        parser.error(f"--nanochat-recipe takes a JSON object with some of {', '.join(fields)}.")
    try:
        peer = f", with nanochat at {nanochat_commit(arguments.nanochat)}" if arguments.nanochat else ""
        print(f"\nOn {hardware()}{peer}\n\n{run(arguments)}")
    except UserError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
