"""Optional callbacks that look inside a run: each layer's norms, and a profiler trace."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from checkpoint import is_sharded
from config import notice
from training.callbacks import Callback
from training.metrics import Metrics

if TYPE_CHECKING:
    from training.trainer import Trainer


def _norm(tensor: Any) -> Tensor:
    norm = torch.linalg.vector_norm(tensor._values() if tensor.is_sparse else tensor.detach())
    return norm.full_tensor() if is_sharded(norm) else norm


class LayerNorms(Callback):
    """Logs the norms of each parameter's clipped gradient and of its update. It copies the weights for that."""

    def on_start(self, trainer: "Trainer") -> None:
        """Copy the weights if the next step is logged."""
        self.before: dict[str, Tensor] = {}
        if trainer.should_log(trainer.step + 1):
            parameters = trainer.model.named_parameters()
            self.before = {
                name: parameter.detach().clone() for name, parameter in parameters if parameter.requires_grad
            }

    def on_step(self, trainer: "Trainer", metrics: Metrics) -> None:
        """Add the norms to the step's metrics."""
        for name, parameter in trainer.model.named_parameters():
            if name in self.before and parameter.grad is not None:
                metrics[f"grad_norm/{name}"] = _norm(parameter.grad)
                metrics[f"update_norm/{name}"] = _norm(parameter.detach() - self.before[name])
        self.on_start(trainer)


class Profiler(Callback):
    """Writes a trace of the steps from `first` to `last`."""

    def __init__(self, first: int, last: int) -> None:
        self.first = first
        self.last = last
        self.profile: torch.profiler.profile | None = None

    def on_start(self, trainer: "Trainer") -> None:
        """Start the profiler if the next step is to be traced."""
        if self.profile is None and self.first <= trainer.step + 1 <= self.last:
            self.profile = torch.profiler.profile()
            self.profile.start()

    def on_step(self, trainer: "Trainer", metrics: Metrics) -> None:
        """Start or stop the profiler between two steps."""
        if metrics.step == self.last:
            self.on_end(trainer)
        self.on_start(trainer)

    def on_end(self, trainer: "Trainer") -> None:
        """Stop the profiler, and write its trace."""
        if self.profile:
            path = trainer.folder.path / "profile.json"
            with trainer.stopwatch.paused():
                self.profile.stop()
                self.profile.export_chrome_trace(str(path))
            self.profile = None
            notice(f"Wrote the trace {path}, which Perfetto and chrome://tracing open.")
