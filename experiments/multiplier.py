"""The compute multiplier: the FLOPs that the baseline needs to match an arm's score, over the arm's own FLOPs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import stats
from scipy.interpolate import PchipInterpolator
from scipy.optimize import brentq

ALPHA = 0.05
POWER = 0.8
POINTS = 4001  # of the curve, at which the arm is compared with it


@dataclass(frozen=True)
class Multiplier:
    """Holds an estimate and its 95% interval. What the baseline's lengths do not bound is None."""

    value: float | None = None
    low: float | None = None
    high: float | None = None
    p_value: float | None = None  # of a multiplier of 1
    detectable: float | None = None  # the gain that such a comparison sees in 80% of trials


def lengths_around(ratios: Sequence[float]) -> list[float]:
    """Choose multiples of the baseline's length, in doublings, for arms with these multiples of its FLOPs."""
    doublings = [round(math.log2(ratio)) for ratio in (1, *ratios)]
    return [2.0**power for power in range(min(doublings) - 2, max(doublings) + 2)]


def falling_part(scores: Sequence[float], own: int) -> slice:
    """Find the stretch around the index `own` along which the scores fall. Elsewhere, a score tells no length."""
    first = last = own
    while first > 0 and scores[first - 1] > scores[first]:
        first -= 1
    while last + 1 < len(scores) and scores[last + 1] < scores[last]:
        last += 1
    return slice(first, last + 1)


def find_multiplier(
    flops: Sequence[float], scores: Sequence[Sequence[float]], arm_flops: float, arm_scores: Sequence[float]
) -> Multiplier:
    """Look an arm up on the baseline's `scores`, which have a row for each of its rising `flops` and a seed a column.

    The interval holds each amount of compute at which a paired t-test cannot tell the baseline from the arm.
    """
    logs = np.log(np.array(flops) / arm_flops)
    curves = PchipInterpolator(logs, scores)  # which follows the bend of a curve, and never overshoots
    at = np.append(np.linspace(logs[0], logs[-1], POINTS), 0.0)  # a multiplier of exactly 1 is among them
    at = np.unique(at[(at >= logs[0]) & (at <= logs[-1])])
    multipliers = np.exp(at)
    gaps = curves(at) - np.array(arm_scores)  # (point, seed), positive where the baseline is still behind
    gap = gaps.mean(axis=1)
    value = float(multipliers[np.abs(gap).argmin()]) if gap[0] >= 0 >= gap[-1] else None
    freedom = len(arm_scores) - 1
    if not freedom:
        return Multiplier(value)

    error = np.maximum(gaps.std(axis=1, ddof=1) / math.sqrt(len(arm_scores)), 1e-12)  # identical runs have none
    margin = error * stats.t.isf(ALPHA / 2, freedom)
    behind = multipliers[(gap > margin) & (multipliers <= (value or math.inf))]
    ahead = multipliers[(gap < -margin) & (multipliers >= (value or 0))]
    one = np.abs(at).argmin()
    visible = multipliers[gap[one] - gap >= _errors_needed(freedom) * error[one]]
    return Multiplier(
        value=value,
        low=float(behind[-1]) if behind.size else None,
        high=float(ahead[0]) if ahead.size else None,
        p_value=float(2 * stats.t.sf(abs(gap[one]) / error[one], freedom)),
        detectable=float(visible[0]) if visible.size else None,
    )


@cache
def _errors_needed(freedom: int) -> float:
    """Find the difference, in measured standard errors, that a new t-test sees with the chance `POWER`."""
    # A few seeds measure the error poorly, so the power is averaged over what the measurement may have been.
    measured = np.sqrt(stats.chi2.ppf(np.linspace(0.005, 0.995, 100), freedom) / freedom)
    limit = stats.t.isf(ALPHA / 2, freedom)
    return brentq(lambda size: stats.nct.sf(limit, freedom, size * measured).mean() - POWER, 0, 4 * limit)


def describe_multiplier(name: str, found: Multiplier, step_ratio: float, comparisons: int) -> str:
    """Put the verdict into a sentence. `comparisons` counts the arms that are judged together."""
    step = f"takes {step_ratio:.2f} times as long a step."
    if found.low and found.high:
        span = f"{found.low:.2f} to {found.high:.2f}"
    elif found.low or found.high:
        span = f"at least {found.low:.2f}" if found.low else f"at most {found.high:.2f}"
    else:
        estimate = f"seems worth {found.value:.2f} times the compute" if found.value else "lies beyond the --lengths"
        return f"{name} {estimate} (it takes more seeds to bound that), and {step}"
    if (found.low or 0) <= 1 <= (found.high or math.inf):
        seen = f"; a factor of {found.detectable:.2f} would have been seen 80% of the time" if found.detectable else ""
        return f"For {name}, no difference can be seen (it is worth {span} times the compute{seen}), and it {step}"
    worth = f"{span} times the compute (beyond the --lengths)"
    if found.value:
        worth = f"{found.value:.2f} times the compute ({span})"
    may_be_chance = (found.p_value or 0) * comparisons >= ALPHA  # Bonferroni's correction
    doubt = f", which among {comparisons} arms may be chance" if may_be_chance else ""
    return f"{name} is worth {worth}{doubt}, and {step}"
