"""How far a run has come, and what it reports of each step."""

import time
from collections import UserDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from data import Cursor
from launch import Plan
from launch.memory import memory_in_use
from launch.speed import measured_peak_flops, published_peak_flops


@dataclass(frozen=True)
class Progress:
    """How far a run has come. A checkpoint stores it."""

    cursors: list[Cursor]
    step: int = 0
    tokens: int = 0
    fraction: float = 0.0  # of the run
    train_seconds: float = 0.0
    compile_seconds: float = 0.0
    validation_loss: float | None = None  # if this step was validated
    best_validation_loss: float | None = None
    initial_validation_loss: float | None = None  # of a fine-tune's base model, before the first step

    @property
    def epochs(self) -> float:
        """How many times the least-read corpus has been read."""
        return min(cursor.epochs for cursor in self.cursors)


class Metrics(UserDict[str, Any]):
    """One step's values, by their names in `metrics.jsonl`. A value leaves the device only when it is read."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.data = values

    def __getitem__(self, key: str) -> Any:
        if isinstance(self.data[key], Tensor):
            self.data[key] = self.data[key].item()
        return self.data[key]

    step = property(lambda self: self["step"])
    total_steps = property(lambda self: self["total_steps"])
    loss = property(lambda self: self["train/loss"])
    tokens = property(lambda self: self["train/tokens"])
    tokens_per_second = property(lambda self: self["speed/tokens_per_second"])
    elapsed_seconds = property(lambda self: self["speed/train_seconds"])
    memory_bytes = property(lambda self: self["memory/bytes"])


class Stopwatch:
    """Measures the training time, without start-up, validation and saving, and the speed in each lap between logs."""

    def __init__(self, plan: Plan, ranks: int) -> None:
        self.plan = plan
        self.ranks = ranks
        self.start(Progress([]))

    def start(self, progress: Progress) -> None:
        """Begin a lap at the time and the tokens of `progress`."""
        self._origin = time.perf_counter() - progress.train_seconds
        self._lap_start = progress
        self._data_wait = 0.0

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The time inside does not count as training."""
        self.plan.precision.synchronize()  # what is queued on the device is still training
        seconds = time.perf_counter() - self._origin
        yield
        self._origin = time.perf_counter() - seconds

    def wait_for(self, batches: Iterator[Any]) -> Any:
        """Return the next batch, and count the time that it took to come."""
        start = time.perf_counter()
        batch = next(batches)
        self._data_wait += time.perf_counter() - start
        return batch

    def measure(self, progress: Progress, end_lap: bool) -> dict[str, float]:
        """Return the metrics of the speed, the FLOPs and the memory. Ending a lap waits for the device."""
        precision = self.plan.precision
        if end_lap:
            precision.synchronize()
        seconds = time.perf_counter() - self._origin
        lap_seconds = seconds - self._lap_start.train_seconds
        tokens_per_second = (progress.tokens - self._lap_start.tokens) / lap_seconds
        stage = self.plan.length.stage_at(progress.step)
        flops_per_rank = tokens_per_second * self.plan.shape_flops[stage.seq_len, stage.softmax_sample] / self.ranks
        metrics = {
            "train/flops": progress.tokens * self.plan.flops_per_token(progress.step),
            "speed/tokens_per_second": tokens_per_second,
            "speed/utilisation": flops_per_rank / measured_peak_flops(precision),
            "speed/data_wait_share": self._data_wait / lap_seconds,
            "speed/train_seconds": seconds,
            "speed/compile_seconds": progress.compile_seconds,
            "memory/bytes": memory_in_use(precision.device),
        }
        published_peak = published_peak_flops(precision)
        if published_peak:
            metrics["speed/mfu"] = flops_per_rank / published_peak
        if end_lap:
            self._lap_start = Progress([], tokens=progress.tokens, train_seconds=seconds)
            self._data_wait = 0.0
        return metrics
