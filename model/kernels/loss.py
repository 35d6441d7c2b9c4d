"""Applies a loss a chunk of tokens at a time, so that the logits of a whole batch never exist."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

IGNORED = -100  # the target of a token that has no loss
# Each chunk pays for a gradient of the whole head, and in bf16 for two casts of it. Eager code keeps more per logit.
CPU_CHUNK_TOKENS = {"compiled": 2048, "eager": 1024}
GPU_CHUNK_LOGITS = {"compiled": 2**29, "eager": 2**26}
LARGE_VOCABULARY = 4096  # above this, a CPU takes half as many tokens


def chunk_tokens(device: torch.device, vocab_size: int, compiled: bool = False) -> int:
    """How many tokens' logits exist at once. It is a power of two, so it divides the usual micro-batches."""
    mode = "compiled" if compiled else "eager"
    if device.type == "cpu":
        return CPU_CHUNK_TOKENS[mode] // (2 if vocab_size > LARGE_VOCABULARY else 1)
    return 2 ** int(math.log2(GPU_CHUNK_LOGITS[mode] / max(vocab_size, 1)))


def chunked_sum(
    terms_of: Callable[..., dict[str, Tensor]],
    inputs: list[Tensor],
    targets: Tensor,
    weights: list[Tensor],
    chunk_size: int,
    scale: Tensor,
) -> dict[str, Tensor]:
    """Sum the terms of `terms_of(*inputs, targets)` over chunks of `inputs` (..., width) and `targets` (...).

    Each chunk is differentiated at once, while its logits are at hand, for the inputs and the `weights` that
    `terms_of` uses. fp16 rounds those gradients at `scale`, which should be the factor that the loss will get.
    """
    weights = [weight for weight in weights if weight.requires_grad]
    weight_gradients: list[Tensor | None] = [None] * len(weights)
    input_gradients = []
    sums = []
    input_chunks = [each.detach().flatten(0, -2).split(chunk_size) for each in inputs]
    for chunk_targets, *chunks in zip(targets.flatten().split(chunk_size), *input_chunks, strict=True):
        with torch.enable_grad():
            chunks = [chunk.detach().requires_grad_()[:] for chunk in chunks]  # FlopCounterMode fails on a leaf
            terms = terms_of(*chunks, chunk_targets)
        with torch.autocast(targets.device.type, enabled=False):
            values = list(terms.values())
            gradients = torch.autograd.grad(values, chunks + weights, [scale] * len(values), allow_unused=True)
        sums += [value.detach() for value in values]
        input_gradients.append(gradients[: len(chunks)])
        for index, gradient in enumerate(gradients[len(chunks) :]):
            total = weight_gradients[index]
            if gradient is not None:
                weight_gradients[index] = gradient.clone() if total is None else total.add_(gradient)

    joined = [torch.cat(parts).view_as(each) for each, *parts in zip(inputs, *input_gradients, strict=True)]
    totals = torch.stack(sums).view(-1, len(terms)).sum(dim=0)
    # Weights without a gradient are attached too, so that DDP does not wait for one that a step leaves unused.
    totals = _WithGradients.apply(totals, scale, joined + weight_gradients, *inputs, *weights)
    return dict(zip(terms, totals.unbind(), strict=True))


class _WithGradients(torch.autograd.Function):
    """Attaches to some terms the gradients of their sum, which are already known and were computed at `scale`."""

    @staticmethod
    def forward(ctx: Any, terms: Tensor, scale: Tensor, gradients: list[Tensor | None], *inputs: Tensor) -> Tensor:
        """Return the terms, and keep one gradient for each of the `inputs`."""
        ctx.save_for_backward(scale, *gradients)
        return terms.clone()

    @staticmethod
    def backward(ctx: Any, factors: Tensor) -> tuple[Tensor | None, ...]:
        """Return the kept gradients, corrected for the factor that the terms really got."""
        scale, *gradients = ctx.saved_tensors
        if len(factors) > 1:
            message = "The terms of one call of head_loss must share one weight, as in 0.3 * sum(terms.values())."
            torch._assert_async((factors == factors[0]).all(), message)
        correction = factors[0] / scale
        return None, None, None, *(None if gradient is None else gradient * correction for gradient in gradients)
