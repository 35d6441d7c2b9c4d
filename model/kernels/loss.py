"""Applying a loss a chunk of tokens at a time, so that the logits of a whole batch never exist.

The loss itself is in model/objective.py. Nothing here depends on what it computes.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORED = -100  # the target of a token that has no loss
# Each chunk pays for a gradient of the whole head, and in bf16 for two casts of it. Eager code keeps more per logit.
CPU_CHUNK_TOKENS = {"compiled": 2048, "eager": 1024}
LARGE_VOCABULARY = 4096  # above this, a CPU takes half as many
# Enough to make a chunk's launches and weight casts cheap. Eager code keeps four times the bytes for each logit.
GPU_CHUNK_LOGITS = {"compiled": 2**29, "eager": 2**26}


def chunk_tokens(device: torch.device, vocab_size: int, compiled: bool = False) -> int:
    """How many tokens' logits exist at once. It is a power of two, so it divides the usual micro-batches."""
    mode = "compiled" if compiled else "eager"
    if device.type == "cpu":
        return CPU_CHUNK_TOKENS[mode] // (2 if vocab_size > LARGE_VOCABULARY else 1)
    return 2 ** int(math.log2(GPU_CHUNK_LOGITS[mode] / max(vocab_size, 1)))


def chunked_sum(
    terms_of: Callable[[Tensor, Tensor], dict[str, Tensor]],
    hidden: Tensor,
    targets: Tensor,
    chunk_size: int,
    parameters: Sequence[Tensor],
    scale: Tensor,
) -> tuple[Tensor, dict[str, Tensor]]:
    """The sum of `terms_of(hidden, targets)` over all chunks, and the sum of each term.

    Autograd differentiates each chunk at once, while its logits are still at hand. The result carries those gradients
    back to `hidden` (..., width) and to the `parameters`. They are right for any `scale`, but they are rounded to fp16
    at that scale, so it should be the factor that the caller will multiply the result by.
    """
    parameters = [parameter for parameter in parameters if parameter.requires_grad]
    parameter_gradients: list[Tensor | None] = [None] * len(parameters)
    hidden_gradients, chunk_terms = [], []
    for chunk, chunk_targets in _chunks(hidden, targets, chunk_size):
        chunk = chunk.detach().requires_grad_()
        with torch.enable_grad():
            terms = terms_of(chunk, chunk_targets)
            first, *others = terms.values()
            loss = sum(others, first)
        with torch.autocast(hidden.device.type, enabled=False):
            hidden_gradient, *gradients = torch.autograd.grad(loss, [chunk, *parameters], scale, allow_unused=True)
        chunk_terms.append({name: term.detach() for name, term in terms.items()})
        hidden_gradients.append(hidden_gradient)
        for index, gradient in enumerate(gradients):
            if gradient is not None:
                total = parameter_gradients[index]
                parameter_gradients[index] = gradient.clone() if total is None else total.add_(gradient)

    sums = {name: torch.stack([terms[name] for terms in chunk_terms]).sum() for name in chunk_terms[0]}
    all_gradients = [torch.cat(hidden_gradients).view_as(hidden), *parameter_gradients]
    # Parameters without a gradient are attached too, so that DDP does not wait for one that a step leaves unused.
    loss = _WithGradients.apply(torch.stack(list(sums.values())).sum(), scale, all_gradients, hidden, *parameters)
    return loss, sums


class _WithGradients(torch.autograd.Function):
    """Attaches gradients that are already known, and were computed at `scale`, to a value."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, scale: Tensor, gradients: list[Tensor | None], *inputs: Tensor) -> Tensor:
        """Return `value`, and keep one gradient for each of the `inputs`."""
        ctx.save_for_backward(scale, *gradients)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        """Return the kept gradients, corrected for the factor that the value really got."""
        scale, *gradients = ctx.saved_tensors
        correction = upstream / scale
        return None, None, None, *(None if gradient is None else gradient * correction for gradient in gradients)


@torch.no_grad()
def chunked_cross_entropy(
    logits_of: Callable[[Tensor], Tensor], hidden: Tensor, targets: Tensor, chunk_size: int
) -> Tensor:
    """The cross-entropy of each target, in the shape of `targets`, and 0 where it is ignored."""
    losses = [
        F.cross_entropy(logits_of(chunk), chunk_targets, reduction="none", ignore_index=IGNORED)
        for chunk, chunk_targets in _chunks(hidden, targets, chunk_size)
    ]
    return torch.cat(losses).view_as(targets)


def _chunks(hidden: Tensor, targets: Tensor, size: int) -> list[tuple[Tensor, Tensor]]:
    return list(zip(hidden.flatten(0, -2).split(size), targets.flatten().split(size), strict=True))


def fused_loss(
    hidden: Tensor, head: Tensor, targets: Tensor, vocab_size: int, smoothing: float = 0.0, scale: Tensor | None = None
) -> Tensor:
    """The summed cross-entropy of `hidden @ head[:vocab_size].T`, for a training loop of your own."""

    def terms_of(chunk: Tensor, chunk_targets: Tensor) -> dict[str, Tensor]:
        logits = _head_logits(chunk, head, vocab_size)
        return {"loss": F.cross_entropy(logits, chunk_targets, reduction="sum", label_smoothing=smoothing)}

    scale = hidden.new_ones(()) if scale is None else scale
    return chunked_sum(terms_of, hidden, targets, chunk_tokens(hidden.device, vocab_size), [head], scale)[0]


def token_losses(hidden: Tensor, head: Tensor, targets: Tensor, vocab_size: int) -> Tensor:
    """The cross-entropy of each target under `hidden @ head[:vocab_size].T`, and 0 where it is ignored."""
    chunk_size = chunk_tokens(hidden.device, vocab_size)
    return chunked_cross_entropy(lambda chunk: _head_logits(chunk, head, vocab_size), hidden, targets, chunk_size)


def _head_logits(hidden: Tensor, head: Tensor, vocab_size: int) -> Tensor:
    logits = F.linear(hidden, head)[:, :vocab_size]
    return logits.to(torch.promote_types(logits.dtype, torch.float32))
