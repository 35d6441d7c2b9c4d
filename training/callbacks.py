"""The one way to watch or stop a run. The built-in logs use it too."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from training.metrics import Metrics

if TYPE_CHECKING:
    from training.trainer import Trainer


class Callback:
    """Override what you need, and call `trainer.stop()` to end the run. Under torchrun, every rank has its own."""

    def on_start(self, trainer: "Trainer") -> None:
        """Called before the first step. After a resume, `trainer.step` is above 0."""

    def on_step(self, trainer: "Trainer", metrics: Metrics) -> None:
        """Called after each step. Values that you add to `metrics` are logged. Reading one waits for the device."""

    def on_log(self, trainer: "Trainer", metrics: Metrics) -> None:
        """Called after `on_step`, at the steps that are logged."""

    def on_validation(self, trainer: "Trainer", metrics: Metrics) -> None:
        """Called after each validation. `metrics` has `step` and the `validation/` values."""

    def on_evaluate(self, trainer: "Trainer") -> None:
        """Called when tasks are due. Score the model inside `trainer.evaluating()`, and call `trainer.log_tasks`."""

    def on_tasks(self, trainer: "Trainer", metrics: Metrics) -> None:
        """Called after the tasks are scored. `metrics` has `step` and the `tasks/` values."""

    def on_sample(self, trainer: "Trainer", prompt: str, text: str) -> None:
        """Called at each validation, for each of `logging.sample_prompts`."""

    def on_save(self, trainer: "Trainer", path: Path) -> None:
        """Called on the first rank only, once the checkpoint is whole, which may be some steps later."""

    def on_end(self, trainer: "Trainer") -> None:
        """Called however the run ends."""

    def summary(self) -> dict[str, str]:
        """Return lines for the start-up summary, by name."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Return the JSON values to keep in each checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called on a resume, before `on_start`, with what `state_dict` returned."""


class Callbacks(list[Callback]):
    """A run's callbacks. The first `error` that one raises is kept, so that every rank can finish the step and save."""

    error: Exception | None = None

    def notify(self, event: str, trainer: "Trainer", *values: Any) -> None:
        """Call the method `event` of each callback."""
        for callback in self:
            try:
                getattr(callback, event)(trainer, *values)
            except Exception as error:
                self.error = self.error or error

    def states(self) -> dict[str, Any]:
        """Collect the callbacks' states. One that cannot be stored does not prevent the checkpoint."""
        states = {}
        for key, callback in self.by_key().items():
            try:
                states[key] = json.loads(json.dumps(callback.state_dict()))
            except Exception as error:
                self.error = self.error or error
        return states

    def by_key(self) -> dict[str, Callback]:
        """Name the callbacks by class, and number them within it, so that adding one does not mix up the states."""
        names = [type(callback).__name__ for callback in self]
        return {f"{name}/{names[:index].count(name)}": self[index] for index, name in enumerate(names)}
