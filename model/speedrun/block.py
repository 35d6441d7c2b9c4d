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


class SpeedrunAttention(Attention):
    """The standard attention, with an embedding added to the values, and a gate on each head's output."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.gate = None
        if config.has("attention_gate"):  # which lets each token turn each head up or down (Qiu et al. 2025)
            self.gate = nn.ModuleDict({"linear": Linear(config.d_model, config.q_head, std=0, role="other")})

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
            heads = heads * (2 * self.gate["linear"](x).sigmoid()[..., None])
        return self.o_proj(heads.flatten(2))


class SpeedrunBlock(Block):
    """The standard block, with a shortcut from the bigram table before it, and convolutions after its norms."""

    def __init__(self, config: ModelConfig, index: int = 0) -> None:
        super().__init__(config, index)
        if type(self.attention) is Attention:  # a fork's other kind of layer stays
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
        extra = [value_embedding] if isinstance(self.attention, SpeedrunAttention) else []
        x = x + self.dropout(self.attention(normed, rotation, mask, cache, *extra))

        normed = self.feed_forward_norm(x)
        if self.feed_forward_convolution is not None:
            normed = self.feed_forward_convolution(normed, positions, cache)
        return x + self.dropout(self.feed_forward(normed))
