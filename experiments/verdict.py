"""From an arm's runs and its baseline's to its figures, its verdict, and the warnings that go with it."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from statistics import mean, stdev
from typing import Any

from experiments.arms import Arm, Variant, edges
from experiments.comparison import exceeds_noise
from experiments.multiplier import Multiplier, describe_multiplier, falling_part, find_multiplier
from experiments.runs import Runs
from experiments.timing import Measurement
from training.reporting.provenance import git_state

MOST_UNSTEADINESS = 1.2


@dataclass
class Outcome:
    """All that a sweep has found out about one arm."""

    arm: Arm
    baseline: str  # its name
    runs: Runs = field(default_factory=Runs)
    costs: Measurement | None = None
    tuning: dict[Variant, Runs] = field(default_factory=dict)
    choice: Variant = ()  # the best of those
    lengths: dict[int, Runs] = field(default_factory=dict)  # a baseline's other runs, by their steps

    @property
    def failures(self) -> list[str]:
        """Of all its runs."""
        return [each for runs in (*self.tuning.values(), self.runs, *self.lengths.values()) for each in runs.failures]

    def metrics(self, runs: Runs) -> dict[str, Any]:
        """The scores and the costs of some of its runs. The costs are those of one run."""
        scores, results = runs.scores, runs.results
        tokens = round(mean(result.tokens[-1] for result in results)) if results else None
        return {
            "seeds": [config.seed for config in runs.configs],
            "failed": len(runs.failures),
            "bits_per_byte": mean(scores) if scores else None,
            "spread": stdev(scores) if len(scores) > 1 else None,
            "scores": scores,
            "tokens": tokens,
            "flops": tokens * self.costs.flops_per_token if tokens and self.costs else None,
            "seconds": mean(result.seconds[-1] for result in results) if results else None,
            "tokens_per_second": mean(result.tokens_per_second for result in results) if results else None,
            "epochs": max((result.epochs for result in results), default=None),
            "run_dirs": [config.run_dir for config in runs.configs],
        }

    def whole_lengths(self) -> list[dict[str, Any]]:
        """The figures of a baseline at each length, its own included, at which no seed has failed."""
        rungs = [self.metrics(runs) for runs in (self.runs, *self.lengths.values()) if not runs.failures]
        return sorted((rung for rung in rungs if rung["flops"]), key=lambda rung: rung["flops"])

    def curve(self) -> list[dict[str, Any]]:
        """Those of them along which the loss falls."""
        rungs, own = self.whole_lengths(), self.metrics(self.runs)
        return rungs[falling_part([rung["bits_per_byte"] for rung in rungs], rungs.index(own))] if own in rungs else []


def compare(outcome: Outcome, baseline: Outcome) -> dict[str, Any]:
    """The arm's entry in results.json, without a verdict."""
    arm, costs, own, first = outcome.arm, outcome.costs, outcome.runs.scores, baseline.runs.scores
    is_compared = outcome is not baseline and own and first
    tuning = {" ".join(choice): runs for choice, runs in outcome.tuning.items()}
    return {
        "settings": list(arm.overrides),
        "tuned": list(outcome.choice),
        "baseline": outcome.baseline,
        "code": arm.code and str(arm.code),
        "git_commit": arm.code and git_state(arm.code)["git_commit"],
        "parameters": costs and costs.parameters,
        "flops_per_token": costs and costs.flops_per_token,
        **outcome.metrics(outcome.runs),
        "difference": mean(own) - mean(first) if is_compared else None,
        "beyond_noise": exceeds_noise(first, own) if is_compared else None,
        "failures": outcome.failures,
        "tuning": {
            name: {"seeds": [config.seed for config in runs.configs], "scores": runs.scores}
            for name, runs in tuning.items()
        },
        "lengths": [{"steps": steps} | outcome.metrics(runs) for steps, runs in outcome.lengths.items()],
    }


def judge(outcome: Outcome, baseline: Outcome, comparisons: int) -> dict[str, Any]:
    """What `--verdict` adds to that entry."""
    name, curve, flops = outcome.arm.name, baseline.curve(), outcome.metrics(outcome.runs)["flops"]
    seconds, baseline_seconds = (each.costs.step_seconds if each.costs else None for each in (outcome, baseline))
    step_ratio = seconds / baseline_seconds if seconds and baseline_seconds else None
    found, sentence = Multiplier(), None
    if outcome.runs.failures or not flops:  # the seeds that survive would flatter it
        sentence = f"{name} gets no verdict, since it failed."
    elif outcome is baseline:
        found = Multiplier(1.0, 1.0, 1.0)
    elif not curve or not step_ratio:
        sentence = f"{name} gets no verdict, since its baseline {outcome.baseline} failed."
    elif len(curve) < 2:
        sentence = f"{name} gets no verdict, since {outcome.baseline} has no two lengths between which its loss falls."
    else:
        lengths, scores = ([rung[key] for rung in curve] for key in ("flops", "scores"))
        found = find_multiplier(lengths, scores, flops, outcome.runs.scores)
        sentence = describe_multiplier(name, found, step_ratio, comparisons)
    return {
        "step_seconds": seconds,
        "step_time_ratio": step_ratio,
        "compute_multiplier": asdict(found),
        "verdict": sentence,
    }


def warnings_about(outcome: Outcome, baseline: Outcome) -> Iterator[str]:
    """What should make a reader doubt this arm's figures."""
    name = outcome.arm.name
    for override in edges(outcome.choice, list(outcome.tuning)) if outcome.choice else ():
        yield f"{name} is best with {override}, at the edge of its grid. A value beyond that may be better still."
    if outcome.costs and (factor := outcome.costs.unsteadiness) > MOST_UNSTEADINESS:
        yield f"The step time of {name} varied by a factor of {factor:.1f}. --rerun times it again, on a quiet machine."
    sizes = [{result.validation_bytes for result in each.runs.results} for each in (outcome, baseline)]
    if all(sizes) and sizes[0] != sizes[1]:
        yield f"{name} was scored on other text than {outcome.baseline}. Name a data.validation that both read alike."
    if outcome.lengths and (curve := outcome.curve()):
        if len(curve) < len(outcome.whole_lengths()):
            yield f"The loss of {name} does not fall at every length, so verdicts use only those where it does."
        if (epochs := curve[-1]["epochs"]) > 1:
            yield f"{name} repeats data ({epochs:.2f} epochs), so it gains less from length, and gains look larger."
