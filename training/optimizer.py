"""The table of optimizers, which parameters each of their groups gets, and the mean of a run's last weights."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from checkpoint import local_part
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
        raise UserError(f"optimizer.name is {config.optimizer.name!r}, but the optimizers are {', '.join(OPTIMIZERS)}.")


def make_optimizers(model: nn.Module, given: OptimizerArgument, config: Config, lr_is_given: bool) -> list[Any]:
    """Return the named or the given optimizer, and then a `RowAdam` for each table with the role `rows`.

    A given optimizer keeps its own learning rates, unless the user has set `optimizer.lr`.
    """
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
        group["param_names"] = [names.get(parameter, "") for parameter in group["params"]]
    left_out = set(trainable).difference(*(group["param_names"] for group in optimizer.param_groups))
    if given is None and left_out:
        raise UserError(f"The optimizer {config.optimizer.name} has no group for {min(left_out)}.")

    optimizers = [optimizer]
    table: Any
    for table in model.modules():
        if getattr(table, "optimizer_role", None) == "rows" and table.weight in by_rows:
            from model.speedrun.tables import RowAdam  # the standard model has no such table

            optimizers.append(RowAdam(table, **_rates("embedding", config.optimizer)))
    for each in optimizers:
        for group in each.param_groups:  # the schedules' peaks
            group.setdefault("initial_lr", group["lr"])
            group.setdefault("initial_weight_decay", group.get("weight_decay", 0.0))
    if given is not None and lr_is_given:
        factor = config.optimizer.lr / optimizer.param_groups[0]["initial_lr"]
        for group in optimizer.param_groups:
            group["initial_lr"] = group["initial_lr"] * factor
    return optimizers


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


class WeightAverage:
    """Averages the weights over the last `share` of a run, and ends the run on that mean."""

    def __init__(self, model: nn.Module, share: float) -> None:
        self.start = 1 - share
        self.parameters = {name: each for name, each in model.named_parameters() if each.requires_grad and share}
        # Made now, so that the search for a micro-batch sees their memory.
        self.means = {f"{name}/mean": torch.zeros_like(each) for name, each in self.parameters.items()}
        self.steps = 0  # averaged so far

    @torch.no_grad()
    def note_step(self, before: float, after: float) -> None:
        """Add a step's weights to the mean. `before` and `after` are fractions of the run."""
        if not self.means or (before + after) / 2 < self.start:
            return
        self.steps += 1
        means = [local_part(mean) for mean in self.means.values()]
        weights = [local_part(parameter) for parameter in self.parameters.values()]
        torch._foreach_lerp_(means, weights, 1 / self.steps)
        if after >= 1:
            torch._foreach_copy_(weights, means)
