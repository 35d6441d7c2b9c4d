"""A scaling ladder: a sweep over `model.size`, with a power law that predicts the next size."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from config import get_config
from experiments.arms import as_file_name
from experiments.runs import Entry


def report_ladders(entries: Sequence[Entry], root: Path) -> Iterator[str]:
    """Report on each set of arms that differ only in `model.size`, with a length that grows with it."""
    ladders: dict[str, dict[int, Entry]] = defaultdict(dict)
    for entry in entries:
        config = get_config(entry["run_dirs"][0] + ".json")
        if config.model.parameter_count and config.training.tokens_per_parameter:
            name = re.sub(r"model\.size=\S+ ?", "", entry["arm"]).strip()
            ladders[name][config.model.parameter_count] = entry
    for name, by_size in ladders.items():
        if len(by_size) > 1:
            plot = root / (f"scaling-{as_file_name(name)}.png" if name else "scaling.png")
            yield f"The ladder of {name or 'sizes'} {fit_ladder(by_size, plot)}"


def fit_ladder(by_size: dict[int, Entry], plot: Path) -> str:
    """Fit and draw a power law, and return the end of a sentence about it."""
    sizes = sorted(by_size)
    scores = [by_size[size]["bits_per_byte"] for size in sizes]
    flops = [float(by_size[size]["flops"]) for size in sizes]
    plot.unlink(missing_ok=True)  # an earlier fit
    if any(entry["epochs"] > 1 for entry in by_size.values()):
        return "gets no law, since a size repeats data. Use more text."
    if scores != sorted(set(scores), reverse=True):
        return "gets no law, since the loss does not fall with each size. Use more seeds."
    exponent, log_factor = np.polyfit(np.log(flops), np.log(scores), deg=1)
    growth = sizes[-1] / sizes[-2]
    extended = np.array([*flops, flops[-1] * growth**2])  # since the tokens grow with the size
    law = np.exp(log_factor) * extended**exponent
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "training FLOPs", "ylabel": "validation bits per byte"})
    axes.semilogx(flops, scores, "o", extended, law, "--", extended[-1], law[-1], "*")
    axes.legend(["runs", "power law", "prediction"])
    figure.savefig(plot)
    return (
        f"fits bits per byte = {np.exp(log_factor):.4g} × FLOPs^{exponent:.4f}. For about "
        f"model.size={round(sizes[-1] * growth)} and {extended[-1]:.2e} FLOPs, it predicts {law[-1]:.4f}."
    )
