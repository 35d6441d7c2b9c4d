"""The statistics, on simulated runs whose true multiplier is known."""

import numpy as np
import pytest
from scipy.stats import ttest_rel

from experiments.multiplier import Multiplier, describe_multiplier, falling_part, find_multiplier, lengths_around

LENGTHS = np.array([0.25, 0.5, 1, 2])


def loss(compute):
    return 1.2 + 0.8 * compute**-0.3


def simulate(rng, worths, seeds=3, shared=0.0, cost=1.0):
    """Short runs are noisier, and a seed may move all of its runs alike by `shared`."""
    luck = rng.normal(0, shared, seeds)
    baseline = loss(LENGTHS)[:, None] + luck + rng.normal(0, 0.004, (4, seeds)) / np.sqrt(LENGTHS)[:, None]
    arms = [loss(worth * cost) + luck + rng.normal(0, 0.004, seeds) for worth in worths]
    return [find_multiplier(LENGTHS * 1e15, baseline, cost * 1e15, arm) for arm in arms]


def holds(found, truth):
    return (found.low or 0) <= truth <= (found.high or np.inf)


@pytest.mark.parametrize(
    "worth, options", [(1, {}), (1, {"shared": 0.01}), (1.31, {"seeds": 5}), (0.5, {"cost": 1.4, "seeds": 2})]
)
def test_the_interval_holds_the_truth_95_times_in_100(worth, options):
    rng = np.random.default_rng(0)
    found = [simulate(rng, [worth], **options)[0] for _ in range(400)]
    assert 0.92 <= np.mean([holds(each, worth) for each in found]) <= 0.98
    assert np.median([each.value for each in found]) == pytest.approx(worth, rel=0.01)


def test_among_idle_arms_a_plain_claim_is_rare_and_a_real_gain_is_found():
    rng = np.random.default_rng(1)
    sweeps = [simulate(rng, [1, 1, 1, 1, 1.5]) for _ in range(200)]
    said = [[describe_multiplier("it", each, 1, comparisons=5) for each in found] for found in sweeps]
    any_claim = np.mean([any("no difference" not in each for each in five[:4]) for five in said])
    plain_claim = np.mean(
        [any("no difference" not in each and "chance" not in each for each in five[:4]) for five in said]
    )
    assert plain_claim <= 0.07 < any_claim
    assert np.mean([five[4].startswith("it is worth 1.") for five in said]) > 0.95


@pytest.mark.parametrize("seeds", [3, 5])
def test_the_factor_that_would_have_been_seen_is_seen_80_times_in_100(seeds):
    rng = np.random.default_rng(3)
    idle = [simulate(rng, [1], seeds)[0] for _ in range(300)]
    trials = [simulate(rng, [each.detectable], seeds)[0] for each in idle if holds(each, 1) and each.detectable]
    assert len(trials) > 270 and 0.75 <= np.mean([not holds(each, 1) for each in trials]) <= 0.88


def test_at_equal_compute_it_is_a_paired_t_test():
    baseline, arm = [[2.5, 2.6, 2.4], [2.0, 2.1, 1.95], [1.7, 1.8, 1.6]], [1.97, 2.04, 1.93]
    assert find_multiplier([1, 2, 4], baseline, 2, arm).p_value == pytest.approx(ttest_rel(baseline[1], arm).pvalue)


def test_beyond_the_lengths_there_is_only_a_bound():
    better, worse = simulate(np.random.default_rng(2), [6, 0.05])
    assert (better.value, better.low, better.high) == (None, pytest.approx(2), None)
    assert (worse.value, worse.low, worse.high) == (None, None, pytest.approx(0.25))
    assert "worth at least 2.00 times" in describe_multiplier("it", better, 1, 1)
    assert "worth at most 0.25 times" in describe_multiplier("it", worse, 1, 1)
    (alone,) = simulate(np.random.default_rng(2), [1.3], seeds=1)
    assert (alone.value, alone.low, alone.high) == (pytest.approx(1.3, rel=0.1), None, None)
    assert "more seeds" in describe_multiplier("it", alone, 1, 1)


def test_the_sentences():
    assert (
        describe_multiplier("wide", Multiplier(1.31, 1.22, 1.41, 0.001), 1.08, 1)
        == "wide is worth 1.31 times the compute (1.22 to 1.41), and takes 1.08 times as long a step."
    )
    unseen = describe_multiplier("wide", Multiplier(1.0, 0.8, 1.25, 0.9, 1.5), 1, 1)
    assert "no difference can be seen" in unseen and "a factor of 1.50 would have been seen 80% of" in unseen


def test_the_lengths_reach_past_every_arm_and_end_where_the_loss_rises():
    assert lengths_around([1.1]) == [0.25, 0.5, 1, 2]
    assert lengths_around([0.5, 2]) == [0.125, 0.25, 0.5, 1, 2, 4]
    scores = [2.0, 2.1, 1.9, 1.8, 1.85]
    assert scores[falling_part(scores, own=2)] == [2.1, 1.9, 1.8]
