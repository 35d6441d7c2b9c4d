"""A sweep's results: the table, the curves and TensorBoard's HParams tab."""

import json
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from checkpoint import Checkpoint
from config import RunError
from config.messages import markdown_table
from config.section import flatten
from training.reporting import read_metrics

Variant = tuple[str, ...]  # overrides


@dataclass(frozen=True)
class Result:
    """A run's validations."""

    tokens: list[int]
    seconds: list[float]
    bits_per_byte: list[float]

    @property
    def tokens_per_second(self) -> float:
        """The speed over the whole run."""
        return self.tokens[-1] / self.seconds[-1]


def read_result(run_dir: Path) -> Result:
    """The validations in a finished run's log."""
    steps: dict[int, dict[str, Any]] = {}
    for row in read_metrics(run_dir):
        steps.setdefault(row["step"], {}).update(row)
    rows = [row for row in steps.values() if row.get("validation/bits_per_byte") is not None and "train/tokens" in row]
    if not rows or rows[-1]["step"] != rows[-1]["total_steps"]:
        raise RunError(f"{run_dir} has no finite validation at its last step")
    return Result(
        tokens=[row["train/tokens"] for row in rows],
        seconds=[row["speed/train_seconds"] for row in rows],
        bits_per_byte=[row["validation/bits_per_byte"] for row in rows],
    )


def exceeds_noise(first: list[float], second: list[float]) -> bool | None:
    """Whether the two means differ by Welch's t-test at 5%. None with too few seeds to tell."""
    from scipy.stats import ttest_ind  # slow to import

    if min(len(first), len(second)) < 2:
        return None
    return bool(ttest_ind(first, second, equal_var=False).pvalue < 0.05)


def format_table(results: dict[Variant, list[Result]], failures: dict[Variant, int]) -> str:
    """A Markdown table with one row for each variant, compared with the first."""
    rows = [["variant", "seeds", "bits per byte", "spread", "tokens/s", "difference", "beyond noise"]]
    scores = {variant: [result.bits_per_byte[-1] for result in runs] for variant, runs in results.items()}
    first = next(iter(scores.values()))
    for variant, own in scores.items():
        row = [
            " ".join(variant),
            str(len(own)) + (f", {failures[variant]} failed" if failures[variant] else ""),
        ]
        if own:
            speed = mean(result.tokens_per_second for result in results[variant])
            row += [f"{mean(own):.4f}", f"{stdev(own):.4f}" if len(own) > 1 else "", f"{speed:,.0f}"]
        if own and first and own is not first:
            row += [
                f"{mean(own) - mean(first):+.4f}",
                {True: "yes", False: "no", None: "needs 2 seeds"}[exceeds_noise(first, own)],
            ]
        rows.append(row + [""] * (len(rows[0]) - len(row)))
    return markdown_table(rows)


def format_differences(checkpoints: dict[Variant, Checkpoint]) -> str:
    """A table of every setting in which the variants differ, those that follow from the varied ones included."""
    settings = {
        variant: flatten(each.config.model_dump(mode="json")) | {"tokenizer.vocab_size": each.manifest["vocab_size"]}
        for variant, each in checkpoints.items()
    }
    rows = [["setting", *map(" ".join, settings)]]
    for key in dict.fromkeys(key for each in settings.values() for key in each):
        values = [each.get(key) for each in settings.values()]
        if key not in ("run_dir", "seed") and any(value != values[0] for value in values):
            rows.append([key, *(f"{value:.4g}" if isinstance(value, float) else json.dumps(value) for value in values)])
    return markdown_table(rows)


def plot_curves(results: dict[Variant, list[Result]], path: Path) -> None:
    """Plot bits per byte against tokens and against seconds."""
    from matplotlib.figure import Figure  # slow to import

    figure = Figure(figsize=(10, 4), layout="constrained")
    by_tokens, by_time = figure.subplots(1, 2, sharey=True)
    for index, (variant, runs) in enumerate(results.items()):
        for run in runs:
            style: dict[str, Any] = {"color": f"C{index}", "marker": ".", "linewidth": 1}
            label = " ".join(variant).replace("$", r"\$") if run is runs[0] else None
            by_tokens.plot(run.tokens, run.bits_per_byte, label=label, **style)
            by_time.plot(run.seconds, run.bits_per_byte, **style)
    by_tokens.set(xlabel="tokens", ylabel="validation bits per byte")
    by_time.set(xlabel="seconds of training")
    by_tokens.legend()
    figure.savefig(path, dpi=110)


def write_hparams(folder: Path, variant: Variant, seed: int, result: Result) -> None:
    """Add one run to TensorBoard's HParams tab."""
    if not folder.exists():
        settings = dict(override.split("=", 1) for override in variant) | {"seed": seed}
        metrics = {"final/bits_per_byte": result.bits_per_byte[-1], "final/tokens_per_second": result.tokens_per_second}
        with SummaryWriter(str(folder)) as writer:
            writer.add_hparams(settings, metrics, run_name=".")
