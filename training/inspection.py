"""Optional callbacks: each layer's norms, a profiler trace, and exports at milestones."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from checkpoint import is_sharded
from config import notice
from interop import export_model
from training.callbacks import Callback
from training.metrics import Metrics
from training.state import named_parameters

if TYPE_CHECKING:
    from training.trainer import Trainer


def norm_of(tensor: Any) -> Tensor:
    norm = torch.linalg.vector_norm(tensor.detach())
    return norm.full_tensor() if is_sharded(norm) else norm


class LayerNorms(Callback):
    """The norms of each parameter's clipped gradient and of its update. Holds a copy of the weights for one step."""

    def on_start(self, trainer: Trainer) -> None:
        self.before: dict[str, Tensor] = {}
        if trainer.is_logged(trainer.step + 1):
            parameters = named_parameters(trainer.learner).items()
            self.before = {
                name: parameter.detach().clone() for name, parameter in parameters if parameter.requires_grad
            }

    def on_step(self, trainer: Trainer, metrics: Metrics) -> None:
        for name, parameter in named_parameters(trainer.learner).items():
            if name in self.before and parameter.grad is not None:
                metrics[f"grad_norm/{name}"] = norm_of(parameter.grad)
                metrics[f"update_norm/{name}"] = norm_of(parameter.detach() - self.before[name])
        self.on_start(trainer)


class Profiler(Callback):
    def __init__(self, first: int, last: int) -> None:
        self.first, self.last = first, last
        self.profile: torch.profiler.profile | None = None

    def on_start(self, trainer: Trainer) -> None:
        if self.profile is None and self.first <= trainer.step + 1 <= self.last:
            self.profile = torch.profiler.profile()
            self.profile.start()

    def on_step(self, trainer: Trainer, metrics: Metrics) -> None:
        if metrics.step == self.last:
            self.on_end(trainer)
        self.on_start(trainer)

    def on_end(self, trainer: Trainer) -> None:
        if self.profile:
            with trainer.stopwatch.paused():
                self.profile.stop()
                self.profile.export_chrome_trace(str(path := trainer.folder.path / "profile.json"))
            self.profile = None
            notice(f"Wrote the trace {path}, which Perfetto and chrome://tracing open.")


class MilestoneExports(Callback):
    def on_start(self, trainer: Trainer) -> None:
        """Exports every milestone that has none yet, so that a kill between the two loses nothing."""
        for checkpoint in trainer.folder.checkpoints():
            for format in (
                trainer.config.training.export_milestones if "milestone" in checkpoint.manifest["labels"] else ()
            ):
                out = trainer.folder.path / "exports" / (checkpoint.path.name + (".gguf" if format == "gguf" else ""))
                if not out.exists():
                    export_model(checkpoint.path, format, out)

    def on_save(self, trainer: Trainer, path: Path) -> None:
        with trainer.stopwatch.paused():
            self.on_start(trainer)
