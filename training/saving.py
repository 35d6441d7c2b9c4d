"""A run's checkpoints: when one is due, and what it holds. Nothing in one depends on the number of ranks."""

import json
import time
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from checkpoint import RunFolder, write_checkpoint
from checkpoint.probe import custom_class
from model import LanguageModel
from training.metrics import Progress
from training.schedule import decay_starts
from training.step import TrainStep

if TYPE_CHECKING:
    from training.trainer import Trainer

NEVER_PRUNED = {"milestone", "before_decay"}
TENSOR = "$tensor"  # in JSON, the key that names a tensor in the optimizer's file


class Saver:
    """Collects the reasons for a checkpoint, and writes one at a time."""

    def __init__(self, folder: RunFolder, train_step: TrainStep) -> None:
        self.folder = folder
        self.train_step = train_step
        self.settings = train_step.config.training
        self.world = train_step.world
        self.known_paths = set(folder.checkpoint_paths())
        start = train_step.plan.start
        self.saved_step = start.checkpoint.step if start.checkpoint and start.resumed else None
        self.reasons: set[str] = set()  # for a checkpoint that has not been written yet
        self._saved_at = time.monotonic()
        self._writing: Future[Path] | None = None

    def is_overdue(self) -> bool:
        """Say whether, by this rank's clock, the last checkpoint is older than `training.checkpoint_minutes`."""
        minutes = self.settings.checkpoint_minutes
        return minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes

    def note_step(self, before: Progress, after: Progress) -> None:
        """Note the reasons for a checkpoint that a step has brought."""
        every = self.settings.checkpoint_every
        if every and after.step % every == 0:
            self.reasons.add("interval")
        # Data that is smaller than a batch ends an epoch in every step, which is no reason to save.
        if int(after.epochs) > int(before.epochs) and after.epochs - before.epochs < 1:
            self.reasons.add("epoch")
        milestones = 100 / (self.settings.checkpoint_percent or 100)
        if int(after.fraction * milestones + 1e-9) > int(before.fraction * milestones + 1e-9) or after.fraction >= 1:
            self.reasons.add("milestone")
        if decay_starts(before.fraction, after.fraction, self.train_step.config.optimizer):
            self.reasons.add("before_decay")

    def save(self, trainer: "Trainer", wait: bool) -> None:
        """Write a checkpoint, unless this step has one. Under FSDP, all ranks must call this."""
        self.finish_write(trainer)  # report the previous checkpoint before this write can prune it
        if trainer.step in (0, self.saved_step):
            return
        description = trainer.plan.description
        manifest = {
            "step": trainer.step,
            "vocab_size": getattr(trainer.model, "vocab_size", description.vocab_size),
            "custom_model": custom_class(trainer.model),
            "labels": sorted(self.reasons & NEVER_PRUNED),
            "validation_loss": trainer.progress.validation_loss,
            "validation": description.validation,
        }
        self.reasons = set()
        self.saved_step = trainer.step
        self._saved_at = time.monotonic()
        if not (self.world.is_main or self.train_step.is_sharded):
            return
        tensors, state = _snapshot(trainer)
        texts = description.files() | trainer.tokenizer.files()
        texts |= {"state.json": json.dumps(state, indent=2), "probe.json": trainer.probe}
        if isinstance(trainer.model, LanguageModel):
            texts |= trainer.model.checkpoint_files()
        if wait:  # on this thread, since none can be started while Python exits
            path = self._write(tensors, texts, manifest)
            if self.world.is_main:
                trainer.callbacks.notify("on_save", trainer, path)
        else:
            self._writing = ThreadPoolExecutor(1, "save").submit(self._write, tensors, texts, manifest)

    def _write(self, tensors: dict[str, Any], texts: dict[str, str], manifest: dict[str, Any]) -> Path:
        device = self.train_step.precision.device
        if device.type == "cuda":  # a new thread starts on GPU 0, where every rank would open a context
            torch.cuda.set_device(device)
        path = self.folder.checkpoint_path(manifest["step"])
        self.known_paths.add(path)
        write_checkpoint(path, tensors, texts, manifest, self.world.save_group if self.train_step.is_sharded else None)
        if self.world.is_main:
            self.folder.prune(self.settings.keep_last)
        return path

    def finish_write(self, trainer: "Trainer", wait: bool = True) -> None:
        """Once the write in the background has ended, raise its error, or tell the callbacks of it."""
        writing = self._writing
        if writing and (wait or writing.done()):
            self._writing = None
            path = writing.result()
            if self.world.is_main:
                trainer.callbacks.notify("on_save", trainer, path)

    def save_if_possible(self, trainer: "Trainer") -> None:
        """Save after an error, unless the weights are corrupt or an FSDP rank does not answer within 30 seconds."""
        self.finish_write(trainer)
        if not trainer.weights_are_sound:
            return
        if self.train_step.is_sharded:
            try:
                torch.distributed.monitored_barrier(self.world.save_group, timedelta(seconds=30))
            except RuntimeError:
                return
        trainer.save()


def _snapshot(trainer: "Trainer") -> tuple[dict[str, dict[str, Tensor]], dict[str, Any]]:
    """Return copies on the host of the model's and the optimizer's tensors, and the content of `state.json`."""
    train_step = trainer.train_step
    optimizer = trainer.optimizer
    tensors = train_step.row_moments | (train_step.average.means if train_step.average.steps else {})
    values = {}
    for name, parameter in trainer.model.named_parameters():
        for key, value in optimizer.state.get(parameter, {}).items():
            values[f"{name}/{key}"] = _to_json(value, f"{name}/{key}", tensors)
    groups = [_group_state(*pair) for pair in zip(optimizer.param_groups, train_step.initial_groups, strict=False)]
    progress = dict(vars(trainer.progress))
    cursors = progress.pop("cursors")
    state = {
        "progress": progress,
        "data": [{"cursor": cursor.to_json()} for cursor in cursors],
        "callbacks": trainer.callbacks.states(),
        "train_step": {
            "optimizer": type(optimizer).__name__,
            "optimizer_values": values,
            "optimizer_groups": _to_json(groups, "group", tensors),
            "loss_scale": train_step.scaler.state_dict(),
            "skipped": int(train_step.skipped_steps),
            "skipped_in_a_row": int(train_step.skipped_in_a_row),
            "averaged_steps": train_step.average.steps,
        },
    }
    return {"model": _copies(trainer.model.state_dict()), "optimizer": _copies(tensors)}, state


def _group_state(group: dict[str, Any], initial: dict[str, Any]) -> dict[str, Any]:
    """Return what the optimizer has written into a group, without the hyperparameters, which a branch may change."""
    state = {}
    for key, value in group.items():
        is_written = key not in initial or value is not initial[key] or isinstance(value, Tensor | list | dict)
        if is_written and key not in ("lr", "weight_decay", "params", "param_names"):
            state[key] = value
    return state


def _to_json(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Return the value with each tensor in it moved to `tensors`."""
    if torch.is_tensor(value):
        tensors[name] = value
        on_device = value.ndim > 0 or not value.is_cpu  # most optimizers keep their step counts on the host
        return {TENSOR: name, "dtype": str(value.dtype).removeprefix("torch."), "on_device": on_device}
    if isinstance(value, list | tuple):
        return [_to_json(each, f"{name}.{index}", tensors) for index, each in enumerate(value)]
    if isinstance(value, dict):
        return {key: _to_json(each, f"{name}.{key}", tensors) for key, each in value.items()}
    return value.item() if isinstance(value, np.generic) else value


def _copies(values: dict[str, Any]) -> dict[str, Tensor]:
    names = [name for name in values if torch.is_tensor(values[name])]
    return {name: values[name].detach().to("cpu", copy=True).contiguous() for name in names}
