"""A scaling ladder: a sweep over `model.size`, with a power law that predicts the next size."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from checkpoint import RunFolder
from config import read_json
from config.messages import markdown_table
from experiments.arms import Arm, key_of
from experiments.verdict import Outcome
from launch.sizing import shape_for
from model.costs import count_costs
from model.variants import build_skeleton, count_size


def report_ladders(outcomes: Sequence[Outcome], root: Path) -> Iterator[str]:
    """Report on each set of arms that differ only in `model.size`, with a length that grows with it."""
    ladders: dict[Arm, dict[int, Outcome]] = defaultdict(dict)
    for outcome in outcomes:
        config = outcome.runs.configs[0]
        if config.model.parameter_count and config.training.tokens_per_parameter:
            rest = tuple(override for override in outcome.arm.varied if key_of(override) not in ("model.size", "model"))
            ladders[replace(outcome.arm, varied=rest)][config.model.parameter_count] = outcome
    for arm, by_size in ladders.items():
        if len(by_size) > 1:
            yield f"The ladder of {arm.name or 'sizes'}:"
            yield from _report(by_size, root / (f"scaling-{arm.folder}.png" if arm.name else "scaling.png"))


def _report(by_size: dict[int, Outcome], plot: Path) -> list[str]:
    sizes = sorted(by_size)
    rungs = [by_size[size].runs.figures() for size in sizes]
    scores = [rung["bits_per_byte"] for rung in rungs]
    rows = [["size", "parameters", "tokens", "FLOPs", "bits per byte"]]
    for size, rung, score in zip(sizes, rungs, scores, strict=True):
        counts = (size, rung["parameters"], rung["tokens"])
        rows.append([*(f"{count:,.0f}" for count in counts), f"{rung['flops']:.2e}", f"{score:.4f}"])
    plot.unlink(missing_ok=True)  # an earlier fit
    if any(rung["epochs"] > 1 for rung in rungs):
        return [markdown_table(rows), "No law is fitted, since a size repeats data. Use more text."]
    if scores != sorted(set(scores), reverse=True):
        return [markdown_table(rows), "No law is fitted, since the loss does not fall with each size. Use more seeds."]

    following = round(sizes[-1] ** 2 / sizes[-2])
    flops = np.array([rung["flops"] for rung in rungs], dtype=float)
    exponent, log_factor = np.polyfit(np.log(flops), np.log(scores), deg=1)
    flops = np.append(flops, flops[-1] * _growth(by_size[sizes[-1]], sizes[-1], following))
    law = np.exp(log_factor) * flops**exponent
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    axes.semilogx(flops[:-1], scores, "o", flops, law, "--", flops[-1], law[-1], "*")
    axes.set(xlabel="training FLOPs", ylabel="validation bits per byte")
    axes.legend(["runs", f"power law, exponent {exponent:.3f}", "prediction"])
    figure.savefig(plot, dpi=110)
    return [
        markdown_table(rows),
        f"The fit is bits per byte = {np.exp(log_factor):.4g} × FLOPs^{exponent:.4f}. For model.size={following} "
        f"and {flops[-1]:.2e} FLOPs of fresh text, it predicts {law[-1]:.4f}. Further out, a power law is too hopeful.",
    ]


def _growth(outcome: Outcome, size: int, following: int) -> float:
    """Work out how many times the FLOPs of this run the one of the following size would take."""
    config = outcome.runs.configs[0]
    vocab_size = read_json(RunFolder(config.run_dir).checkpoint_paths()[-1] / "manifest.json")["vocab_size"]
    models = [build_skeleton(shape_for(each, vocab_size, config.model), vocab_size) for each in (size, following)]
    before, after = (count_size(model) * count_costs(model, config.model.seq_len).flops_per_token for model in models)
    return after / before
