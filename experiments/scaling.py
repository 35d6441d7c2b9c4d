"""A scaling ladder: a sweep over `model.size`, with a power law that predicts the next size."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from config import Config, ModelConfig
from config.messages import markdown_table
from experiments.arms import Arm, key_of
from experiments.runs import Runner
from experiments.verdict import Outcome, figures, stored_settings
from launch.sizing import shape_for
from model.costs import count_costs
from model.variants import build_skeleton, count_size

COLUMNS = {"size": ",", "parameters": ",", "layers": ",", "width": ",", "tokens": ",", "FLOPs": ".2e"}
Rung = dict[str, Any]  # the `figures` of one size, with the COLUMNS and its `vocab_size`


def report_ladders(outcomes: Sequence[Outcome], runner: Runner) -> Iterator[str]:
    """Report on each set of arms that differ only in `model.size`, with a length that grows with it."""
    ladders: dict[Arm, list[Rung]] = defaultdict(list)
    for outcome in outcomes:
        config = runner.config(outcome.arm)
        if config.model.parameter_count and config.training.tokens_per_parameter:
            stored = stored_settings(outcome)
            rung = figures(outcome.runs) | {"size": config.model.parameter_count, "config": config}
            rung |= {"layers": stored["model"]["n_layers"], "width": stored["model"]["d_model"], "FLOPs": rung["flops"]}
            rest = tuple(override for override in outcome.arm.varied if key_of(override) not in ("model.size", "model"))
            ladders[replace(outcome.arm, varied=rest)].append(rung | {"vocab_size": stored["tokenizer"]["vocab_size"]})
    for arm, rungs in ladders.items():
        if len({rung["size"] for rung in rungs}) > 1:
            yield from [f"The ladder of {arm.name}:"] if arm.name else []
            plot = runner.root / (f"scaling-{arm.folder}.png" if arm.name else "scaling.png")
            yield report_ladder(sorted(rungs, key=lambda rung: rung["size"]), plot)


def report_ladder(rungs: Sequence[Rung], plot: Path) -> str:
    """Tabulate the rungs, fit a power law to them, predict the next size, and draw `plot`."""
    rows = [[*COLUMNS, "bits per byte"], *([*_cells(rung), f"{rung['bits_per_byte']:.4f}"] for rung in rungs)]
    obstacle = _obstacle(rungs)
    if obstacle:
        plot.unlink(missing_ok=True)  # an earlier fit
        return f"{markdown_table(rows)}\n\nNo law is fitted, since {obstacle}"
    following = _next_rung(rungs, rungs[-1]["config"])
    flops = np.array([rung["FLOPs"] for rung in (*rungs, following)], dtype=float)
    exponent, log_factor = np.polyfit(np.log(flops[:-1]), np.log([rung["bits_per_byte"] for rung in rungs]), deg=1)
    law = np.exp(log_factor) * flops**exponent
    rows.append([*_cells(following), "not run"])
    for row, cell in zip(rows, ["the law gives", *(f"{score:.4f}" for score in law)], strict=True):
        row.append(cell)

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    points = [(rung["FLOPs"], score) for rung in rungs for score in rung["scores"]]
    axes.semilogx(*zip(*points, strict=True), "o", label="runs")
    axes.semilogx(flops, law, "--", label=f"power law, exponent {exponent:.3f}")
    axes.semilogx(flops[-1], law[-1], "*", markersize=12, label="prediction")
    axes.set(xlabel="training FLOPs", ylabel="validation loss, in bits per byte")
    axes.legend()
    figure.savefig(plot, dpi=110)
    text = (
        f"The fitted law is bits per byte = {np.exp(log_factor):.4g} × FLOPs^{exponent:.4f}. For model.size="
        f"{following['size']}, it predicts {law[-1]:.4f}. A power law has no floor, so it is too hopeful further out."
    )
    if rungs[-1]["epochs"] * following["tokens"] > rungs[-1]["tokens"]:
        text += " The prediction assumes fresh text, and this corpus has too little for that size."
    return f"{markdown_table(rows)}\n\n{text}"


def _next_rung(rungs: Sequence[Rung], config: Config) -> Rung:
    """Work out the size after the last. Its stages are taken to save the same share of FLOPs as the last one's."""
    last = rungs[-1]
    size = round(last["size"] ** 2 / rungs[-2]["size"])
    shapes: list[ModelConfig] = [shape_for(each, last["vocab_size"], config.model) for each in (last["size"], size)]
    models = [build_skeleton(shape, last["vocab_size"]) for shape in shapes]
    before, costs = (count_costs(model, config.model.seq_len) for model in models)
    tokens = round((config.training.tokens_per_parameter or 0) * count_size(models[1]))
    flops = tokens * last["flops_per_token"] * costs.flops_per_token / before.flops_per_token
    return dict(zip(COLUMNS, (size, costs.parameters, costs.layers, costs.width, tokens, flops), strict=True))


def _obstacle(rungs: Sequence[Rung]) -> str | None:
    for rung in rungs:
        if rung["epochs"] > 1:
            return f"the size {rung['size']:,} repeats data. Use more text, or lower training.tokens_per_parameter."
    for smaller, larger in pairwise(rungs):
        if larger["bits_per_byte"] >= smaller["bits_per_byte"]:
            return f"the loss does not fall up to the size {larger['size']:,}. Use more seeds, or --tune optimizer.lr."
    return None


def _cells(rung: Rung) -> list[str]:
    return [format(rung[name], form) for name, form in COLUMNS.items()]
