"""The table of optimizers, and which parameters each of their groups gets."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from config import Config, OptimizerConfig, UserError
from training.muon import MuonAdamW

OptimizerArgument = Optimizer | Callable[[Iterable[Any]], Optimizer] | None
ROLES = ("matrix", "head", "other", "embedding", "norm", "rows")


def build_muon(model: nn.Module, settings: OptimizerConfig) -> Optimizer:
    """Build Muon for the blocks' matrices, and AdamW at a learning rate of its own for each other role."""
    roles = parameters_by_role(model)
    refined = settings.muon_update == "refined"
    muon = {"lr": settings.lr, "momentum": settings.momentum, "weight_decay": settings.weight_decay}
    groups: list[dict[str, Any]] = [{"params": roles["matrix"], **muon, "refined": refined}]
    for role in ("head", "other", "embedding", "norm"):
        adamw = {"betas": settings.betas, "eps": 1e-10, "orthogonal": refined and role == "head"}
        groups.append({"params": roles[role], **adamw, **_rates(role, settings)})
    return MuonAdamW([group for group in groups if group["params"]])


def build_adamw(model: nn.Module, settings: OptimizerConfig) -> Optimizer:
    """Build AdamW at one learning rate, with weight decay on the matrices only."""
    roles = parameters_by_role(model)
    adamw = {"lr": settings.lr, "betas": settings.betas, "eps": 1e-10}
    matrices = roles["matrix"] + roles["head"] + roles["other"] + roles["embedding"]
    groups: list[dict[str, Any]] = [
        {"params": matrices, **adamw, "weight_decay": settings.weight_decay},
        {"params": roles["norm"], **adamw},
    ]
    return MuonAdamW([group for group in groups if group["params"]])


# What `optimizer.name` may be. A new optimizer needs only an entry here.
OPTIMIZERS: dict[str, Callable[[nn.Module, OptimizerConfig], Optimizer]] = {
    "muon": build_muon,
    "adamw": build_adamw,
}


def check_optimizer_name(config: Config) -> None:
    """Refuse an `optimizer.name` that the table lacks."""
    if config.optimizer.name not in OPTIMIZERS:
        raise UserError(
            f"optimizer.name is {config.optimizer.name!r}, but the optimizers are {', '.join(OPTIMIZERS)}. "
            "To add one, see OPTIMIZERS in training/optimizer.py."
        )


def make_optimizer(model: nn.Module, given: OptimizerArgument, config: Config, lr_is_given: bool) -> Optimizer:
    """Return the optimizer that `optimizer.name` names, or the one that was given to the `Trainer`.

    A given optimizer keeps its own learning rates, unless the user has set `optimizer.lr`.
    """
    check_optimizer_name(config)
    by_rows = set(parameters_by_role(model)["rows"])
    trainable = {name: each for name, each in model.named_parameters() if each.requires_grad and each not in by_rows}
    if given is None:
        optimizer = OPTIMIZERS[config.optimizer_name](model, config.optimizer)
    elif isinstance(given, Optimizer):
        optimizer = given
    elif "named_parameters" in inspect.signature(given).parameters:
        optimizer = given(list(trainable.items()))
    else:
        optimizer = given(list(trainable.values()))

    names = {parameter: name for name, parameter in model.named_parameters()}
    for group in optimizer.param_groups:
        group["params"] = [parameter for parameter in group["params"] if parameter not in by_rows]
        # `param_names` and `initial_lr`, the schedule's peak, are torch's own keys.
        group["param_names"] = [names.get(parameter, "") for parameter in group["params"]]
        group.setdefault("initial_lr", group["lr"])
        group.setdefault("initial_weight_decay", group.get("weight_decay", 0.0))
    if given is not None and lr_is_given:
        factor = config.optimizer.lr / optimizer.param_groups[0]["initial_lr"]
        for group in optimizer.param_groups:
            group["initial_lr"] = group["initial_lr"] * factor

    left_out = trainable.keys() - {name for group in optimizer.param_groups for name in group["param_names"]}
    if given is None and left_out:
        raise UserError(f"The optimizer {config.optimizer.name} has no group for {min(left_out)}.")
    return optimizer


def make_row_optimizers(model: nn.Module, config: Config) -> list[Any]:
    """Return a `RowAdam` for each table with the role `rows`. The run's optimizer leaves those alone."""
    tables = [module for module in model.modules() if getattr(module, "optimizer_role", None) == "rows"]
    if not tables:
        return []
    from training.rows import RowAdam  # the standard model has no such table

    rates = _rates("embedding", config.optimizer)
    return [RowAdam(table, **rates) for table in tables if parameters_by_role(table)["rows"]]


def parameters_by_role(model: nn.Module) -> dict[str, list[nn.Parameter]]:
    """Sort the trainable parameters by the `optimizer_role` of their module, or else by their kind.

    `matrix` is the 2-D weights of layers, `norm` is vectors and scalars, and `embedding` and `head` are the input and
    the output table. `other` gets the head's low rate: any further `nn.Embedding`, and weights of more dimensions.
    """
    declared: dict[nn.Parameter, str] = {}
    for module in model.modules():  # parents come first, so the innermost role wins
        role = getattr(module, "optimizer_role", "other" if isinstance(module, nn.Embedding) else None)
        if role and role not in ROLES:
            raise UserError(f"{type(module).__name__}.optimizer_role is {role!r}, not one of {', '.join(ROLES)}.")
        if role:
            declared |= dict.fromkeys(module.parameters(), role)
    roles: dict[str, list[nn.Parameter]] = {role: [] for role in ROLES}
    for parameter in model.parameters():
        if parameter.requires_grad:
            by_kind = {0: "norm", 1: "norm", 2: "matrix"}.get(parameter.ndim, "other")
            roles[declared.get(parameter, by_kind)].append(parameter)
    return roles


def _rates(role: str, settings: Any) -> dict[str, float]:
    """Return the peak learning rate and weight decay of a role other than `matrix`."""
    multiples = {"embedding": settings.embedding_multiple, "norm": settings.norm_multiple}
    multiple = multiples.get(role, settings.head_multiple) or 1.0
    decay = 0.0 if role == "norm" else settings.weight_decay * settings.table_decay_multiple / multiple
    return {"lr": settings.lr * multiple, "weight_decay": decay}
