"""From an arm's runs and its baseline's to its figures, its verdict, and the warnings that go with it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import mean
from typing import Any

from scipy.stats import ttest_ind

from config import read_json
from config.section import flatten
from experiments.arms import Arm, Variant
from experiments.multiplier import ALPHA, Multiplier, describe_multiplier, falling_part, find_multiplier
from experiments.runs import Runs
from training.provenance import git_state


@dataclass
class Outcome:
    """All that a sweep has found out about one arm."""

    arm: Arm
    baseline: str  # its name
    runs: Runs = field(default_factory=Runs)
    tuning: dict[Variant, Runs] = field(default_factory=dict)
    choice: Variant = ()  # the best of those
    lengths: list[Runs] = field(default_factory=list)  # a baseline's other runs

    @property
    def failures(self) -> list[str]:
        """The failures of all its runs."""
        return sorted({each for runs in (*self.tuning.values(), self.runs, *self.lengths) for each in runs.failures})

    def stored_settings(self) -> dict[str, Any]:
        """Read the settings that it really had. They are not validated, since another revision may have other keys."""
        return flatten(read_json(Path(self.runs.configs[0].run_dir, "config.json")))

    def curve(self) -> list[dict[str, Any]]:
        """List a baseline's figures by length, as far as no seed has failed and the loss falls with the length."""
        whole = [runs.figures() for runs in (self.runs, *self.lengths) if runs.results and not runs.failures]
        whole.sort(key=lambda each: each["flops"])
        own = self.runs.figures()
        return whole[falling_part([mean(each["scores"]) for each in whole], whole.index(own))] if own in whole else []


def compare(outcome: Outcome, baseline: Outcome) -> dict[str, Any]:
    """Make the arm's entry in results.json, without a verdict. Beyond noise means by Welch's t-test."""
    own = outcome.runs.figures()["scores"]
    first = [] if outcome is baseline else baseline.runs.figures()["scores"]
    can_test = min(len(own), len(first)) > 1
    return {
        "settings": list(outcome.arm.overrides),
        "tuned": list(outcome.choice),
        "baseline": outcome.baseline,
        "git_commit": outcome.arm.code and git_state(outcome.arm.code)["git_commit"],
        **outcome.runs.figures(),
        "difference": mean(own) - mean(first) if own and first else None,
        "beyond_noise": bool(ttest_ind(first, own, equal_var=False).pvalue < ALPHA) if can_test else None,
        "failures": outcome.failures,
        "tuning": {" ".join(choice): runs.figures() for choice, runs in outcome.tuning.items()},
        "lengths": [runs.figures() for runs in outcome.lengths],
    }


def judge(outcome: Outcome, baseline: Outcome, comparisons: int) -> dict[str, Any]:
    """Make what `--verdict` adds to the arm's entry. `comparisons` counts the arms that are judged together."""
    name = outcome.arm.name
    own = outcome.runs.figures()
    curve = baseline.curve()
    ratio = own["step_seconds"] / baseline.runs.figures()["step_seconds"] if own["scores"] and curve else None
    found = Multiplier()
    if outcome.runs.failures or not ratio:  # the seeds that survive would flatter it
        sentence = f"{name} gets no verdict, since it or its baseline failed."
    elif outcome is baseline:
        found = Multiplier(1.0, 1.0, 1.0)
        sentence = None
    elif len(curve) < 2:
        sentence = f"{name} gets no verdict, since {outcome.baseline} has no two lengths between which its loss falls."
    else:
        flops = [each["flops"] for each in curve]
        found = find_multiplier(flops, [each["scores"] for each in curve], own["flops"], own["scores"])
        sentence = describe_multiplier(name, found, ratio, comparisons)
    return {"step_time_ratio": ratio, "compute_multiplier": asdict(found), "verdict": sentence}


def warnings_about(outcome: Outcome, baseline: Outcome) -> Iterator[str]:
    """List the reasons to doubt this arm's figures."""
    name = outcome.arm.name
    for index, override in enumerate(outcome.choice):
        with suppress(ValueError):  # names have no order
            tried = [float(choice[index].partition("=")[2]) for choice in outcome.tuning]
            if float(override.partition("=")[2]) in (min(tried), max(tried)):
                yield f"{name} is best with {override}, at the edge of its grid. A value beyond may be better still."
    sizes = {each.runs.figures().get("validation_bytes") for each in (outcome, baseline)}
    if len(sizes - {None}) > 1:
        yield f"{name} was scored on other text than {outcome.baseline}. Name a data.validation that both read alike."
    curve = outcome.curve() if outcome.lengths else []
    if curve and len(curve) <= len(outcome.lengths):
        yield f"The loss of {name} does not fall at every length, so verdicts use only those where it does."
    if curve and curve[-1]["epochs"] > 1:
        yield f"{name} repeats data ({curve[-1]['epochs']:.2f} epochs), so it gains less from length than it should."
