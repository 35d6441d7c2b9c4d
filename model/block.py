"""One layer of the decoder: attention, then a feed-forward layer, each normalised and added to its input."""

import torch.nn.functional as F
from torch import Tensor, nn

from config.model import ModelConfig
from model.attention import Attention
from model.cache import LayerCache
from model.kernels.dropout import Dropout
from model.layers import Linear, RMSNorm, apply_together
from model.rotary import Rotation


class SwiGLU(nn.Module):
    """The gated feed-forward layer of Llama and Qwen."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate_proj = Linear(config.d_model, config.feed_forward_width)
        self.up_proj = Linear(config.d_model, config.feed_forward_width)
        self.down_proj = Linear(config.feed_forward_width, config.d_model, std=0)  # so a block starts as the identity

    def forward(self, x: Tensor) -> Tensor:
        """(..., d_model) -> the same"""
        gate, up = apply_together(x, self.gate_proj, self.up_proj)  # each (..., d_ff)
        return self.down_proj(F.silu(gate) * up)


class Block(nn.Module):
    """A pre-norm transformer block. It is the unit that is compiled, sharded and recomputed."""

    def __init__(self, config: ModelConfig, index: int = 0) -> None:
        super().__init__()
        self.index = index  # of its layer, from 0
        self.attention_norm = RMSNorm(config.d_model, config.norm_eps)
        self.attention = Attention(config)
        self.feed_forward_norm = RMSNorm(config.d_model, config.norm_eps)
        self.feed_forward = SwiGLU(config)
        self.dropout = Dropout(config.dropout)

    def forward(self, x: Tensor, rotation: Rotation, mask: Tensor | None, cache: LayerCache | None) -> Tensor:
        """(batch, time, d_model) -> the same"""
        x = x + self.dropout(self.attention(self.attention_norm(x), rotation, mask, cache))
        return x + self.dropout(self.feed_forward(self.feed_forward_norm(x)))
