"""The one way to watch or stop a run. The built-in logs use it too."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from training.metrics import Metrics

if TYPE_CHECKING:
    from training.trainer import Trainer


class Callback:
    """Override what you need, and call `trainer.stop()` to end the run. Under torchrun, every rank has its own."""

    def on_start(self, trainer: Trainer) -> None:
        """`trainer.step` is above 0 after a resume."""

    def on_step(self, trainer: Trainer, metrics: Metrics) -> None:
        """Values that are added to `metrics` are logged. Reading one waits for the device."""

    def on_log(self, trainer: Trainer, metrics: Metrics) -> None:
        """After `on_step`, at the steps that are logged."""

    def on_validation(self, trainer: Trainer, metrics: Metrics) -> None:
        """`metrics` has `step`, and the `validation/` values."""

    def on_tasks(self, trainer: Trainer, metrics: Metrics) -> None:
        """`metrics` has `step` and the `tasks/` values."""

    def on_sample(self, trainer: Trainer, prompt: str, text: str) -> None:
        """At each validation, for each of `logging.sample_prompts`."""

    def on_save(self, trainer: Trainer, path: Path) -> None:
        """On the first rank only, once the checkpoint is whole, which may be some steps later."""

    def on_end(self, trainer: Trainer) -> None:
        """However the run ends."""

    def state_dict(self) -> dict[str, Any]:
        """JSON values to keep in each checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Before `on_start`, after a resume."""


def by_state_key(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """By class, and numbered within it, so that adding a callback does not mix up the others' states."""
    names = [type(callback).__name__ for callback in callbacks]
    return {f"{name}/{names[:index].count(name)}": callbacks[index] for index, name in enumerate(names)}
