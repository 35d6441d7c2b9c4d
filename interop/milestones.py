"""Exports during a run, and the check at its start that they will be possible."""

from pathlib import Path

from torch import nn

from checkpoint.probe import custom_class
from config import TrainingConfig, UserError
from interop.exporting import export_model
from interop.names import is_stock
from interop.to_gguf import check_gguf, split_name
from interop.to_transformers import stock_config
from interop.transformers_model import TransformersModel
from model import GPT
from tokenizer import Tokenizer
from training import Callback, Trainer


def check_exports(training: TrainingConfig, model: nn.Module, tokenizer: Tokenizer | None = None) -> None:
    """Refuse a run whose milestones could not be exported. The model has no adapters, and may be on the meta device."""
    formats = training.export_milestones
    name = None if isinstance(model, TransformersModel) else custom_class(model)
    if formats and name and not training.allow_changed_model:
        raise UserError(f"training.export_milestones cannot export {name}, which is not part of model/. Move it there.")
    if "gguf" in formats:
        check_gguf(model)
        if tokenizer:
            split_name(tokenizer)
    if "transformers" in formats and isinstance(model, GPT) and is_stock(model):
        stock_config(model.config.resolved())  # which refuses a Llama that transformers does not take


class MilestoneExports(Callback):
    """Exports every milestone that has no export yet, so that a kill between the two loses nothing."""

    def on_start(self, trainer: Trainer) -> None:
        """Write the exports that are missing."""
        training = trainer.config.training
        for checkpoint in trainer.folder.checkpoints():
            for format in training.export_milestones:
                out = trainer.folder.path / "exports" / (checkpoint.path.name + (".gguf" if format == "gguf" else ""))
                if "milestone" in checkpoint.manifest["labels"] and not out.exists():
                    export_model(checkpoint.path, format, out, training.allow_changed_model)

    def on_save(self, trainer: Trainer, path: Path) -> None:
        """Export the new checkpoint if it is a milestone."""
        with trainer.stopwatch.paused():
            self.on_start(trainer)
