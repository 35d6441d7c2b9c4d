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
from experiments.runs import Result, Runner
from experiments.scaling import report_ladders
from experiments.verdict import Outcome, compare, judge, stored_settings, warnings_about

VERDICT_COLUMNS = {"FLOPs a token": ("flops_per_token", ",d"), "seconds a step": ("step_seconds", ".3g")}


def write_report(outcomes: Sequence[Outcome], runner: Runner, verdict: bool, from_other_code: Sequence[str]) -> str:
    """Write all files of the report, and return the text of results.md."""
    by_name = {outcome.arm.name: outcome for outcome in outcomes}
    comparisons = sum(outcome.baseline != name for name, outcome in by_name.items())
    entries: dict[str, dict[str, Any]] = {}
    warnings: list[str] = []
    for name, outcome in by_name.items():
        baseline = by_name[outcome.baseline]
        entries[name] = compare(outcome, baseline) | (judge(outcome, baseline, comparisons) if verdict else {})
        warnings += warnings_about(outcome, baseline, verdict)
    finished = [outcome for outcome in outcomes if outcome.runs.results]
    score = "reward" if finished[0].runs.results[0].rewards else "bits_per_byte"

    sections = [_format_table(entries, score, verdict)]
    if from_other_code:
        sections.append("These runs began with other code than today's. To train them again, add --rerun:")
        sections.append("\n".join(f"- {run}" for run in from_other_code))
    if len(finished) > 1:
        sections.append(_format_differences(finished))
    sections += report_ladders(finished, runner) if score == "bits_per_byte" else []
    if len({outcome.baseline for outcome in outcomes}) > 1:
        sections.append("Each row is compared with the first row that has its learning rate.")
    sections += [f"{each.arm.name} is tuned to {' '.join(each.choice)}." for each in outcomes if each.choice]
    failures = dict.fromkeys(failure for outcome in outcomes for failure in outcome.failures)
    if failures:
        sections += ["These runs failed:", "\n".join(f"- {failure}" for failure in failures)]
    sections += [f"Warning: {warning}" for warning in warnings]
    sections += [entry["verdict"] for entry in entries.values() if entry.get("verdict")]
    report = printable("\n\n".join(sections))

    root = runner.root
    results = {"arms": entries, "warnings": warnings, "from_other_code": from_other_code}
    write_atomically(root / "results.md", report + "\n")
    write_atomically(root / "results.json", json.dumps(results, indent=2) + "\n")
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
        cells = ["" if entry[key] is None else format(entry[key], form) for key, form in columns.values()]
        answer = {True: "yes", False: "no", None: "needs 2 seeds"}[entry["beyond_noise"]]
        rows.append([name, seeds, *cells, "" if entry["difference"] is None else answer])
    return markdown_table(rows)


def _format_differences(outcomes: Sequence[Outcome]) -> str:
    """Tabulate every setting in which the arms differ, those that follow from the varied ones included."""
    settings = {outcome.arm.name: flatten(stored_settings(outcome)) for outcome in outcomes}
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
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(rows[0])
        writer.writerows([json.dumps(cell) if isinstance(cell, list) else cell for cell in r.values()] for r in rows)


def _write_hparams(outcomes: Sequence[Outcome], score: str, root: Path) -> None:
    """Add each run that is not there yet to TensorBoard's HParams tab."""
    for outcome in outcomes:
        for choice, runs in [*outcome.tuning.items(), (outcome.choice, outcome.runs)]:
            settings = dict(override.split("=", 1) for override in (*outcome.arm.overrides, *choice))
            for result in runs.results:
                folder = root / "hparams" / Path(result.run_dir).relative_to(root)
                metrics = {f"final/{score}": result.scores[-1], "final/tokens_per_second": result.tokens_per_second}
                if not folder.exists():
                    with SummaryWriter(str(folder)) as writer:
                        named = {"arm": outcome.arm.label, "seed": result.seed}
                        writer.add_hparams(settings | named, metrics, run_name=".")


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
