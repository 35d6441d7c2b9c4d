"""The races in seconds. A run's own clock drifts with the machine's load, so its tokens are converted to seconds at
speeds that were measured side by side, in interleaved rounds. A staged run takes the sum of its stages' seconds.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks.setting import table, with_spread
from benchmarks.speed import EAGER, NANOCHAT, OURS, SPEEDRUN, Rounds, contest, format_contest
from config import Config

STEPS = 8  # in a round
CONTESTANTS = {"standard": OURS, "speedrun": SPEEDRUN, "nanochat": NANOCHAT, "transformers": EAGER}
COLORS = {"standard": "C0", "speedrun": "C2", "nanochat": "C1", "transformers": "C7"}


@dataclass(frozen=True)
class Entry:
    """One run in one race."""

    length: str
    name: str
    config: Config

    @property
    def trainer(self) -> str:
        """The name without a batch and a length."""
        return self.name.partition("-")[0]

    @property
    def contestant(self) -> str:
        """The name under which its speed is measured. Runs that differ only in their length share one."""
        batch_size = self.config.training.batch_size
        return CONTESTANTS[self.trainer] + ("" if batch_size == 16 else f", batch of {batch_size}")

    def curve(self) -> dict[str, Any] | None:
        """Its tokens and bits per byte at each validation, if it has been trained."""
        file = Path(f"{self.config.run_dir}.result.json")
        return json.loads(file.read_text()) if file.exists() else None

    def seconds(self, reports: Rounds) -> list[float]:
        """Its training time, at each round's speed."""
        tokens = (self.config.training.max_steps or 0) * self.config.batch_tokens
        return [tokens / report["speed"] for report in reports[self.contestant][1:]]


def report(entries: list[Entry], rounds: int, nanochat: str | None, plot: Path) -> str:
    """Measure the speeds, draw the runs that have been trained, and return the tables."""
    overrides = {}
    for entry in entries:
        size = entry.config.training.batch_size
        overrides[entry.contestant] = [f"training.batch_size={size}", f"training.micro_batch_size={size}"]
        overrides[entry.contestant].append(f"model.variant={entry.config.model.variant}")
    reports = contest(entries[0].config, list(overrides), rounds, STEPS, nanochat, overrides)
    tables = f"{format_contest(entries[0].config, reports)}\n\n{format_seconds(entries, reports)}"
    trained = [entry for entry in entries if entry.curve()]
    if not trained:
        return tables
    draw(trained, reports, plot)
    return f"{tables}\n\nThe plot is {plot}."


def format_seconds(entries: list[Entry], reports: Rounds) -> str:
    """Each run's training seconds, also as a fraction of nanochat's."""
    nanochat = {entry.length: entry.seconds(reports) for entry in entries if entry.name == "nanochat"}
    rows = []
    for entry in entries:
        seconds = entry.seconds(reports)
        fraction = ""
        if entry.length in nanochat and entry.name != "nanochat":
            fraction = with_spread(np.divide(seconds, nanochat[entry.length]).tolist())
        curve = entry.curve()
        score = f"{curve['bits_per_byte'][-1]:.4f}" if curve else "not trained"
        rows.append((entry.length, entry.name, score, f"{median(seconds):.0f}", fraction))
    return table(("Race", "Trainer", "Bits per byte", "Seconds", "Over nanochat's"), rows)


def seconds_at(tokens: list[int], rounds: list[dict[str, Any]]) -> Any:
    """The seconds by which a run has read each of these counts of tokens, of which the last is its length."""
    speeds = np.median([each["stage_speeds"] for each in rounds], axis=0)
    stage_tokens = np.array(rounds[0]["stage_shares"]) * tokens[-1]
    return np.interp(tokens, [0, *stage_tokens.cumsum()], [0, *(stage_tokens / speeds).cumsum()])


def draw(entries: list[Entry], reports: Rounds, path: Path) -> None:
    """One panel for each race. A shortened run is dashed, and nanochat's final score is dotted."""
    from matplotlib.figure import Figure  # slow to import

    lengths = list(dict.fromkeys(entry.length for entry in entries))
    figure = Figure(figsize=(5 * len(lengths), 3.8), layout="constrained")
    panels = dict(zip(lengths, figure.subplots(1, len(lengths), squeeze=False)[0], strict=True))
    for entry in entries:
        axes = panels[entry.length]
        curve = entry.curve() or {}
        seconds = seconds_at(curve["tokens"], reports[entry.contestant][1:])
        line = "-" if entry.name == entry.trainer else "--"
        axes.plot(seconds, curve["bits_per_byte"], line, color=COLORS[entry.trainer], marker=".", label=entry.name)
        if entry.name == "nanochat":
            axes.axhline(curve["bits_per_byte"][-1], color=COLORS["nanochat"], linestyle=":", linewidth=1)
    for length, axes in panels.items():
        axes.set(title=f"The {length} race", xlabel="seconds of training", ylabel="bits per byte", xlim=(0, None))
        axes.legend()
    figure.savefig(path, dpi=110)
