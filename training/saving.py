"""A run's checkpoints: when one is due, what it holds, and how a run is restored from it on any number of ranks."""

import json
import time
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from checkpoint import Checkpoint, RunFolder, read_metrics, write_checkpoint
from checkpoint.probe import custom_class
from checkpoint.tensors import read_tensors
from config import UserError, notice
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
        self.collect(trainer)  # before the next write can prune it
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

    def collect(self, trainer: "Trainer", wait: bool = True) -> None:
        """Once the write in the background has ended, raise its error, or tell the callbacks of it."""
        writing = self._writing
        if writing and (wait or writing.done()):
            self._writing = None
            path = writing.result()
            if self.world.is_main:
                trainer.callbacks.notify("on_save", trainer, path)

    def save_if_possible(self, trainer: "Trainer") -> None:
        """Save after an error, unless the weights are corrupt, or the ranks with the other shards do not come."""
        self.collect(trainer)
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
    tensors = _row_moments(train_step) | (train_step.average.means if train_step.average.steps else {})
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


def restore(trainer: "Trainer", checkpoint: Checkpoint) -> None:
    """Restore all but the weights. Learning rates follow from the settings and the step, as the random state does."""
    _restore_train_step(trainer.train_step, checkpoint)
    for key, callback in trainer.callbacks.by_key().items():
        if checkpoint.state["callbacks"].get(key):
            callback.load_state_dict(checkpoint.state["callbacks"][key])
    trainer.advance(**checkpoint.state["progress"])
    if trainer.finished:  # its last validation came after its last checkpoint, so only the log has it
        for row in read_metrics(trainer.folder.path):
            trainer.latest |= row if row["step"] == trainer.step else {}
        trainer.advance(validation_loss=trainer.latest.get("validation/loss"))
        return
    notice(f"Resuming from step {trainer.step}: {checkpoint.path}")
    is_branch = trainer.plan.start.is_branch
    if is_branch or checkpoint.description.validation != trainer.plan.description.validation:
        trainer.advance(validation_loss=None, best_validation_loss=None, initial_validation_loss=None)
        if not is_branch:
            notice("The validation data has changed, so scores start afresh. The earlier best checkpoint stays.")


def _restore_train_step(train_step: TrainStep, checkpoint: Checkpoint) -> None:
    stored = checkpoint.state["train_step"]
    optimizer = train_step.optimizer
    if stored["optimizer"] != type(optimizer).__name__:
        raise UserError(f"{checkpoint.path} was trained with {stored['optimizer']}, not {type(optimizer).__name__}.")
    shapes = checkpoint.shapes("optimizer")
    targets = {name: each for name, each in _row_moments(train_step).items() if shapes.get(name) == each.shape}

    # A branch with another length or `average_share` averages over other steps, so its mean starts afresh.
    means = train_step.average.means
    same_length = checkpoint.description.length.steps == train_step.plan.length.steps
    same_share = checkpoint.config.training.average_share == train_step.config.training.average_share
    if same_length and same_share and all(shapes.get(name) == mean.shape for name, mean in means.items()):
        train_step.average.steps = stored["averaged_steps"]
        targets |= means

    def from_json(value: Any, parameter: Tensor | None, present: Any = None) -> Any:
        """Return the stored value. Its tensors are still empty, and are added to `targets`."""
        if isinstance(value, list):
            return [from_json(each, parameter) for each in value]
        if not isinstance(value, dict):
            return value
        if TENSOR not in value:
            return {key: from_json(each, parameter) for key, each in value.items()}
        name = value[TENSOR]
        dtype = getattr(torch, value["dtype"])
        if torch.is_tensor(present) and present.shape == shapes[name]:
            targets[name] = present
        elif parameter is not None and parameter.shape == shapes[name] and value["on_device"]:
            targets[name] = torch.empty_like(parameter, dtype=dtype)  # sharded as the parameter is
        else:
            device = train_step.precision.device if value["on_device"] else "cpu"
            targets[name] = torch.empty(shapes[name], dtype=dtype, device=device)
        return targets[name]

    parameters = dict(train_step.model.named_parameters())
    trained = {name for group in optimizer.param_groups for name in group["param_names"]}
    model_shapes = checkpoint.shapes("model")
    for entry, value in stored["optimizer_values"].items():
        name, _, key = entry.rpartition("/")
        if name in trained and parameters[name].shape == model_shapes[name]:  # unless the model was changed
            state = optimizer.state[parameters[name]]
            state[key] = from_json(value, parameters[name], state.get(key))
    for group, values in zip(optimizer.param_groups, stored["optimizer_groups"], strict=False):
        group.update(from_json(values, None))
    if targets:
        read_tensors(checkpoint.path / "optimizer", targets)
    # Only fp16 has a loss scale, so a change of precision resets it.
    train_step.scaler.load_state_dict(train_step.scaler.state_dict() | stored["loss_scale"])
    train_step.skipped_steps.fill_(stored["skipped"])
    train_step.skipped_in_a_row.fill_(stored["skipped_in_a_row"])


def _row_moments(train_step: TrainStep) -> dict[str, Tensor]:
    return {f"table {index}/moments": each.moments for index, each in enumerate(train_step.row_optimizers)}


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
