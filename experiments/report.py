"""What a sweep prints and writes: results.md, results.json, results.csv and the plots."""

import csv
import io
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from checkpoint import RunFolder, write_atomically
from config import ModelConfig, notice, printable, read_json
from config.messages import markdown_table
from config.section import flatten
from experiments.arms import Arm, key_of
from experiments.comparison import plot_curves
from experiments.scaling import Rung, report_ladder
from experiments.verdict import Outcome, compare, judge, warnings_about

Entries = dict[str, dict[str, Any]]  # each arm's figures, by its name


def write_report(outcomes: Sequence[Outcome], root: Path, verdict: bool, from_other_code: Sequence[str]) -> str:
    """Returns the text of results.md."""
    by_name = {outcome.arm.name: outcome for outcome in outcomes}
    comparisons = sum(outcome.baseline != name for name, outcome in by_name.items())
    entries: Entries = {}
    warnings: list[str] = []
    for name, outcome in by_name.items():
        baseline = by_name[outcome.baseline]
        entries[name] = compare(outcome, baseline) | (judge(outcome, baseline, comparisons) if verdict else {})
        warnings += warnings_about(outcome, baseline)
    finished = [outcome for outcome in outcomes if outcome.runs.results]

    sections = [_format_table(entries), *_other_code_note(from_other_code)]
    if len(finished) > 1:
        sections.append(_format_differences(finished))
    sections += _format_ladders(finished, root)
    if len({outcome.baseline for outcome in outcomes}) > 1:
        sections.append("Each row is compared with the first row that has its learning rate.")
    sections += [f"{each.arm.name} is tuned to {' '.join(each.choice)}." for each in outcomes if each.choice]
    if failures := dict.fromkeys(failure for outcome in outcomes for failure in outcome.failures):
        sections += ["These runs failed:", "\n".join(f"- {failure}" for failure in failures)]
    sections += [f"Warning: {warning}" for warning in warnings]
    sections += [entry["verdict"] for entry in entries.values() if entry.get("verdict")]
    report = printable("\n\n".join(sections))

    results = {"arms": entries, "warnings": warnings, "from_other_code": from_other_code}
    write_atomically(root / "results.md", report + "\n")
    write_atomically(root / "results.json", json.dumps(results, indent=2) + "\n")
    write_atomically(root / "results.csv", _format_csv(entries))
    plot_curves({outcome.arm.name: outcome.runs.results for outcome in finished}, root / "curves.png")
    notice(f"Wrote results.md, .json, .csv and the plots in {root}. To compare the runs: tensorboard --logdir {root}")
    return report


def _format_table(entries: Entries) -> str:
    rows = [["variant", "seeds", "bits per byte", "spread", "tokens/s", "difference", "beyond noise"]]
    formats = {"bits_per_byte": ".4f", "spread": ".4f", "tokens_per_second": ",.0f", "difference": "+.4f"}
    for name, entry in entries.items():
        seeds = str(len(entry["seeds"])) + (f", {entry['failed']} failed" if entry["failed"] else "")
        figures = ["" if entry[key] is None else format(entry[key], form) for key, form in formats.items()]
        answer = {True: "yes", False: "no", None: "needs 2 seeds"}[entry["beyond_noise"]]
        rows.append([name, seeds, *figures, "" if entry["difference"] is None else answer])
    return markdown_table(rows)


def _format_csv(entries: Entries) -> str:
    """A row for each arm. A cell that has several values holds them as JSON."""
    rows = [{"arm": name} | flatten(entry | {"tuning": json.dumps(entry["tuning"])}) for name, entry in entries.items()]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(rows[0])
    writer.writerows([json.dumps(cell) if isinstance(cell, list) else cell for cell in row.values()] for row in rows)
    return text.getvalue()


def _other_code_note(runs: Sequence[str]) -> list[str]:
    if not runs:
        return []
    return [
        "The code has changed since these runs began, so their results come from other code:",
        "\n".join(f"- {run}" for run in runs),
        "To train them again with today's code, add --rerun. The old runs are then kept under superseded/.",
    ]


def _resolved_settings(outcome: Outcome) -> dict[str, Any]:
    """They are not validated, since another revision may have other keys."""
    checkpoint = RunFolder(outcome.runs.configs[0].run_dir).checkpoint_paths()[-1]
    settings = read_json(checkpoint / "config.json")
    settings["tokenizer"]["vocab_size"] = read_json(checkpoint / "manifest.json")["vocab_size"]
    return settings


def _format_differences(outcomes: Sequence[Outcome]) -> str:
    """A table of every setting in which the arms differ, those that follow from the varied ones included."""
    settings = {outcome.arm.name: flatten(_resolved_settings(outcome)) for outcome in outcomes}
    rows = [["setting", *settings]]
    for key in dict.fromkeys(key for each in settings.values() for key in each):
        values = [each.get(key) for each in settings.values()]
        if key != "run_dir" and any(value != values[0] for value in values):
            rows.append([key, *(f"{value:.4g}" if isinstance(value, float) else json.dumps(value) for value in values)])
    return markdown_table(rows) if len(rows) > 1 else "The arms have the same settings."


def _format_ladders(outcomes: Sequence[Outcome], root: Path) -> Iterator[str]:
    """A scaling ladder is the arms that differ only in `model.size`, with a length that grows with it."""
    ladders: dict[Arm, dict[int, Outcome]] = defaultdict(dict)
    for outcome in outcomes:
        config, arm = outcome.runs.configs[0], outcome.arm
        if (size := config.model.parameter_count) and config.training.tokens_per_parameter and outcome.costs:
            rest = tuple(override for override in arm.varied if key_of(override) not in ("model.size", "model"))
            ladders[replace(arm, varied=rest)][size] = outcome
    for arm, sizes in ladders.items():
        rungs = [_rung(size, outcome) for size, outcome in sizes.items()]
        if len({rung.flops for rung in rungs}) > 1:
            largest = sizes[max(sizes)]
            given, vocab_size = largest.runs.configs[0], _resolved_settings(largest)["tokenizer"]["vocab_size"]
            plot = root / (f"scaling-{arm.folder}.png" if arm.name else "scaling.png")
            yield from [f"The ladder of {arm.name}:"] if arm.name else []
            yield report_ladder(rungs, given, vocab_size, plot)


def _rung(size: int, outcome: Outcome) -> Rung:
    metrics, model = outcome.metrics(outcome.runs), ModelConfig.model_construct(**_resolved_settings(outcome)["model"])
    parameters = outcome.costs.parameters if outcome.costs else 0
    return Rung(size, model, parameters, *(metrics[key] for key in ("tokens", "flops", "scores", "epochs")))
