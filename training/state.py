"""A learner's state as named tensors and JSON, and back. Nothing in it depends on the number of ranks."""

from typing import Any

import torch
from torch import Tensor

from checkpoint import Checkpoint
from config import UserError
from training.building import named_weights
from training.learner import Learner
from training.lora import stored_name


def named_parameters(learner: Learner) -> dict[str, Tensor]:
    return {stored_name(name): parameter for name, parameter in learner.model.named_parameters()}


def optimizer_state(learner: Learner) -> dict[str, Any]:
    """By `parameter/key`."""
    states = {name: learner.optimizer.state.get(parameter, {}) for name, parameter in named_parameters(learner).items()}
    return {f"{name}/{key}": value for name, state in states.items() for key, value in state.items()}


def copy_tensors(learner: Learner) -> dict[str, dict[str, Tensor]]:
    """Copies on the host, so that training can go on while they are written."""
    kinds = {"model": named_weights(learner.model), "optimizer": optimizer_state(learner)}
    return {
        kind: {
            name: value.detach().to("cpu", copy=True).contiguous()
            for name, value in named.items()
            if torch.is_tensor(value)
        }
        for kind, named in kinds.items()
    }


def plain_state(learner: Learner) -> dict[str, Any]:
    return {
        "optimizer": type(learner.optimizer).__name__,
        "optimizer_values": {
            name: value for name, value in optimizer_state(learner).items() if not torch.is_tensor(value)
        },
        "scaler": learner.scaler.state_dict(),
        "skipped": int(learner.skipped),
        "skipped_in_a_row": int(learner.skipped_in_a_row),
    }


def restore(learner: Learner, checkpoint: Checkpoint) -> None:
    """All but the weights. Rates come from the settings and the step, and random state from the seed and the step."""
    stored, optimizer, parameters = checkpoint.state["learner"], learner.optimizer, named_parameters(learner)
    if stored["optimizer"] != type(optimizer).__name__:
        raise UserError(f"{checkpoint.path} was trained with {stored['optimizer']}, not {type(optimizer).__name__}.")
    targets = {}
    for entry, shape in checkpoint.shapes("optimizer").items():
        name, _, key = entry.rpartition("/")
        parameter = parameters[name]
        if key not in optimizer.state[parameter]:  # most optimizers make their state at the first step
            optimizer.state[parameter][key] = (
                torch.empty_like(parameter) if shape == parameter.shape else torch.empty(shape)
            )
        targets[entry] = optimizer.state[parameter][key]
    checkpoint.read("optimizer", targets)
    for entry, value in stored["optimizer_values"].items():
        name, _, key = entry.rpartition("/")
        optimizer.state[parameters[name]][key] = value
    if any(tensor.device != learner.precision.device for tensor in targets.values()):
        optimizer.load_state_dict(optimizer.state_dict())  # moves each tensor to where this optimizer wants it
    if stored["scaler"] and learner.scaler.is_enabled():  # the precision may have changed
        learner.scaler.load_state_dict(stored["scaler"])
    learner.skipped.fill_(stored["skipped"])
    learner.skipped_in_a_row.fill_(stored["skipped_in_a_row"])
