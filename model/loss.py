"""The output head and cross-entropy in one function, which holds the logits of only a few rows at a time."""

from typing import Any

import torch
from torch import Tensor

IGNORED = -100  # a target that is not scored
CHUNK_ROWS = {"cpu": 512, "other": 4096}  # small enough for a CPU's cache; large enough to fill a GPU


def chunk_rows(hidden: Tensor) -> int:
    return CHUNK_ROWS["cpu" if hidden.is_cpu else "other"]


def product_type(hidden: Tensor) -> torch.dtype:
    device = hidden.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype


def score_chunk(
    hidden: Tensor, head: Tensor, targets: Tensor, vocab_size: int, smoothing: float
) -> tuple[Tensor, Tensor]:
    """Each row's loss, and its probabilities (rows, padded vocabulary), which reuse the logits' memory."""
    logits = (hidden @ head.T).to(torch.promote_types(hidden.dtype, torch.float32))
    target_logits = logits.gather(1, targets.clamp(min=0)[:, None])
    if smoothing:
        target_logits = target_logits.lerp(logits[:, :vocab_size].mean(dim=1, keepdim=True), smoothing)
    if vocab_size < len(head):
        logits.masked_fill_(torch.arange(len(head), device=head.device) >= vocab_size, -torch.inf)
    highest = logits.amax(dim=1, keepdim=True)
    weights = logits.sub_(highest).exp_()
    total = weights.sum(dim=1, keepdim=True)
    losses = (total.log() + highest - target_logits)[:, 0]
    return torch.where(targets == IGNORED, 0.0, losses), weights.mul_(1 / total)


@torch.no_grad()
def token_losses(hidden: Tensor, head: Tensor, targets: Tensor, vocab_size: int) -> Tensor:
    """The unsmoothed loss of each target, and 0 where it is ignored."""
    rows, head = chunk_rows(hidden), head.to(product_type(hidden))
    chunks = zip(hidden.flatten(0, -2).to(head.dtype).split(rows), targets.flatten().split(rows), strict=True)
    return torch.cat([score_chunk(x, head, y, vocab_size, 0.0)[0] for x, y in chunks]).view_as(targets)


class FusedLoss(torch.autograd.Function):
    """Makes the gradients in the forward pass, while each chunk's logits are still at hand."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, scale: Tensor, vocab_size: int, smoothing: float
    ) -> Tensor:
        rows, weight = chunk_rows(hidden), head.to(product_type(hidden))
        columns = torch.arange(len(head), dtype=torch.int32, device=head.device)
        head_gradient = torch.zeros_like(head) if head.requires_grad else None
        losses, hidden_gradients = [], []
        for x, y in zip(hidden.to(weight.dtype).split(rows), targets.split(rows), strict=True):
            loss, probabilities = score_chunk(x, weight, y, vocab_size, smoothing)
            # The gradient of a row's loss by its logits is the prediction less the smoothed target.
            error = probabilities.sub_((columns == y.int()[:, None]).type_as(probabilities), alpha=1 - smoothing)
            if smoothing:
                error -= (columns < vocab_size).type_as(error) * (smoothing / vocab_size)
            error = error.mul_((y != IGNORED)[:, None] * scale).to(weight.dtype)
            losses.append(loss.sum())
            hidden_gradients.append(error @ weight)
            if head_gradient is not None:
                head_gradient += error.T @ x
        ctx.save_for_backward(torch.cat(hidden_gradients).type_as(hidden), head_gradient, scale)
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden_gradient, head_gradient, scale = ctx.saved_tensors
        correction = upstream / scale
        head_gradient = None if head_gradient is None else head_gradient * correction
        return hidden_gradient * correction, head_gradient, None, None, None, None


def fused_loss(
    hidden: Tensor, head: Tensor, targets: Tensor, vocab_size: int, smoothing: float = 0.0, scale: Tensor | None = None
) -> Tensor:
    """The summed cross-entropy of `hidden @ head[:vocab_size].T` against `targets`.

    `scale` is what the caller will multiply the result by, loss scale included. Gradients are right for any
    value, but they are rounded to fp16 at this scale, so the true one keeps them from under- or overflowing.
    """
    scale = hidden.new_ones(()) if scale is None else scale
    return FusedLoss.apply(hidden.flatten(0, -2), head, targets.flatten(), scale, vocab_size, smoothing)
