"""What a sweep prints and writes: results.md, results.json, results.csv, the curves and TensorBoard's HParams."""

import csv
import json
import textwrap
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from torch.utils.tensorboard import SummaryWriter

from checkpoint import write_atomically
from config import notice, printable, read_json
from config.messages import markdown_table
from config.section import flatten
from experiments.jobs import Result, read_result
from experiments.runs import Entry
from experiments.scaling import report_ladders
from experiments.verdict import compare, judge, warnings_about


def write_report(entries: dict[str, Entry], root: Path, verdict: bool) -> str:
    """Compare the arms, write all files of the report, and return the text of results.md."""
    comparisons = sum(entry["baseline"] != name for name, entry in entries.items())
    warnings: list[str] = []
    for entry in entries.values():
        baseline = entries[entry["baseline"]]
        entry |= compare(entry, baseline) | (judge(entry, baseline, comparisons) if verdict else {})
        warnings += warnings_about(entry, baseline)
    finished = [entry for entry in entries.values() if entry["scores"]]
    score = "reward" if "reward" in finished[0] else "bits_per_byte"
    settings = {entry["arm"]: stored_settings(entry) for entry in finished}
    samples = [each.get("training.softmax_sample") for each in settings.values()]
    if verdict and any(samples) and 0 in samples:
        warnings.append("Only some arms use the sampled softmax, so the verdicts include what that is worth.")

    sections = [_score_table(entries.values(), score, verdict)]
    if len(finished) > 1:
        sections.append(_settings_table(settings))
    sections += report_ladders(finished, root) if score == "bits_per_byte" else []
    sections += [f"{entry['arm']} is tuned to {' '.join(entry['tuned'])}." for entry in finished if entry["tuned"]]
    sections += [f"Failed: {failure}" for entry in entries.values() for failure in entry["failures"]]
    sections += [f"Warning: {warning}" for warning in warnings]
    sections += [entry["verdict"] for entry in entries.values() if entry.get("verdict")]
    report = printable("\n\n".join(sections))

    write_atomically(root / "results.md", report + "\n")
    write_atomically(root / "results.json", json.dumps({"arms": entries, "warnings": warnings}, indent=2) + "\n")
    _write_csv(entries.values(), root / "results.csv")
    results = {}
    for entry in finished:
        results[entry["arm"]] = [read_result(Path(folder)) for folder in entry["run_dirs"]]
        _write_hparams(entry, results[entry["arm"]], score, root)
    plot_curves(results, score, root / "curves.png")
    notice(f"Wrote results.md, .json, .csv and the plots in {root}. To compare the runs: tensorboard --logdir {root}")
    return report


def stored_settings(entry: Entry) -> dict[str, Any]:
    """Read the settings that an arm really had. They are not validated, since another revision has other keys."""
    return flatten(read_json(Path(entry["run_dirs"][0], "config.json")))


def _score_table(entries: Collection[Entry], score: str, verdict: bool) -> str:
    columns = [(score.replace("_", " "), score, ".4f"), ("spread", "spread", ".4f")]  # title, key and format
    columns.append(("tokens/s", "tokens_per_second", ",.0f"))
    if verdict:
        columns += [("FLOPs a token", "flops_per_token", ",.0f"), ("seconds a step", "step_seconds", ".3g")]
    if any(stored_settings(entry).get("model.size") for entry in entries if entry["scores"]):
        columns += [("parameters", "parameters", ",.0f"), ("FLOPs", "flops", ".2e")]
    columns.append(("difference", "difference", "+.4f"))
    rows = [["variant", "seeds", *(title for title, _, _ in columns), "beyond noise"]]
    for entry in entries:
        seeds = str(len(entry["seeds"])) + (f", {entry['failed']} failed" if entry["failed"] else "")
        cells = ["" if entry.get(key) is None else format(entry[key], form) for _, key, form in columns]
        answer = {True: "yes", False: "no", None: "needs 2 seeds"}[entry["beyond_noise"]]
        rows.append([entry["arm"], seeds, *cells, "" if entry["difference"] is None else answer])
    return markdown_table(rows)


def _settings_table(settings: dict[str, dict[str, Any]]) -> str:
    rows = [["setting", *settings]]
    for key in dict.fromkeys(key for each in settings.values() for key in each):
        values = [each.get(key) for each in settings.values()]
        if key != "run_dir" and any(value != values[0] for value in values):
            rows.append([key, *(f"{value:.4g}" if isinstance(value, float) else json.dumps(value) for value in values)])
    return markdown_table(rows) if len(rows) > 1 else "The arms have the same settings."


def _write_csv(entries: Iterable[Entry], path: Path) -> None:
    rows = [flatten(entry | {"tuning": json.dumps(entry["tuning"])}) for entry in entries]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)), lineterminator="\n")
        writer.writeheader()
        for row in rows:
            writer.writerow({key: json.dumps(cell) if isinstance(cell, list) else cell for key, cell in row.items()})


def _write_hparams(entry: Entry, results: list[Result], score: str, root: Path) -> None:
    settings = dict(setting.split("=", 1) for setting in entry["settings"]) | {"arm": entry["arm"]}
    for seed, run_dir, result in zip(entry["seeds"], entry["run_dirs"], results, strict=True):
        metrics = {f"final/{name}": result.final[name] for name in (score, "tokens_per_second")}
        folder = root / "hparams" / Path(run_dir).relative_to(root)
        if not folder.exists():
            with SummaryWriter(str(folder)) as writer:
                writer.add_hparams(settings | {"seed": seed}, metrics, run_name=".")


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
