"""The linear layer and the norm."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class RMSNorm(nn.RMSNorm):
    """Normalises the last dimension in at least fp32, where the squares of half-precision inputs cannot overflow."""

    def forward(self, x: Tensor) -> Tensor:
        """The result has the shape and the type of `x`."""
        dtype = torch.promote_types(x.dtype, torch.float32)
        return F.rms_norm(x.to(dtype), self.normalized_shape, self.weight.to(dtype), self.eps).type_as(x)


class Linear(nn.Linear):
    """A linear layer whose weights start normal, by default with the `std` that keeps the scale of its input."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool = False, std: float | None = None, role: str | None = None
    ) -> None:
        self.std = in_features**-0.5 if std is None else std
        self.optimizer_role = role
        super().__init__(in_features, out_features, bias)

    def reset_parameters(self) -> None:
        """Draw the first weights. The constructor calls this."""
        if self.std == 0:
            nn.init.zeros_(self.weight)
        else:
            nn.init.normal_(self.weight, std=self.std)
        if self.bias is not None:
            nn.init.zeros_(self.bias)


def apply_together(x: Tensor, *layers: nn.Linear) -> Sequence[Tensor]:
    """Each layer's output for the same input.

    Compiled, plain layers share one matrix product, since the compiler joins their weights while it casts them.
    """
    if torch.compiler.is_compiling() and all(_is_plain(layer) for layer in layers):
        weight = torch.cat([layer.weight for layer in layers])
        return F.linear(x, weight).split([layer.out_features for layer in layers], dim=-1)
    return [layer(x) for layer in layers]


def _is_plain(layer: nn.Module) -> bool:
    """Whether calling the layer does nothing but multiply by its weight, unlike one with LoRA, hooks or an edit."""
    has_hooks = layer._forward_hooks or layer._forward_pre_hooks
    return type(layer).forward is nn.Linear.forward and layer.bias is None and not has_hooks
