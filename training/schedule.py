"""The learning rate and the weight decay over a run, as shares of their peaks. `progress` runs from 0 to 1."""

import math

from config import OptimizerConfig


def course(kind: str, progress: float, config: OptimizerConfig) -> float:
    if kind == "constant":
        return 1.0
    if kind == "step":
        return config.drop_factor ** sum(progress >= point for point in config.drop_at)
    left = (1 + math.cos(math.pi * progress)) / 2 if kind == "cosine" else (1 - progress) / config.decay_share
    return 1.0 if left >= 1 else config.final_share + (1 - config.final_share) * left


def rate_share(step: int, progress: float, config: OptimizerConfig) -> float:
    """`step` counts from 1, and `progress` is that before the step."""
    return min(1.0, step / (config.warmup_steps or 1)) * course(config.schedule, progress, config)


def decay_share(progress: float, config: OptimizerConfig) -> float:
    return course(config.weight_decay_schedule, progress, config)


def decay_starts(before: float, after: float, config: OptimizerConfig) -> bool:
    """Whether the step between these two is the last of a stable phase."""
    kind = config.schedule
    return kind in ("wsd", "step") and course(kind, before, config) == 1 > course(kind, after, config)
