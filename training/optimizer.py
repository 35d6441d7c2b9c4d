"""The table of optimizers, and which parameters each of their groups gets."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from config import Config, OptimizerConfig, UserError
from finetuning.lora import stored_name
from launch.recipe import OptimizerRule, adamw_defaults, muon_defaults
from training.muon import MuonAdamW

OptimizerArgument = Optimizer | Callable[[Iterable[Any]], Optimizer] | None


def build_muon(model: nn.Module, settings: OptimizerConfig) -> Optimizer:
    """Muon for the blocks' matrices, and AdamW at a learning rate of their own for each other kind of parameter."""
    roles = parameters_by_role(model)
    muon = {"lr": settings.lr, "momentum": settings.momentum, "weight_decay": settings.weight_decay}
    refined = settings.muon_update == "refined"
    groups: list[dict[str, Any]] = [{"params": roles.pop("matrix"), **muon, "refined": refined}]
    table_decay = (settings.weight_decay or 0.0) * settings.table_decay_multiple
    for role, parameters in roles.items():
        multiple = getattr(settings, "head_multiple" if role == "other" else f"{role}_multiple")
        adamw = {"lr": settings.lr * multiple, "betas": settings.betas, "eps": 1e-10}
        adamw["weight_decay"] = 0.0 if role == "norm" else table_decay / multiple
        groups.append({"params": parameters, **adamw, "orthogonal": refined and role == "head"})
    return MuonAdamW([group for group in groups if group["params"]])


def build_adamw(model: nn.Module, settings: OptimizerConfig) -> Optimizer:
    """AdamW at one learning rate, with weight decay on the matrices only."""
    roles = parameters_by_role(model)
    adamw = {"lr": settings.lr, "betas": settings.betas, "eps": 1e-10}
    matrices = roles["matrix"] + roles["head"] + roles["other"] + roles["embedding"]
    groups: list[dict[str, Any]] = [
        {"params": matrices, **adamw, "weight_decay": settings.weight_decay},
        {"params": roles["norm"], **adamw},
    ]
    return MuonAdamW([group for group in groups if group["params"]])


class OptimizerEntry(NamedTuple):
    """How to build an optimizer, and the values of the `optimizer` settings that the user leaves unset."""

    build: Callable[[nn.Module, OptimizerConfig], Optimizer]
    defaults: OptimizerRule = adamw_defaults


# What `optimizer.name` may be. A new optimizer needs only an entry here.
OPTIMIZERS = {
    "muon": OptimizerEntry(build_muon, muon_defaults),
    "adamw": OptimizerEntry(build_adamw, adamw_defaults),
}


def optimizer_entry(config: Config) -> OptimizerEntry:
    """The entry that the settings name. LoRA's thin matrices and GRPO's noisy gradients get AdamW in Muon's place."""
    name = config.optimizer.name
    if name not in OPTIMIZERS:
        raise UserError(
            f"optimizer.name is {name!r}, but the optimizers are {', '.join(OPTIMIZERS)}. "
            "To add one, see OPTIMIZERS in training/optimizer.py."
        )
    return OPTIMIZERS["adamw" if (config.lora or config.grpo) and name == "muon" else name]


def make_optimizer(model: nn.Module, given: OptimizerArgument, config: Config, lr_is_given: bool) -> Optimizer:
    """The run's optimizer: the table's, or the one that was given to the `Trainer`.

    A given optimizer keeps its own learning rates, unless the user has set `optimizer.lr`.
    """
    trainable = {stored_name(name): each for name, each in model.named_parameters() if each.requires_grad}
    if given is None:
        optimizer = optimizer_entry(config).build(model, config.optimizer)
    elif isinstance(given, Optimizer):
        optimizer = given
    elif "named_parameters" in inspect.signature(given).parameters:
        optimizer = given(list(trainable.items()))
    else:
        optimizer = given(list(trainable.values()))

    names = {parameter: stored_name(name) for name, parameter in model.named_parameters()}
    for group in optimizer.param_groups:
        # `param_names` and `initial_lr`, the schedule's peak, are torch's own keys.
        group.setdefault("param_names", [names.get(parameter, "") for parameter in group["params"]])
        group.setdefault("initial_lr", group["lr"])
        group.setdefault("initial_weight_decay", group.get("weight_decay", 0.0))
    if given is not None and lr_is_given:
        factor = config.optimizer.lr / optimizer.param_groups[0]["initial_lr"]
        for group in optimizer.param_groups:
            group["initial_lr"] = group["initial_lr"] * factor

    grouped = {name for group in optimizer.param_groups for name in group["param_names"]}
    if given is None and (left_out := trainable.keys() - {stored_name(name) for name in grouped}):
        raise UserError(
            f"The optimizer {config.optimizer.name} has no group for {min(left_out)}, which would not train."
        )
    return optimizer


def parameters_by_role(model: nn.Module) -> dict[str, list[nn.Parameter]]:
    """The trainable parameters, sorted mostly by kind and not by name, so that new ones are sorted too.

    `matrix` is the 2-D weights inside the model, `norm` is all vectors and scalars, `embedding` is the input table, and
    `head` is the output head. `other` gets the head's low learning rate: it is any table that may serve as the head,
    and any parameter of more than two dimensions. A module can choose for its parameters, in `optimizer_role`.
    """
    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    tables = {table for module in embeddings for table in module.parameters(recurse=False)}
    has_own_head = getattr(model, "head", None) is not None
    roles: dict[str, list[nn.Parameter]] = {"matrix": [], "head": [], "other": [], "embedding": [], "norm": []}
    chosen: dict[nn.Parameter, str] = {}
    for module in model.modules():  # parents come first, so the innermost choice wins
        if role := getattr(module, "optimizer_role", None):
            if role not in roles:
                raise UserError(f"{type(module).__name__}.optimizer_role is {role!r}, not one of {', '.join(roles)}.")
            chosen |= dict.fromkeys(module.parameters(), role)

    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        if parameter in chosen:
            roles[chosen[parameter]].append(parameter)
        elif parameter.ndim < 2:
            roles["norm"].append(parameter)
        elif parameter in tables and name == "embedding.weight" and has_own_head:
            roles["embedding"].append(parameter)
        elif parameter in tables or parameter.ndim > 2:
            roles["other"].append(parameter)
        elif name.endswith("head.weight"):
            roles["head"].append(parameter)
        else:
            roles["matrix"].append(parameter)
    return roles
