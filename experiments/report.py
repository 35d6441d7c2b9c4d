"""What a sweep prints and writes: results.md, results.json, results.csv, the curves and TensorBoard's HParams."""

import csv
import json
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from torch.utils.tensorboard import SummaryWriter

from checkpoint import write_atomically
from config import notice, printable
from config.messages import markdown_table
from config.section import flatten
from experiments.jobs import Result
from experiments.scaling import report_ladders
from experiments.verdict import Outcome, compare, judge, warnings_about

VERDICT_COLUMNS = {"FLOPs a token": ("flops_per_token", ",.0f"), "seconds a step": ("step_seconds", ".3g")}


def write_report(outcomes: Sequence[Outcome], root: Path, verdict: bool) -> str:
    """Write all files of the report, and return the text of results.md."""
    by_name = {outcome.arm.name: outcome for outcome in outcomes}
    comparisons = sum(outcome.baseline != name for name, outcome in by_name.items())
    entries: dict[str, dict[str, Any]] = {}
    warnings: list[str] = []
    for name, outcome in by_name.items():
        baseline = by_name[outcome.baseline]
        entries[name] = compare(outcome, baseline) | (judge(outcome, baseline, comparisons) if verdict else {})
        warnings += warnings_about(outcome, baseline)
    finished = [outcome for outcome in outcomes if outcome.runs.results]
    score = "reward" if finished[0].runs.configs[0].grpo else "bits_per_byte"

    sections = [_format_table(entries, score, verdict)]
    if len(finished) > 1:
        sections.append(_format_differences(finished))
    sections += report_ladders(finished, root) if score == "bits_per_byte" else []
    sections += [f"{each.arm.name} is tuned to {' '.join(each.choice)}." for each in outcomes if each.choice]
    sections += [f"Failed: {failure}" for outcome in outcomes for failure in outcome.failures]
    sections += [f"Warning: {warning}" for warning in warnings]
    sections += [entry["verdict"] for entry in entries.values() if entry.get("verdict")]
    report = printable("\n\n".join(sections))

    write_atomically(root / "results.md", report + "\n")
    write_atomically(root / "results.json", json.dumps({"arms": entries, "warnings": warnings}, indent=2) + "\n")
    _write_csv(entries, root / "results.csv")
    _write_hparams(outcomes, score, root)
    plot_curves({outcome.arm.name: outcome.runs.results for outcome in finished}, score, root / "curves.png")
    notice(f"Wrote results.md, .json, .csv and the plots in {root}. To compare the runs: tensorboard --logdir {root}")
    return report


def _format_table(entries: dict[str, dict[str, Any]], score: str, verdict: bool) -> str:
    columns = {score.replace("_", " "): (score, ".4f"), "spread": ("spread", ".4f")}
    columns |= {"tokens/s": ("tokens_per_second", ",.0f")} | (VERDICT_COLUMNS if verdict else {})
    columns |= {"difference": ("difference", "+.4f")}
    rows = [["variant", "seeds", *columns, "beyond noise"]]
    for name, entry in entries.items():
        seeds = str(len(entry["seeds"])) + (f", {entry['failed']} failed" if entry["failed"] else "")
        cells = ["" if entry.get(key) is None else format(entry[key], form) for key, form in columns.values()]
        answer = {True: "yes", False: "no", None: "needs 2 seeds"}[entry["beyond_noise"]]
        rows.append([name, seeds, *cells, "" if entry["difference"] is None else answer])
    return markdown_table(rows)


def _format_differences(outcomes: Sequence[Outcome]) -> str:
    """Tabulate every setting in which the arms differ, those that follow from the varied ones included."""
    settings = {outcome.arm.name: outcome.stored_settings() for outcome in outcomes}
    rows = [["setting", *settings]]
    for key in dict.fromkeys(key for each in settings.values() for key in each):
        values = [each.get(key) for each in settings.values()]
        if key != "run_dir" and any(value != values[0] for value in values):
            rows.append([key, *(f"{value:.4g}" if isinstance(value, float) else json.dumps(value) for value in values)])
    return markdown_table(rows) if len(rows) > 1 else "The arms have the same settings."


def _write_csv(entries: dict[str, dict[str, Any]], path: Path) -> None:
    """Write a row for each arm. A cell that has several values holds them as JSON."""
    rows = [{"arm": name} | flatten(entry | {"tuning": json.dumps(entry["tuning"])}) for name, entry in entries.items()]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)), lineterminator="\n")
        writer.writeheader()
        for row in rows:
            writer.writerow({key: json.dumps(cell) if isinstance(cell, list) else cell for key, cell in row.items()})


def _write_hparams(outcomes: Sequence[Outcome], score: str, root: Path) -> None:
    """Add each run that is not there yet to TensorBoard's HParams tab."""
    for outcome in outcomes:
        for config, result in zip(outcome.runs.configs, outcome.runs.results, strict=True):
            settings = dict(override.split("=", 1) for override in (*outcome.arm.overrides, *outcome.choice))
            metrics = {f"final/{name}": result.final[name] for name in (score, "tokens_per_second")}
            folder = root / "hparams" / Path(config.run_dir).relative_to(root)
            if not folder.exists():
                with SummaryWriter(str(folder)) as writer:
                    writer.add_hparams(
                        settings | {"arm": outcome.arm.label, "seed": config.seed}, metrics, run_name="."
                    )


def plot_curves(results: dict[str, list[Result]], score: str, path: Path) -> None:
    """Plot the score against tokens and against seconds: each arm's mean, in a band that spans its seeds."""
    labels = [textwrap.fill(name, 100).replace("$", r"\$") for name in results]
    legend_inches = 0.22 * sum(label.count("\n") + 1 for label in labels)
    figure = Figure(figsize=(10, 4.2 + legend_inches), layout="constrained")
    by_tokens, by_time = figure.subplots(1, 2, sharey=True)
    for index, runs in enumerate(results.values()):
        tokens = runs[0].tokens  # seeds may be validated at other places, as in a run of minutes
        scores = np.array([np.interp(tokens, run.tokens, run.scores) for run in runs])
        seconds = np.mean([np.interp(tokens, run.tokens, run.seconds) for run in runs], axis=0)
        for axes, x in ((by_tokens, tokens), (by_time, seconds)):
            axes.plot(x, scores.mean(axis=0), f"C{index % 10}.", linestyle=("-", "--", ":")[index // 10 % 3])
            axes.fill_between(x, scores.min(axis=0), scores.max(axis=0), color=f"C{index}", alpha=0.25)
    by_tokens.set(xlabel="tokens", ylabel=f"validation {score.replace('_', ' ')}")
    by_time.set(xlabel="seconds of training")
    figure.legend(by_tokens.lines, labels, loc="outside lower left", frameon=False)
    figure.savefig(path, dpi=110)
