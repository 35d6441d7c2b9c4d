"""How far a run has come, and what it reports of each step."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from data import Cursor
from model import Precision


@dataclass(frozen=True)
class Progress:
    cursors: list[Cursor] = field(default_factory=list)
    step: int = 0
    tokens: int = 0
    share: float = 0.0  # of the run
    train_seconds: float = 0.0
    compile_seconds: float = 0.0
    validation_loss: float | None = None  # if this step was validated
    best_validation_loss: float | None = None

    @property
    def epochs(self) -> float:
        return min(cursor.epochs for cursor in self.cursors)

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "cursors"}


class Metrics(Mapping[str, Any]):
    """One step's values, by their names in `metrics.jsonl`. A value leaves the device only when it is read."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.entries = values

    def __getitem__(self, key: str) -> Any:
        if isinstance(value := self.entries[key], Tensor):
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
    """Training time, without start-up, compilation, validation and saving; and rates since the last lap."""

    def __init__(self, precision: Precision, progress: Progress) -> None:
        self.precision = precision
        self.origin = time.perf_counter() - progress.train_seconds
        self.lap_seconds, self.lap_tokens = progress.train_seconds, progress.tokens
        self.lap_wait = 0.0  # for data

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.origin

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.precision.synchronize()  # what is queued on the device is still training
        start = time.perf_counter()
        yield
        self.origin += time.perf_counter() - start

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.lap_wait += time.perf_counter() - start

    def rates(self, tokens: int, end_lap: bool) -> tuple[float, float]:
        """Tokens a second, and the share of the time spent waiting for data."""
        if end_lap:
            self.precision.synchronize()
        now = self.seconds
        rates = (tokens - self.lap_tokens) / (now - self.lap_seconds), self.lap_wait / (now - self.lap_seconds)
        if end_lap:
            self.lap_seconds, self.lap_tokens, self.lap_wait = now, tokens, 0.0
        return rates
