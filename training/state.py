"""A `TrainStep`'s state as named tensors and JSON, and back. Nothing in it depends on the number of ranks."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from checkpoint import Checkpoint
from checkpoint.tensors import read_tensors
from config import UserError
from training.step import TrainStep

TENSOR = "$tensor"  # in JSON, the key that gives the name of a tensor in the optimizer's file


def snapshot(train_step: TrainStep) -> tuple[dict[str, dict[str, Tensor]], dict[str, Any]]:
    """Return copies on the host of the model's and the optimizer's tensors, and all other state as JSON values."""
    optimizer = train_step.optimizer
    tensors = _row_moments(train_step) | (train_step.average.means if train_step.average.steps else {})
    values = {}
    for name, parameter in train_step.model.named_parameters():
        for key, value in optimizer.state.get(parameter, {}).items():
            values[f"{name}/{key}"] = _to_json(value, f"{name}/{key}", tensors)
    groups = [_group_state(*pair) for pair in zip(optimizer.param_groups, train_step.initial_groups, strict=False)]
    state = {
        "optimizer": type(optimizer).__name__,
        "optimizer_values": values,
        "optimizer_groups": _to_json(groups, "group", tensors),
        "loss_scale": train_step.scaler.state_dict(),
        "skipped": int(train_step.skipped_steps),
        "skipped_in_a_row": int(train_step.skipped_in_a_row),
        "averaged_steps": train_step.average.steps,
    }
    return {"model": _copies(train_step.model.state_dict()), "optimizer": _copies(tensors)}, state


def restore_train_step(train_step: TrainStep, checkpoint: Checkpoint) -> None:
    """Restore all but the weights. Learning rates follow from the settings and the step, as the random state does."""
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

    parameters: dict[str, Tensor] = {}
    for group in optimizer.param_groups:
        parameters.update(zip(group["param_names"], group["params"], strict=True))
    model_shapes = checkpoint.shapes("model")
    for entry, value in stored["optimizer_values"].items():
        name, _, key = entry.rpartition("/")
        if name in parameters and parameters[name].shape == model_shapes[name]:  # unless the model was changed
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
    return {
        key: value
        for key, value in group.items()
        if key not in ("lr", "weight_decay", "params", "param_names")
        and (key not in initial or value is not initial[key] or isinstance(value, Tensor | list | dict))
    }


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


def _copies(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: tensor.detach().to("cpu", copy=True).contiguous()
        for name, tensor in tensors.items()
        if torch.is_tensor(tensor)
    }
