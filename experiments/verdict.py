"""From an arm's runs and its baseline's to its figures, its verdict, and the warnings that go with it."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import mean, median, stdev
from typing import Any

from scipy.stats import ttest_ind

from checkpoint import RunFolder
from config import read_json
from experiments.arms import Arm, Variant, edges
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
    lengths: dict[int, Runs] = field(default_factory=dict)  # a baseline's other runs, by their steps

    @property
    def failures(self) -> list[str]:
        """The failures of all its runs."""
        return [each for runs in (*self.tuning.values(), self.runs, *self.lengths.values()) for each in runs.failures]

    def curve(self) -> list[dict[str, Any]]:
        """List a baseline's figures by length, as far as no seed has failed and the loss falls with the length."""
        whole = [figures(runs) for runs in (self.runs, *self.lengths.values()) if runs.results and not runs.failures]
        whole.sort(key=lambda each: each["flops"])
        own = figures(self.runs)
        return whole[falling_part([each["bits_per_byte"] for each in whole], whole.index(own))] if own in whole else []


def stored_settings(outcome: Outcome) -> dict[str, Any]:
    """Read the settings that an arm really had. They are not validated, since another revision may have other keys."""
    folder = Path(outcome.runs.results[0].run_dir)
    settings = read_json(folder / "config.json")
    manifest = read_json(RunFolder(folder).checkpoint_paths()[-1] / "manifest.json")
    settings["tokenizer"]["vocab_size"] = manifest["vocab_size"]
    return settings


def figures(runs: Runs) -> dict[str, Any]:
    """Summarise some seeds. The costs are those of one run, and a figure is None if no run has finished."""
    results = runs.results
    means = {
        "bits_per_byte": [each.bits_per_byte[-1] for each in results if each.bits_per_byte],
        "reward": [each.rewards[-1] for each in results if each.rewards],
        "seconds": [each.seconds[-1] for each in results],
        "tokens_per_second": [each.tokens_per_second for each in results],
    }
    counts = {
        "parameters": [each.parameters for each in results],
        "flops_per_token": [each.flops_per_token for each in results],
        "steps": [each.steps for each in results],
        "tokens": [each.tokens[-1] for each in results],
        "flops": [each.tokens[-1] * each.flops_per_token for each in results],
    }
    return {
        "seeds": [each.seed for each in results],
        "failed": len(runs.failures),
        "scores": runs.scores,
        "spread": stdev(runs.scores) if len(results) > 1 else None,
        **{name: mean(values) if values else None for name, values in means.items()},
        **{name: round(mean(values)) if values else None for name, values in counts.items()},
        "step_seconds": median(each.seconds[-1] / each.steps for each in results) if results else None,
        "epochs": max((each.epochs for each in results), default=None),
        "run_dirs": [each.run_dir for each in results],
    }


def compare(outcome: Outcome, baseline: Outcome) -> dict[str, Any]:
    """Make the arm's entry in results.json, without a verdict. Beyond noise means by Welch's t-test."""
    own = outcome.runs.scores
    first = [] if outcome is baseline else baseline.runs.scores
    can_test = min(len(own), len(first)) > 1
    return {
        "settings": list(outcome.arm.overrides),
        "tuned": list(outcome.choice),
        "baseline": outcome.baseline,
        "code": outcome.arm.code and str(outcome.arm.code),
        "git_commit": outcome.arm.code and git_state(outcome.arm.code)["git_commit"],
        **figures(outcome.runs),
        "difference": mean(own) - mean(first) if own and first else None,
        "beyond_noise": bool(ttest_ind(first, own, equal_var=False).pvalue < ALPHA) if can_test else None,
        "failures": outcome.failures,
        "tuning": {" ".join(choice): figures(runs) for choice, runs in outcome.tuning.items()},
        "lengths": [figures(runs) | {"steps": steps} for steps, runs in outcome.lengths.items()],
    }


def judge(outcome: Outcome, baseline: Outcome, comparisons: int) -> dict[str, Any]:
    """Make what `--verdict` adds to the arm's entry. `comparisons` counts the arms that are judged together."""
    name = outcome.arm.name
    own = figures(outcome.runs)
    curve = baseline.curve()
    ratio = own["step_seconds"] / figures(baseline.runs)["step_seconds"] if own["scores"] and curve else None
    found = Multiplier()
    if outcome.runs.failures or not own["scores"]:  # the seeds that survive would flatter it
        sentence = f"{name} gets no verdict, since it failed."
    elif outcome is baseline:
        found = Multiplier(1.0, 1.0, 1.0)
        sentence = None
    elif not ratio:
        sentence = f"{name} gets no verdict, since its baseline {outcome.baseline} failed."
    elif len(curve) < 2:
        sentence = f"{name} gets no verdict, since {outcome.baseline} has no two lengths between which its loss falls."
    else:
        flops = [each["flops"] for each in curve]
        found = find_multiplier(flops, [each["scores"] for each in curve], own["flops"], own["scores"])
        sentence = describe_multiplier(name, found, ratio, comparisons)
    return {"step_time_ratio": ratio, "compute_multiplier": asdict(found), "verdict": sentence}


def warnings_about(outcome: Outcome, baseline: Outcome, verdict: bool) -> Iterator[str]:
    """List the reasons to doubt this arm's figures."""
    name = outcome.arm.name
    for override in edges(outcome.choice, list(outcome.tuning)) if outcome.choice else ():
        yield f"{name} is best with {override}, at the edge of its grid. A value beyond that may be better still."
    times = [each.seconds[-1] / each.steps for each in outcome.runs.results]
    if verdict and times and max(times) > 1.2 * min(times):
        yield f"The step time of {name} varied by a factor of {max(times) / min(times):.1f} between its seeds."
    sizes = [{result.validation_bytes for result in each.runs.results} for each in (outcome, baseline)]
    if all(sizes) and sizes[0] != sizes[1]:
        yield f"{name} was scored on other text than {outcome.baseline}. Name a data.validation that both read alike."
    curve = outcome.curve() if outcome.lengths else []
    if curve and len(curve) <= sum(not runs.failures for runs in outcome.lengths.values()):
        yield f"The loss of {name} does not fall at every length, so verdicts use only those where it does."
    if curve and curve[-1]["epochs"] > 1:
        yield f"{name} repeats data ({curve[-1]['epochs']:.2f} epochs), so it gains less from length than it should."
