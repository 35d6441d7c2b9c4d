"""The speedrun's block and its attention."""

import torch
from torch import Tensor, nn

from config.model import ModelConfig
from model.attention import Attention
from model.block import Block
from model.cache import LayerCache
from model.layers import Linear, apply_together
from model.rotary import Rotation
from model.speedrun.convolution import ShortConvolution


class HeadGate(nn.Module):
    """Lets each token turn each head up or down (Qiu et al. 2025). It starts at 1."""

    optimizer_role = "other"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.linear = Linear(config.d_model, config.q_head, std=0)

    def forward(self, x: Tensor) -> Tensor:
        """(batch, time, d_model) -> factors between 0 and 2, (batch, time, q_head, 1)"""
        return 2 * self.linear(x).sigmoid()[..., None]


class SpeedrunAttention(Attention):
    """The standard attention, with an embedding added to the values, and a gate on each head's output."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.gate = HeadGate(config) if config.has("attention_gate") else None

    def forward(
        self,
        x: Tensor,
        rotation: Rotation,
        mask: Tensor | None,
        cache: LayerCache | None,
        value_embedding: Tensor | None = None,
    ) -> Tensor:
        """(batch, time, d_model) -> the same. `value_embedding` is (batch, time, kv_head * head_dim)."""
        queries, keys, values = apply_together(x, self.q_proj, self.k_proj, self.v_proj)
        if value_embedding is not None:
            values = values + value_embedding.type_as(values)
        heads = self.attend_heads(queries, keys, values, rotation, mask, cache)  # (batch, time, q_head, head_dim)
        if self.gate is not None:
            heads = heads * self.gate(x)
        return self.o_proj(heads.flatten(2))


class SpeedrunBlock(Block):
    """The standard block, with a shortcut from the bigram table before it, and convolutions after its norms."""

    def __init__(self, config: ModelConfig, index: int = 0) -> None:
        super().__init__(config, index)
        self.attention = SpeedrunAttention(config)
        self.bigram_weight = nn.Parameter(torch.full((1,), 0.1)) if config.has("bigram_table") else None
        convolves = config.has("convolutions")
        twice = convolves and config.attention_convolution
        self.attention_convolution = ShortConvolution(config.d_model, "attention") if twice else None
        self.feed_forward_convolution = ShortConvolution(config.d_model, "feed_forward") if convolves else None

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        rotation: Rotation,
        mask: Tensor | None,
        cache: LayerCache | None,
        positions: Tensor,
        bigram_embedding: Tensor | None,
        value_embedding: Tensor | None,
    ) -> Tensor:
        """(batch, time, d_model) -> the same. The last three arguments are from `SpeedrunGPT.extra_block_inputs`."""
        if self.bigram_weight is not None and bigram_embedding is not None:
            x = (x + self.bigram_weight * bigram_embedding).type_as(x)

        normed = self.attention_norm(x)
        if self.attention_convolution is not None:
            normed = self.attention_convolution(normed, positions, cache)
        x = x + self.dropout(self.attention(normed, rotation, mask, cache, value_embedding))

        normed = self.feed_forward_norm(x)
        if self.feed_forward_convolution is not None:
            normed = self.feed_forward_convolution(normed, positions, cache)
        return x + self.dropout(self.feed_forward(normed))
