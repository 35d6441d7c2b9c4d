"""Whether `sweep.py --verdict` can be trusted: arms whose multipliers are known beforehand, and two real changes.

The runs are kept under --out, where the sweeps share their baseline, and the same command again trains nothing.
"""

import json
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.setting import corpus_overrides, corpus_parser, hardware, table
from config import get_config
from experiments.arms import Arm
from experiments.multiplier import find_multiplier
from experiments.revisions import freeze, working_tree
from experiments.sweep import sweep

STEPS, BATCH, SEEDS, POOL = 160, 8, 3, 8
RATES = "0.002,0.006,0.018,0.054,0.16"
SETTINGS = {
    "model": {"seq_len": 64, "d_model": 48, "n_layers": 2, "q_head": 2, "kv_head": 1, "d_ff": 128},
    "tokenizer": {"vocab_size": 512, "sample_bytes": 2_000_000},
    "data": {"validation_max_bytes": 60_000},
    "training": {"batch_size": BATCH, "max_steps": STEPS, "validate_every": 0},
    "logging": {"sample_prompts": []},
    "runtime": {"compile": False, "cpu_precision": "fp32"},
}
WASTE_HALF = b"""
whole = TrainStep.forward_backward

def wasting_half(self, batch, *rest):
    batch.targets[len(batch.targets) // 2 :] = IGNORED
    return whole(self, batch, *rest)

TrainStep.forward_backward = wasting_half
"""


def coverage(base: dict[str, Any], other: dict[str, Any]) -> str:
    """How often the interval holds 1, over every choice of seeds for two arms that differ in nothing else."""
    rungs = sorted((base, *base["lengths"]), key=lambda rung: rung["flops"])
    flops, scores = [rung["flops"] for rung in rungs], np.array([rung["scores"] for rung in rungs])
    choices = [list(seeds) for seeds in combinations(range(POOL), SEEDS)]
    found = [
        find_multiplier(flops, scores[:, ours].tolist(), other["flops"], [other["scores"][seed] for seed in theirs])
        for ours in choices
        for theirs in choices
    ]
    share = np.mean([(each.low or 0) <= 1 <= (each.high or np.inf) for each in found])
    return f"The interval holds 1 in {share:.1%} of {len(found):,} comparisons, drawn from {POOL} seeds a side."


def main() -> None:
    """Read the command line, and run."""
    parser = corpus_parser(__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark-verdicts"), help="use another for each corpus")
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    out = arguments.out
    config = get_config(
        SETTINGS, [*corpus_overrides(arguments), f"run_dir={out}", f"tokenizer.file={out}/tokenizer.json"]
    )

    def judged(*arms: str | Arm, **options: Any) -> dict[str, Any]:
        sweep(config, arms=arms, verdict=True, jobs=arguments.jobs, **options)
        return json.loads((out / "results.json").read_bytes())["arms"]

    files, origin = working_tree()
    edited = freeze(files | {"training/step.py": files["training/step.py"] + WASTE_HALF}, origin, out)
    arms = judged(
        "base",
        f"twice-as-long training.max_steps={2 * STEPS} seed=200",  # with the baseline's seeds it would be exactly 1
        Arm("half-wasted", code=edited),
        Arm("doubled-and-half-wasted", (f"training.batch_size={2 * BATCH}",), code=edited),
        "speedrun model.variant=speedrun",
    )
    seeds_only = judged("base", "other seed=100", seeds=POOL)
    optimizers = judged("adamw optimizer.name=adamw", "muon", tune=[f"optimizer.lr={RATES}"], lengths=[0.5, 2, 4])

    entries = [*arms.items(), ("other", seeds_only["other"]), *optimizers.items()]
    rows = [
        (name, " ".join(each["tuned"]), f"{each['bits_per_byte']:.4f}", each["verdict"] or "") for name, each in entries
    ]
    print(f"\nOn {hardware()}\n\n{table(('Arm', 'Tuned', 'Bits per byte', 'Verdict'), rows)}\n")
    print(coverage(seeds_only["base"], seeds_only["other"]))


if __name__ == "__main__":
    main()
