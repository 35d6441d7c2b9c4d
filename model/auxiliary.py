"""How a layer adds a loss or a metric of its own, such as the balance loss of a mixture of experts."""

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

    def token_mean(self, x: Tensor) -> Tensor:
        """x (batch, time, ...) -> its mean (...) over the tokens, without the padding."""
        if self.token_mask is None:
            return x.float().mean(dim=(0, 1))
        weights = self.token_mask.flatten() / self.token_mask.sum()
        return (x.flatten(0, 1).movedim(0, -1) * weights).sum(dim=-1)


def token_mask(targets: Tensor) -> Tensor:
    """Return a mask that is True up to each row's last target, so that prompts count and padding does not."""
    mask = (targets != IGNORED).flip(1).cumsum(1).flip(1) > 0
    mask[0, :1].fill_(True)  # so that a mean exists even in a micro-batch that is all padding, which weighs nothing
    return mask


def stack_by_name(layers: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Join the layers' scalars into one vector for each name."""
    names = dict.fromkeys(name for layer in layers for name in layer)
    return {name: torch.stack([layer[name] for layer in layers if name in layer]) for name in names}
