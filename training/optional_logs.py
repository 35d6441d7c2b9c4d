"""The logs that a setting turns on: `loss.tsv`, each layer's norms, and a profiler trace."""

from typing import Any

import torch

from checkpoint import is_sharded, write_atomically
from checkpoint.run_folder import whole_lines
from training import Callback, Metrics, Trainer
from training.logs import append_line, timestamp


class LossLog(Callback):
    """Writes `loss.tsv`, with one row for each logged step."""

    def on_start(self, trainer: Trainer) -> None:
        """Remove the rows of the steps that will run again."""
        self.path = trainer.folder.path / "loss.tsv"
        rows = whole_lines(self.path)[1:] if trainer.step else []
        kept = [row for row in rows if int(row.split("\t")[1]) <= trainer.step]
        write_atomically(self.path, "time\tstep\tloss\tvalidation_loss\n" + "".join(kept))

    def on_log(self, trainer: Trainer, metrics: Metrics) -> None:
        """Append a row with the training loss."""
        append_line(self.path, f"{timestamp()}\t{metrics.step}\t{metrics.loss:.6f}\t")

    def on_validation(self, trainer: Trainer, metrics: Metrics) -> None:
        """Fill in the validation loss of this step's row."""
        lines = whole_lines(self.path)
        if lines[-1].split("\t")[1] != str(metrics.step):
            lines.append(f"{timestamp()}\t{metrics.step}\t\t")
        lines[-1] = lines[-1].rpartition("\t")[0] + f"\t{metrics['validation/loss']:.6f}\n"
        write_atomically(self.path, "".join(lines))


class LayerNorms(Callback):
    """Logs the norms of each parameter's clipped gradient and of its update."""

    def on_start(self, trainer: Trainer) -> None:
        """Copy the weights if the next step is logged."""
        self.before = {}
        if trainer.should_log(trainer.step + 1):
            self.before = {each: each.detach().clone() for each in trainer.train_step.parameters}

    def on_step(self, trainer: Trainer, metrics: Metrics) -> None:
        """Add the norms to the step's metrics."""
        for name, parameter in trainer.model.named_parameters():
            if parameter in self.before and parameter.grad is not None:
                metrics[f"grad_norm/{name}"] = _norm(parameter.grad)
                metrics[f"update_norm/{name}"] = _norm(parameter.detach() - self.before[parameter])
        self.on_start(trainer)


def _norm(tensor: Any) -> torch.Tensor:
    norm = torch.linalg.vector_norm(tensor._values() if tensor.is_sparse else tensor)
    return norm.full_tensor() if is_sharded(norm) else norm


class Profiler(Callback):
    """Writes `profile.json`, a trace of the steps from `first` to `last`."""

    def __init__(self, first: int, last: int) -> None:
        self.steps = range(first, last + 1)
        self.profile: torch.profiler.profile | None = None

    def on_start(self, trainer: Trainer) -> None:
        """Start or stop the profiler for the next step."""
        if trainer.step + 1 not in self.steps:
            self.on_end(trainer)
        elif not self.profile:
            self.profile = torch.profiler.profile()
            self.profile.start()

    def on_step(self, trainer: Trainer, metrics: Metrics) -> None:
        """Start or stop the profiler between two steps."""
        self.on_start(trainer)

    def on_end(self, trainer: Trainer) -> None:
        """Stop the profiler, and write its trace."""
        if self.profile:
            with trainer.stopwatch.paused():
                self.profile.stop()
                self.profile.export_chrome_trace(str(trainer.folder.path / "profile.json"))
            self.profile = None
