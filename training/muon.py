"""Muon (Jordan et al. 2024) for matrices and AdamW for the rest, in a single optimizer."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.adamw import adamw

from checkpoint import is_sharded, local_part
from training.sharding import on_whole_matrices

STACK_ELEMENTS = {"cpu": 2**21, "other": 2**26}  # orthogonalised at once per rank, to bound memory
GRAM_ASPECT = {torch.float32: 3, torch.bfloat16: 16}  # the aspect ratio from which `_factor_from_gram` is used

# Each triple (a, b, c) is one iteration, which maps a singular value s to a s + b s^3 + c s^5.
Coefficients = Sequence[tuple[float, float, float]]
NEWTON_SCHULZ = [(3.4445, -4.7750, 2.0315)] * 5  # Jordan's: the steepest quintic at 0 that keeps values near 1
POLAR_EXPRESS = [  # Amsel et al. 2025, with the safety margin that modded-nanogpt gives them for bf16
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
]


class MuonAdamW(torch.optim.Optimizer):
    """Groups with a `momentum` get Muon, and groups with `betas` get AdamW.

    A Muon group may be `refined`, and an AdamW group of matrices `orthogonal`. docs/recipe.md explains both.
    """

    # GradScaler's protocol: a 1 in `found_inf` cancels the step on the device, so the host never waits.
    _step_supports_amp_scaling = True
    found_inf: Tensor | None = None
    iteration_dtype = torch.float32  # of the products that orthogonalise
    replicas = 1  # the ranks under DDP, which share Muon's work

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {"weight_decay": 0.0, "refined": False, "orthogonal": False})
        for group in self.param_groups:
            moments = ("exp_avg", "exp_avg_sq") if "betas" in group else ("momentum",)
            for parameter in group["params"]:
                self.state[parameter] = {name: torch.zeros_like(parameter) for name in moments}
                if "betas" in group:
                    self.state[parameter]["step"] = torch.zeros((), device=parameter.device)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update the parameters that have a gradient, unless `found_inf` cancels the step."""
        device = self.param_groups[0]["params"][0].device
        applies = torch.ones((), device=device) if self.found_inf is None else 1 - self.found_inf  # 0 cancels the step
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if group["orthogonal"]:
                for parameter in parameters:
                    self._orthogonal_adamw_step(group, parameter, applies)
            elif "betas" in group:
                self._adamw_step(group, parameters)
            else:
                self._muon_step(group, parameters, applies)

    def _local(self, parameters: list[Tensor], key: str) -> list[Tensor]:
        return [local_part(self.state[parameter][key]) for parameter in parameters]

    def _adamw_step(self, group: dict[str, Any], parameters: list[Tensor]) -> None:
        weights = [local_part(parameter) for parameter in parameters]
        gradients = [local_part(parameter.grad) for parameter in parameters]
        means, squares, steps = (self._local(parameters, key) for key in ("exp_avg", "exp_avg_sq", "step"))
        beta1, beta2 = group["betas"]
        settings = {"beta1": beta1, "beta2": beta2} | {key: group[key] for key in ("lr", "weight_decay", "eps")}
        kernel: dict[str, Any] = {"fused": True, "found_inf": self.found_inf, "amsgrad": False, "maximize": False}
        adamw(weights, gradients, means, squares, [], steps, **settings, **kernel)

    def _muon_step(self, group: dict[str, Any], parameters: list[Tensor], applies: Tensor) -> None:
        """Under DDP every rank keeps the momentum, but only one updates a matrix, and sends it to the others."""
        stacks = self._stacks(parameters)
        rank = dist.get_rank() if self.replicas > 1 else 0
        for index, stack in enumerate(stacks):
            gradients = torch.stack([local_part(parameter.grad) for parameter in stack])  # (count, rows, columns)
            gradients.nan_to_num_(0.0, 0.0, 0.0).mul_(applies)
            momenta = self._local(stack, "momentum")
            momentum = torch.stack(momenta).lerp_(gradients, applies * (1 - group["momentum"]))
            torch._foreach_copy_(momenta, momentum.unbind())
            if index % self.replicas == rank:
                self._move_matrices(group, stack, gradients.lerp_(momentum, group["momentum"]), applies)  # Nesterov
        if self.replicas > 1:
            for index, stack in enumerate(stacks):
                for parameter in stack:
                    dist.broadcast(parameter, src=index % self.replicas)

    def _stacks(self, parameters: list[Tensor]) -> list[list[Tensor]]:
        """Sort the matrices into lists of one shape, each of which is orthogonalised as one batch."""
        by_shape = defaultdict(list)
        for parameter in parameters:
            by_shape[parameter.shape].append(parameter)
        stacks = []
        for shape, alike in by_shape.items():
            count = max(1, STACK_ELEMENTS["cpu" if alike[0].is_cpu else "other"] // shape.numel())
            count = min(count, math.ceil(len(alike) / self.replicas))
            if is_sharded(alike[0]):  # a rank holds only its part of each
                count *= dist.get_world_size()
            stacks += [alike[start : start + count] for start in range(0, len(alike), count)]
        return stacks

    def _move_matrices(self, group: dict[str, Any], stack: list[Tensor], updates: Tensor, applies: Tensor) -> None:
        weights = [local_part(parameter) for parameter in stack]
        lr = applies * group["lr"]  # with no factor for tall matrices, which raised the loss
        if group["refined"]:
            updates = on_whole_matrices(refine, updates, self.iteration_dtype, stack[0])
            # Cautious weight decay: only where the update already moves the weight toward zero.
            stacked = torch.stack(weights)
            updates = updates.addcmul(stacked, updates * stacked >= 0, value=group["weight_decay"])
        else:
            updates = on_whole_matrices(orthogonalize, updates, self.iteration_dtype, stack[0])
            torch._foreach_mul_(weights, 1 - lr * group["weight_decay"])
        torch._foreach_sub_(weights, (updates * lr).unbind())

    def _orthogonal_adamw_step(self, group: dict[str, Any], parameter: Tensor, applies: Tensor) -> None:
        """Take AdamW's step with one scale for each row, which is a token, and orthogonalise it at the same norm."""
        weight = local_part(parameter)
        gradient = local_part(parameter.grad).nan_to_num(0.0, 0.0, 0.0).mul_(applies)
        mean, square, step = (local_part(self.state[parameter][key]) for key in ("exp_avg", "exp_avg_sq", "step"))
        beta1, beta2 = group["betas"]
        mean.lerp_(gradient, applies * (1 - beta1))
        square.lerp_(gradient.square_(), applies * (1 - beta2))
        count = step.add_(applies).clamp(min=1)
        scale = (square.mean(dim=1, keepdim=True) / (1 - beta2**count)).sqrt() + group["eps"]  # (rows, 1)
        update = mean / (scale * (1 - beta1**count))
        update = on_whole_matrices(whiten, update[None], self.iteration_dtype, parameter)[0]
        weight.sub_(update.add(weight, alpha=group["weight_decay"]).mul_(applies * group["lr"]))


# The functions below take and give (count, rows, columns), and iterate in `dtype`.


def orthogonalize(matrices: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Move the singular values of each matrix close to 1, by the Newton-Schulz iteration."""
    return _iterate(matrices, NEWTON_SCHULZ, dtype, margin=1.0)


def polar_express(matrices: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Orthogonalise at the cost of Newton-Schulz, but lift smaller singular values, and end closer to 1."""
    return _iterate(matrices, POLAR_EXPRESS, dtype, margin=1.01)


def whiten(matrices: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Spread each matrix's norm evenly over its singular values."""
    return polar_express(matrices, dtype) * (_norms(matrices) / min(matrices.shape[1:]) ** 0.5)


def refine(matrices: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Orthogonalise, and then give the rows of a tall matrix, or the columns of a wide one, the same length."""
    matrices = polar_express(matrices, dtype)
    across = 2 if matrices.size(1) >= matrices.size(2) else 1
    equal = matrices * (matrices.square().mean(dim=across, keepdim=True) + 1e-10).rsqrt()
    return equal.mul_(_norms(matrices) / (_norms(equal) + 1e-10))


def _norms(matrices: Tensor) -> Tensor:
    return matrices.norm(dim=(1, 2), keepdim=True)


def _iterate(matrices: Tensor, coefficients: Coefficients, dtype: torch.dtype, margin: float) -> Tensor:
    """Iterate with the Gram matrix of the shorter side. Nothing is transposed, since a CPU is slow to copy that."""
    x = matrices / (_norms(matrices) * margin + 1e-7)  # no singular value is now above 1
    tall = x.size(1) > x.size(2)
    aspect = max(x.shape[1:]) / min(x.shape[1:])
    if coefficients is POLAR_EXPRESS and aspect >= GRAM_ASPECT[dtype] and (x.is_cpu or dtype == torch.float32):
        return x @ _factor_from_gram(x.mT @ x).mT if tall else _factor_from_gram(x @ x.mT) @ x
    x = x.to(dtype) if dtype != torch.float32 else x
    for a, b, c in coefficients:
        gram = x.mT @ x if tall else x @ x.mT
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, factor, beta=a) if tall else torch.baddbmm(x, factor, x, beta=a)
    return x.type_as(matrices)


def _factor_from_gram(gram: Tensor) -> Tensor:
    """Return all of Polar Express as one factor, so that two large products do the work of ten. It needs fp32."""
    identity = torch.eye(gram.size(1), device=gram.device, dtype=gram.dtype)
    gram = gram + 1e-6 * identity  # rounding could make an eigenvalue negative, and that one would blow up
    factors: list[Tensor] = []
    for a, b, c in POLAR_EXPRESS:
        if factors:
            gram = factors[-1] @ gram @ factors[-1]
        factors.append(torch.baddbmm(gram, gram, gram, beta=b, alpha=c) + a * identity)
    return reduce(torch.matmul, reversed(factors))
