"""Muon (Jordan et al. 2024) for matrices and AdamW for the rest, as one optimizer that skips as one."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from checkpoint import local_part
from training.sharding import on_whole_matrices

STACK_ELEMENTS = {"cpu": 2**21, "other": 2**26}  # for each rank at once, which bounds the working memory
GRAM_ASPECT = {torch.float32: 3, torch.bfloat16: 16}  # from this ratio of its sides, a matrix takes the Gram form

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

    A Muon group may be `refined`, and an AdamW group of matrices `orthogonal`. docs/optimizer.md explains both.
    """

    # GradScaler's protocol: a 1 in `found_inf` cancels the step on the device, so the host never waits.
    _step_supports_amp_scaling = True
    found_inf: Tensor | None = None
    iteration_dtype = torch.float32  # of the products that orthogonalise

    def __init__(self, groups: list[dict[str, Any]], mesh: Any = None) -> None:
        super().__init__(groups, {"weight_decay": 0.0, "refined": False, "orthogonal": False})
        self.mesh = mesh
        # Made now, so that the search for a micro-batch and a resume both see the memory that a step needs.
        for group in self.param_groups:
            for parameter in group["params"]:
                moments = ("exp_avg", "exp_avg_sq") if "betas" in group else ("momentum",)
                self.state[parameter] = {name: torch.zeros_like(parameter) for name in moments}
                if "betas" in group:
                    self.state[parameter]["step"] = torch.zeros((), device=parameter.device)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update the parameters that have a gradient, unless `found_inf` cancels the step."""
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if group["orthogonal"]:
                for parameter in parameters:
                    self._orthogonal_adamw_step(group, parameter)
            elif "betas" in group:
                self._adamw_step(group, parameters)
            else:
                for alike in self._stacks(parameters):
                    self._muon_step(group, alike)

    def _local(self, parameters: list[Tensor], key: str) -> list[Tensor]:
        return [local_part(self.state[parameter][key]) for parameter in parameters]

    def _adamw_step(self, group: dict[str, Any], parameters: list[Tensor]) -> None:
        adamw(
            [local_part(parameter) for parameter in parameters],
            [local_part(parameter.grad) for parameter in parameters],
            self._local(parameters, "exp_avg"),
            self._local(parameters, "exp_avg_sq"),
            [],
            self._local(parameters, "step"),
            fused=True,
            found_inf=self.found_inf,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )

    def _stacks(self, parameters: list[Tensor]) -> Iterator[list[Tensor]]:
        """Matrices of one shape, to go through the iteration as one batch."""
        by_shape = defaultdict(list)
        for parameter in parameters:
            by_shape[parameter.shape].append(parameter)
        for shape, alike in by_shape.items():
            per_rank = max(1, STACK_ELEMENTS["cpu" if alike[0].is_cpu else "other"] // shape.numel())
            count = per_rank * (self.mesh.size() if self.mesh else 1)
            yield from (alike[start : start + count] for start in range(0, len(alike), count))

    def _on_whole(self, function: Callable[[Tensor, torch.dtype], Tensor], stack: Tensor, parameter: Tensor) -> Tensor:
        return on_whole_matrices(lambda x: function(x, self.iteration_dtype), stack, parameter, self.mesh)

    def _go(self, like: Tensor) -> Tensor:
        """1, or 0 for a cancelled step, which then changes neither the state nor the weights."""
        return like.new_ones(()) if self.found_inf is None else 1 - self.found_inf

    def _muon_step(self, group: dict[str, Any], parameters: list[Tensor]) -> None:
        weights, momenta = [local_part(parameter) for parameter in parameters], self._local(parameters, "momentum")
        gradients = torch.stack([local_part(parameter.grad) for parameter in parameters])  # (count, rows, columns)
        go = self._go(gradients)
        gradients.nan_to_num_(0.0, 0.0, 0.0).mul_(go)
        momentum = torch.stack(momenta).lerp_(gradients, go * (1 - group["momentum"]))
        torch._foreach_copy_(momenta, momentum.unbind())
        updates = gradients.lerp_(momentum, group["momentum"])  # Nesterov
        if group["refined"]:
            updates = self._on_whole(lambda x, dtype: equalize_neurons(polar_express(x, dtype)), updates, parameters[0])
            # Cautious weight decay: only where the update already moves the weight toward zero.
            stacked = torch.stack(weights)
            updates = updates.addcmul(stacked, updates * stacked >= 0, value=group["weight_decay"])
        else:
            updates = self._on_whole(orthogonalize, updates, parameters[0])
            torch._foreach_mul_(weights, 1 - go * group["lr"] * group["weight_decay"])
        updates = updates * (go * group["lr"])  # with no factor for tall matrices, which made the race worse
        torch._foreach_sub_(weights, updates.unbind())

    def _orthogonal_adamw_step(self, group: dict[str, Any], parameter: Tensor) -> None:
        """AdamW with one scale for each row, which is a token, and with the update orthogonalised at the same norm."""
        weight, gradient = local_part(parameter), local_part(parameter.grad).nan_to_num(0.0, 0.0, 0.0)
        mean, square, step = (local_part(self.state[parameter][key]) for key in ("exp_avg", "exp_avg_sq", "step"))
        go, (beta1, beta2) = self._go(gradient), group["betas"]
        gradient.mul_(go)
        mean.lerp_(gradient, go * (1 - beta1))
        square.lerp_(gradient.square_(), go * (1 - beta2))
        count = step.add_(go).clamp(min=1)
        scale = (square.mean(dim=1, keepdim=True) / (1 - beta2**count)).sqrt() + group["eps"]  # (rows, 1)
        update = mean / (scale * (1 - beta1**count))
        update = self._on_whole(whiten, update[None], parameter)[0]
        weight.sub_(update.add(weight, alpha=group["weight_decay"]).mul_(go * group["lr"]))


# The functions below take and give (count, rows, columns), and iterate in `dtype`.


def orthogonalize(matrices: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Newton-Schulz: move the singular values of each matrix close to 1."""
    return _iterate(matrices, NEWTON_SCHULZ, dtype, margin=1.0)


def polar_express(matrices: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """As `orthogonalize`, at the same cost, but it lifts smaller singular values and ends closer to 1."""
    return _iterate(matrices, POLAR_EXPRESS, dtype, margin=1.01)


def whiten(matrices: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Spread each matrix's norm evenly over its singular values."""
    return polar_express(matrices, dtype) * (_norms(matrices) / min(matrices.shape[1:]) ** 0.5)


def equalize_neurons(matrices: Tensor) -> Tensor:
    """Give all rows of a tall matrix, or all columns of a wide one, the same length, and keep the matrix's norm."""
    across = 2 if matrices.size(1) >= matrices.size(2) else 1
    equal = matrices * (matrices.square().mean(dim=across, keepdim=True) + 1e-10).rsqrt()
    return equal.mul_(_norms(matrices) / (_norms(equal) + 1e-10))


def _norms(matrices: Tensor) -> Tensor:
    return matrices.norm(dim=(1, 2), keepdim=True)


def _iterate(matrices: Tensor, coefficients: Coefficients, dtype: torch.dtype, margin: float) -> Tensor:
    """The Gram matrix is that of the shorter side. Nothing is transposed, since a CPU is slow to copy that."""
    x = matrices / (_norms(matrices) * margin + 1e-7)  # no singular value is now above 1
    tall, aspect = x.size(1) > x.size(2), max(x.shape[1:]) / min(x.shape[1:])
    if coefficients is POLAR_EXPRESS and aspect >= GRAM_ASPECT[dtype] and (x.is_cpu or dtype == torch.float32):
        return x @ _factor_from_gram(x.mT @ x).mT if tall else _factor_from_gram(x @ x.mT) @ x
    x = x.to(dtype) if dtype != torch.float32 else x
    for a, b, c in coefficients:
        gram = x.mT @ x if tall else x @ x.mT
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, factor, beta=a) if tall else torch.baddbmm(x, factor, x, beta=a)
    return x.type_as(matrices)


def _factor_from_gram(gram: Tensor) -> Tensor:
    """All of Polar Express as one factor, so that two large products do the work of ten. It needs fp32's precision."""
    identity = torch.eye(gram.size(1), device=gram.device, dtype=gram.dtype)
    gram = gram + 1e-6 * identity  # rounding could make an eigenvalue negative, and that one would blow up
    factors: list[Tensor] = []
    for a, b, c in POLAR_EXPRESS:
        if factors:
            gram = factors[-1] @ gram @ factors[-1]
        factors.append(torch.baddbmm(gram, gram, gram, beta=b, alpha=c) + a * identity)
    return reduce(torch.matmul, reversed(factors))
