"""From the figures of an arm and of its baseline to its verdict, and the warnings that go with it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from statistics import mean

from scipy.stats import ttest_ind

from experiments.arms import parse_arm
from experiments.multiplier import ALPHA, Multiplier, describe_multiplier, falling_part, find_multiplier
from experiments.runs import Entry


def compare(entry: Entry, baseline: Entry) -> Entry:
    """Return how far an arm's mean score is from its baseline's, and whether Welch's t-test sees that."""
    own = entry["scores"]
    first = [] if entry is baseline else baseline["scores"]
    can_test = min(len(own), len(first)) > 1
    return {
        "difference": mean(own) - mean(first) if own and first else None,
        "beyond_noise": bool(ttest_ind(first, own, equal_var=False).pvalue < ALPHA) if can_test else None,
    }


def judge(entry: Entry, baseline: Entry, comparisons: int) -> Entry:
    """Return what `--verdict` adds to an arm's entry. `comparisons` counts the arms that are judged together."""
    name = entry["arm"]
    curve = _curve(baseline)
    ratio = entry["step_seconds"] / baseline["step_seconds"] if entry["scores"] and curve else None
    found = Multiplier()
    if entry["failed"] or not ratio:  # the seeds that survive would flatter it
        sentence = f"{name} gets no verdict, since it or its baseline failed."
    elif entry is baseline:
        found = Multiplier(1.0, 1.0, 1.0)
        sentence = None
    elif len(curve) < 2:
        sentence = f"{name} gets no verdict, since the loss of {baseline['arm']} does not fall with length."
    else:
        flops = [point["flops"] for point in curve]
        found = find_multiplier(flops, [point["scores"] for point in curve], entry["flops"], entry["scores"])
        sentence = describe_multiplier(name, found, ratio, comparisons)
    return {"step_time_ratio": ratio, "compute_multiplier": asdict(found), "verdict": sentence}


def warnings_about(entry: Entry, baseline: Entry) -> Iterator[str]:
    """List the reasons to doubt an arm's figures."""
    name = entry["arm"]
    for index, setting in enumerate(entry["tuned"]):
        with suppress(ValueError):  # names have no order
            tried = [float(parse_arm(f"arm {choice}").settings[index].partition("=")[2]) for choice in entry["tuning"]]
            if float(setting.partition("=")[2]) in (min(tried), max(tried)):
                yield f"{name} is best with {setting}, at the edge of its grid. A value beyond may be better still."
    if entry["scores"] and baseline["scores"] and entry["validation_bytes"] != baseline["validation_bytes"]:
        yield f"{name} was scored on other text than {baseline['arm']}. Name a data.validation that both read alike."
    curve = _curve(entry) if entry["lengths"] else []
    if curve and curve[-1]["epochs"] > 1:
        yield f"{name} repeats data ({curve[-1]['epochs']:.2f} epochs), so it gains less from length than it should."


def _curve(baseline: Entry) -> list[Entry]:
    """List a baseline's figures by length, as far as no seed has failed and the loss falls with the length."""
    if baseline["failed"] or not baseline["scores"]:
        return []
    points = [point for point in (baseline, *baseline["lengths"]) if not point["failed"]]
    points.sort(key=lambda point: point["flops"])
    return points[falling_part([mean(point["scores"]) for point in points], points.index(baseline))]
