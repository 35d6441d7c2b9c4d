"""Restoring a run from a checkpoint, on any number of ranks."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from checkpoint import Checkpoint, read_metrics
from checkpoint.tensors import read_tensors
from config import UserError, notice
from training.saving import TENSOR
from training.step import TrainStep

if TYPE_CHECKING:
    from training.trainer import Trainer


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
    targets = {name: each for name, each in train_step.row_moments.items() if shapes.get(name) == each.shape}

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
