"""Learning per token and per second: the races, the ablations, and checks of the rule for the learning rates.

Runs are kept under --out, so the same command again trains nothing.
"""

import argparse
import json
from dataclasses import asdict, replace
from pathlib import Path
from statistics import mean
from typing import Any, get_args

import torch

from benchmarks import race_clock
from benchmarks.peer_race import train_peer
from benchmarks.peers import Nanochat, NanochatRecipe, Peer, Transformers, nanochat_commit, nanochat_dtype
from benchmarks.setting import corpus_overrides, corpus_parser, hardware, table
from checkpoint import write_atomically
from config import Config, UserError, get_config, given_settings
from config.model import Ingredient
from experiments.comparison import Result
from experiments.sweep import run_one
from launch import World, make_plan
from launch.recipe import muon_defaults
from training.memory import keep_freed_memory

SPEEDRUN = "model.variant=speedrun"
STEPS = {"short": 244, "long": 977}
SEEDS = {"short": (23, 24, 25), "long": (23,)}
VALIDATE_EVERY = {"short": 61, "long": 122}
PLOTTED = ("standard", "speedrun", "sprint", "nanochat", "transformers")  # other runs are validated only at the end
# The batch size and the steps of the shortened speedrun, which on the books just reaches nanochat's score in fp32.
SPRINTS = {"short": (8, 256), "long": (16, 608)}
# The best of our search in the short race, which docs/benchmarks.md lists.
NANOCHAT_RECIPE = NanochatRecipe(0.03, 0.225, 0.006, 0.75, weight_decay=0.1, warmup_steps=5)
TRANSFORMERS_LR = 0.003
ABLATIONS = {
    "the original Muon": ["optimizer.muon_update=original"],
    "AdamW in place of Muon": ["optimizer.name=adamw"],
    "no QK-norm": ["model.qk_norm=false"],
    "tied head": ["model.tie_embeddings=true"],
    "constant learning rate": ["optimizer.schedule=constant"],
    "cosine schedule": ["optimizer.schedule=cosine"],
    "no weight decay": ["optimizer.weight_decay=0"],
    "AdamW betas 0.9 and 0.95": ["optimizer.betas=[0.9, 0.95]"],
    "Muon momentum 0.95": ["optimizer.momentum=0.95"],
}


class Runs:
    """Runs that share a preset, a corpus and a tokenizer. Each is trained once, and then read from its folder."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.out = arguments, Path(arguments.out)
        self.shared = [*corpus_overrides(arguments), f"tokenizer.file={self.out}/tokenizer.json"]

    def config(self, length: str, name: str, overrides: list[str], seed: int = 23) -> Config:
        """The settings of the run `name` in the race of this `length`."""
        is_plotted = seed == SEEDS[length][0] and name.split()[0] in PLOTTED
        every = VALIDATE_EVERY[length] if is_plotted else 0
        race = [f"training.max_steps={STEPS[length]}", f"training.validate_every={every}"]
        place = [f"run_dir={self.out}/{length}/{name.replace(' ', '-')}/seed-{seed}", f"seed={seed}"]
        return get_config("race", [*self.shared, *race, *place, *self.arguments.set, *overrides])

    def ours(self, length: str, name: str, overrides: list[str], seed: int = 23) -> Result:
        """A run of Firstlight, through `train.py`."""
        return run_one(self.config(length, name, overrides, seed))

    def sprint(self, length: str, seed: int = 23) -> Result:
        """A whole speedrun, schedule included, that is only long enough for nanochat's final score."""
        batch_size, steps = self.arguments.sprint or SPRINTS[length]
        overrides = [f"training.{key}={batch_size}" for key in ("batch_size", "micro_batch_size")]
        overrides += [SPEEDRUN, f"training.max_steps={steps}"]
        return self.ours(length, f"sprint {batch_size}x{steps}", overrides, seed)

    def nanochat_recipe(self) -> NanochatRecipe:
        """Our best, with the changes in --nanochat-recipe."""
        return replace(NANOCHAT_RECIPE, **self.arguments.nanochat_recipe)

    def peer_file(self, length: str, name: str) -> tuple[Path, dict[str, Any]]:
        """Where a peer's result is kept, and all that it depends on."""
        recipe: dict[str, Any] = {"lr": TRANSFORMERS_LR}
        if name == "nanochat":
            recipe = asdict(self.nanochat_recipe()) | {"commit": nanochat_commit(self.arguments.nanochat)}
            recipe["dtype"] = nanochat_dtype(self.config(length, name, []))
        file = self.out / length / name / f"{'-'.join(map(str, recipe.values()))}.json"
        return file, given_settings(self.config(length, name, []))

    def peer(self, length: str, name: str) -> Result:
        """A run of nanochat or transformers, in this process."""
        file, settings = self.peer_file(length, name)
        if not file.exists() or json.loads(file.read_text())["settings"] != settings:
            config = self.config(length, name, [])
            tokenizer = make_plan(config, World()).tokenizer
            keep_freed_memory()
            torch.manual_seed(config.seed)
            peer: Peer
            if name == "nanochat":
                peer = Nanochat(config, tokenizer.vocab_size, self.arguments.nanochat, self.nanochat_recipe())
            else:
                peer = Transformers(config, tokenizer.vocab_size, TRANSFORMERS_LR)
            write_atomically(file, json.dumps({"settings": settings, "curve": train_peer(peer, config, tokenizer)}))
        return Result(**json.loads(file.read_text())["curve"])

    def race(self, length: str) -> dict[str, list[Result]]:
        """Each trainer's runs, one for each seed."""
        seeds = SEEDS[length]
        results = {
            "standard": [self.ours(length, "standard", [], seed) for seed in seeds],
            "speedrun": [self.ours(length, "speedrun", [SPEEDRUN], seed) for seed in seeds],
        }
        if self.arguments.nanochat:
            results["nanochat"] = [self.peer(length, "nanochat")]
            results["speedrun, shortened"] = [self.sprint(length)]
        if length == "short":
            results["transformers"] = [self.peer(length, "transformers")]
        return results


def race(runs: Runs, lengths: list[str]) -> str:
    """The final scores."""
    rows = []
    for length in lengths:
        for name, results in runs.race(length).items():
            scores = [result.bits_per_byte[-1] for result in results]
            each = ", ".join(f"{score:.4f}" for score in scores)
            rows.append((length, name, f"{results[0].tokens[-1]:,}", f"{mean(scores):.4f}", each))
    return table(("Race", "Trainer", "Tokens", "Bits per byte", "Seeds"), rows)


def clock(runs: Runs, lengths: list[str]) -> str:
    """The races in seconds, and their plot."""
    races = {length: runs.race(length) for length in lengths}
    batch_sizes = {length: (runs.arguments.sprint or SPRINTS[length])[0] for length in lengths}
    config = runs.config("short", "clock", [])
    return race_clock.report(config, races, batch_sizes, runs.arguments.nanochat, runs.out / "race.png")


def ablate(runs: Runs, lengths: list[str]) -> str:
    """One change at a time to the standard recipe."""
    rows = []
    for length in lengths:
        default = runs.ours(length, "standard", []).bits_per_byte[-1]
        for name, overrides in ABLATIONS.items():
            score = runs.ours(length, name, overrides).bits_per_byte[-1]
            rows.append((length, name, f"{score:.4f}", f"{score - default:+.4f}"))
    return table(("Race", "Change", "Bits per byte", "Difference"), rows)


def ingredients(runs: Runs, lengths: list[str]) -> str:
    """The speedrun variant, whole and without each of its additions."""
    changes = {"speedrun": [SPEEDRUN]}
    changes |= {f"without {name}": [SPEEDRUN, f'model.leave_out=["{name}"]'] for name in get_args(Ingredient)}
    scores = {
        name: [runs.ours(length, name, overrides).bits_per_byte[-1] for length in lengths]
        for name, overrides in changes.items()
    }
    costs = race_clock.costs(runs.config("short", "clock", []), changes)
    rows = []
    for name, own in scores.items():
        cells = [f"{score:.4f} ({score - whole:+.4f})" for score, whole in zip(own, scores["speedrun"], strict=True)]
        rows.append((name, *cells, *costs[name]))
    return table(("Model", *(f"The {length} race" for length in lengths), "Parameters", "Memory", "Step time"), rows)


def check_learning_rates(runs: Runs, lengths: list[str]) -> str:
    """The same run with every learning rate halved, and doubled."""
    rows = []
    for length in lengths:
        config = runs.config(length, "standard", [])
        lr = config.optimizer.lr or muon_defaults(config, config.training.max_steps or 0)["lr"]
        changes = {"halved": [f"optimizer.lr={lr / 2}"], "standard": [], "doubled": [f"optimizer.lr={lr * 2}"]}
        scores = [runs.ours(length, name, overrides).bits_per_byte[-1] for name, overrides in changes.items()]
        rows.append((length, f"{lr:.4f}", *(f"{score:.4f}" for score in scores), f"{1 - min(scores) / scores[1]:.2%}"))
    return table(("Race", "Learning rate", "Halved", "Default", "Doubled", "Best gain"), rows)


EXPERIMENTS = {
    "race": race,
    "clock": clock,
    "ablate": ablate,
    "ingredients": ingredients,
    "rates": check_learning_rates,
}


def make_parser() -> argparse.ArgumentParser:
    """The command line."""
    parser = corpus_parser(__doc__)
    parser.add_argument("experiment", nargs="?", choices=EXPERIMENTS, default="race")
    parser.add_argument("--length", action="append", choices=STEPS, help="default: short. Give it twice for both.")
    parser.add_argument("--nanochat", metavar="PATH", help="your own checkout of nanochat, to race against")
    parser.add_argument("--nanochat-recipe", type=json.loads, default={}, help='such as {"matrix_lr": 0.02}')
    parser.add_argument("--sprint", type=int, nargs=2, metavar=("BATCH", "STEPS"), help="of the shortened speedrun")
    parser.add_argument("--set", action="append", default=[], help="a setting for all runs")
    parser.add_argument("--out", default="runs/benchmark-race", help="use another for each corpus and each --set")
    return parser


def main() -> None:
    """Run one experiment, and print its table."""
    parser = make_parser()
    arguments = parser.parse_args()
    runs, lengths = Runs(arguments), arguments.length or ["short"]
    try:
        runs.nanochat_recipe()
    except TypeError:
        parser.error(f"--nanochat-recipe takes a JSON object with some of {', '.join(asdict(NanochatRecipe()))}.")
    try:
        peer = f", with nanochat at {nanochat_commit(arguments.nanochat)}" if arguments.nanochat else ""
        print(f"\nOn {hardware()}{peer}\n\n{EXPERIMENTS[arguments.experiment](runs, lengths)}")
    except UserError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
