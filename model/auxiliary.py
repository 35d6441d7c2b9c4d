"""How a layer adds a loss or a metric of its own, such as the balance loss of a mixture of experts."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from model.kernels.loss import IGNORED


class Auxiliary(nn.Module):
    """Give a module one of these as an attribute, and call it from that module's `forward`.

    Each name becomes the curve `train/NAME`. Losses are summed over the layers, and metrics are averaged.
    """

    def __init__(self) -> None:
        super().__init__()
        self.reset(None)

    def reset(self, token_mask: Tensor | None) -> None:
        """Start on a micro-batch. Without a mask, as in generation, nothing is recorded."""
        self.token_mask = token_mask
        self.losses: dict[str, Tensor] = {}
        self.metrics: dict[str, Tensor] = {}

    def add_loss(self, name: str, value: Tensor) -> None:
        """Add a scalar, already weighted, to the mean loss per token."""
        if self.token_mask is not None:
            self.losses[name] = self.losses.get(name, 0) + value.float()

    def log(self, name: str, value: Tensor) -> None:
        """Log a scalar, which does not affect training."""
        if self.token_mask is not None:
            self.metrics[name] = value.detach().float()

    def is_token(self, x: Tensor) -> Tensor:
        """For x (batch, time, ...), the mask (batch, time) that is False at the padding of a training batch."""
        if self.token_mask is None:
            return torch.ones(x.shape[:2], dtype=torch.bool, device=x.device)
        return self.token_mask

    def token_mean(self, x: Tensor) -> Tensor:
        """x (batch, time, ...) -> its mean (...) over the tokens, without the padding."""
        is_token = self.is_token(x).flatten()
        weights = is_token / is_token.sum()
        return (x.flatten(0, 1).movedim(0, -1) * weights).sum(dim=-1)


def token_mask(targets: Tensor) -> Tensor:
    """Return a mask that is True up to each row's last target, so that prompts count and padding does not."""
    mask = (targets != IGNORED).flip(1).cumsum(1).flip(1) > 0
    mask[0, :1].fill_(True)  # so that a mean exists even in a micro-batch that is all padding, which weighs nothing
    return mask


def auxiliary_terms(auxiliaries: list[Auxiliary], targets: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Take the layers' losses and metrics. They are means, so each counts once for every token with a target."""
    if not auxiliaries:
        return {}, {}
    losses = defaultdict(list)
    metrics = defaultdict(list)
    for auxiliary in auxiliaries:
        for name, value in auxiliary.losses.items():
            losses[name].append(value)
        for name, value in auxiliary.metrics.items():
            metrics[name].append(value)
        auxiliary.reset(auxiliary.token_mask)  # a recomputed block must find what it found the first time
    count = (targets != IGNORED).sum()
    summed = {name: torch.stack(values).sum() * count for name, values in losses.items()}
    return summed, {name: torch.stack(values).mean() * count for name, values in metrics.items()}
