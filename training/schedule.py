"""The learning rate and the weight decay over a run, as multipliers of their peaks. `progress` runs from 0 to 1."""

import math

from config import OptimizerConfig


def lr_multiplier(step: int, progress: float, config: OptimizerConfig) -> float:
    """Return the linear warm-up times the schedule. `step` counts from 1, and `progress` is that before the step."""
    warm_up = min(1.0, step / (config.warmup_steps or 1))
    return warm_up * _multiplier(config.schedule, progress, config)


def weight_decay_multiplier(progress: float, config: OptimizerConfig) -> float:
    """Return the weight decay's schedule, which has no warm-up."""
    return _multiplier(config.weight_decay_schedule, progress, config)


def decay_starts(before: float, after: float, config: OptimizerConfig) -> bool:
    """Return whether the step between these two points of the run is the last one at the peak learning rate."""
    if config.schedule not in ("wsd", "step"):
        return False
    return _multiplier(config.schedule, before, config) == 1 and _multiplier(config.schedule, after, config) < 1


def _multiplier(schedule: str, progress: float, config: OptimizerConfig) -> float:
    if schedule == "constant":
        return 1.0
    if schedule == "step":
        drops = sum(progress >= point for point in config.drop_at)
        return config.drop_factor**drops
    if schedule == "cosine":
        remaining = (1 + math.cos(math.pi * progress)) / 2
    else:
        assert schedule == "wsd", f"The schedule {schedule} has no formula."
        remaining = (1 - progress) / config.decay_share
    return 1.0 if remaining >= 1 else config.final_share + (1 - config.final_share) * remaining
