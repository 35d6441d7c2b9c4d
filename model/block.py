"""One layer of the decoder: attention, then a feed-forward layer, each normalised and added to its input."""

import torch.nn.functional as F
from torch import Tensor, nn

from config import ModelConfig
from model.attention import Attention
from model.cache import LayerCache
from model.norm import RMSNorm
from model.rotary import Rotation


class SwiGLU(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.d_model, config.feed_forward_width, bias=False)
        self.up_proj = nn.Linear(config.d_model, config.feed_forward_width, bias=False)
        self.down_proj = nn.Linear(config.feed_forward_width, config.d_model, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(config.d_model, config.norm_eps)
        self.attention = Attention(config)
        self.feed_forward_norm = RMSNorm(config.d_model, config.norm_eps)
        self.feed_forward = SwiGLU(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, rotation: Rotation, mask: Tensor | None, cache: LayerCache | None) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), rotation, mask, cache))
        return x + self.dropout(self.feed_forward(self.feed_forward_norm(x)))
