"""How far a run has come, and what it reports of each step."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from data import Cursor
from launch import Plan
from launch.memory import memory_in_use
from launch.speed import measured_peak_flops, published_peak_flops


@dataclass(frozen=True)
class Progress:
    """How far a run has come. A checkpoint stores it."""

    cursors: list[Cursor] = field(default_factory=list)
    step: int = 0
    tokens: int = 0
    fraction: float = 0.0  # of the run
    train_seconds: float = 0.0
    compile_seconds: float = 0.0
    validation_loss: float | None = None  # if this step was validated
    best_validation_loss: float | None = None
    initial_validation_loss: float | None = None  # of the model that `training.init_from` names

    @property
    def epochs(self) -> float:
        """How many times the least-read corpus has been read."""
        return min(cursor.epochs for cursor in self.cursors)

    def to_json(self) -> dict[str, Any]:
        """Return everything but the cursors, which are stored with the data."""
        return {key: value for key, value in vars(self).items() if key != "cursors"}


class Metrics(Mapping[str, Any]):
    """One step's values, by their names in `metrics.jsonl`. A value leaves the device only when it is read."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.entries = values

    def __getitem__(self, key: str) -> Any:
        value = self.entries[key]
        if isinstance(value, Tensor):
            value = self.entries[key] = value.item()
        return value

    def __setitem__(self, key: str, value: Any) -> None:
        self.entries[key] = value

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __repr__(self) -> str:
        return f"Metrics({dict(self)})"

    step = property(lambda self: self["step"])
    total_steps = property(lambda self: self["total_steps"])
    loss = property(lambda self: self["train/loss"])
    tokens = property(lambda self: self["train/tokens"])
    tokens_per_second = property(lambda self: self["speed/tokens_per_second"])
    elapsed_seconds = property(lambda self: self["speed/train_seconds"])
    memory_bytes = property(lambda self: self["memory/bytes"])


class Stopwatch:
    """Measures the speed, and the training time, which leaves out start-up, compiling, validation and saving."""

    def __init__(self, plan: Plan, ranks: int) -> None:
        self.plan = plan
        self.precision = plan.precision
        self.ranks = ranks
        self.start(Progress())

    def start(self, progress: Progress) -> None:
        """Go on from the time and the tokens of `progress`."""
        self._origin = time.perf_counter() - progress.train_seconds
        self._begin_lap(progress.train_seconds, progress)

    def _begin_lap(self, seconds: float, progress: Progress) -> None:
        self._lap_seconds = seconds
        self._lap_tokens = progress.tokens
        self._lap_wait = 0.0  # for data

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The time inside does not count as training."""
        self.precision.synchronize()  # what is queued on the device is still training
        origin = self._origin
        start = time.perf_counter()
        yield
        self._origin = origin + time.perf_counter() - start

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        """The time inside counts as training, and also as waiting."""
        start = time.perf_counter()
        yield
        self._lap_wait += time.perf_counter() - start

    def measure(self, progress: Progress, end_lap: bool) -> dict[str, float]:
        """Return the metrics of the speed, the FLOPs and the memory. Ending a lap waits for the device."""
        if end_lap:
            self.precision.synchronize()
        seconds = time.perf_counter() - self._origin
        lap_seconds = seconds - self._lap_seconds
        tokens_per_second = (progress.tokens - self._lap_tokens) / lap_seconds
        stage = self.plan.length.stage_at(progress.step)
        flops_per_rank = tokens_per_second * self.plan.shape_flops[stage.seq_len, stage.softmax_sample] / self.ranks
        metrics = {
            "train/flops": progress.tokens * self.plan.flops_per_token(progress.step),
            "speed/tokens_per_second": tokens_per_second,
            "speed/utilisation": flops_per_rank / measured_peak_flops(self.precision),
            "speed/data_wait_share": self._lap_wait / lap_seconds,
            "speed/train_seconds": seconds,
            "speed/compile_seconds": progress.compile_seconds,
            "memory/bytes": memory_in_use(self.precision.device),
        }
        published_peak = published_peak_flops(self.precision)
        if published_peak:
            metrics["speed/mfu"] = flops_per_rank / published_peak
        if end_lap:
            self._begin_lap(seconds, progress)
        return metrics
