"""The speedrun's block: a shortcut from the bigram table, and a short convolution after each norm."""

import torch
from torch import Tensor, nn

from config.model import ModelConfig
from model.block import Block
from model.cache import LayerCache
from model.rotary import Rotation
from model.speedrun.attention import SpeedrunAttention
from model.speedrun.convolution import ShortConvolution


class SpeedrunBlock(Block):
    """With all additions left out, it computes what the standard block does."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.attention = SpeedrunAttention(config)
        self.bigram_weight = nn.Parameter(torch.full((1,), 0.1)) if config.has("bigram_table") else None
        convolves = config.has("convolutions")
        self.attention_convolution = ShortConvolution(config.d_model, "attention") if convolves else None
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
