"""A model and its loss as one module, since DDP and FSDP only see what passes through `forward`."""

import torch.nn.functional as F
from torch import Tensor, nn

from model.gpt import GPT
from model.loss import IGNORED, fused_loss, token_losses


class Objective(nn.Module):
    """Wraps a `GPT`, which gets the fused loss, or any other module that maps tokens to logits."""

    fused_loss = staticmethod(fused_loss)  # an attribute, so that a compiled version can take its place

    def __init__(self, model: nn.Module, smoothing: float = 0.0) -> None:
        super().__init__()
        self.model = model
        self.smoothing = smoothing

    def forward(self, tokens: Tensor, targets: Tensor, positions: Tensor | None, scale: Tensor | None = None) -> Tensor:
        """With a `scale`, the summed training loss (see `fused_loss`). Without, each target's unsmoothed loss."""
        model = self.model
        if isinstance(model, GPT):
            hidden = model.decode(tokens, positions)
            if scale is None:
                return token_losses(hidden, model.head_weight, targets, model.vocab_size)
            return self.fused_loss(hidden, model.head_weight, targets, model.vocab_size, self.smoothing, scale)
        logits = model(tokens) if positions is None else model(tokens, positions)
        losses = F.cross_entropy(
            logits.flatten(0, 1).float(),
            targets.flatten(),
            ignore_index=IGNORED,
            reduction="none",
            label_smoothing=0.0 if scale is None else self.smoothing,
        )
        return losses.view_as(targets) if scale is None else losses.sum()
