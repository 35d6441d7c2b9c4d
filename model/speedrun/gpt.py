"""The speedrun's decoder: the standard one, with tables whose rows it hands to the blocks, and a pointer head."""

from torch import Tensor, nn

from config.model import ModelConfig
from model.block import Block
from model.cache import LayerCache
from model.gpt import GPT
from model.speedrun.block import SpeedrunBlock
from model.speedrun.pointer import Pointer, mix_logits, mix_losses
from model.speedrun.tables import BigramTable, ValueEmbeddings


class SpeedrunGPT(GPT):
    """The decoder for `model.variant: "speedrun"`."""

    variant = "speedrun"

    def __init__(self, config: ModelConfig, vocab_size: int, block: type[Block] = SpeedrunBlock) -> None:
        super().__init__(config, vocab_size, block)
        self.bigram_table = BigramTable(config, vocab_size) if config.has("bigram_table") else None
        self.value_embeddings = ValueEmbeddings(config, vocab_size) if config.has("value_embeddings") else None
        self.pointer = Pointer(config) if config.has("pointer") else None

    def decode(self, tokens: Tensor, positions: Tensor | None = None, cache: list[LayerCache] | None = None) -> Tensor:
        """tokens (batch, time) -> hidden states (batch, time, d_model), with the pointer's votes in further columns"""
        hidden = super().decode(tokens, positions, cache)
        if self.pointer is None:
            return hidden
        return self.pointer(hidden, tokens, positions, cache[-1] if cache else None)

    def project(self, hidden: Tensor) -> Tensor:
        """hidden states (..., width) -> logits (..., vocab_size), in which any votes are counted"""
        votes = hidden[..., self.config.d_model :]
        if votes.size(-1) == 0:
            return super().project(hidden)
        return mix_logits(super().project(self.head_input(hidden).type_as(self.head_weight)), votes)

    def head_input(self, hidden: Tensor) -> Tensor:
        """The hidden states without the votes."""
        return hidden[..., : self.config.d_model]

    def mix_loss(self, losses: Tensor, hidden: Tensor, targets: Tensor) -> Tensor:
        """Each target's loss, with any votes for it counted."""
        votes = hidden[..., self.config.d_model :]
        return mix_losses(losses, votes, targets) if votes.size(-1) else losses

    def new_cache(self, capacity: int) -> list[LayerCache]:
        """An empty cache for each block, and a last one for the pointer's keys and tokens."""
        return [*super().new_cache(capacity), LayerCache(capacity)]

    def compiled_parts(self) -> list[nn.Module]:
        """The standard model's parts, and the pointer."""
        return super().compiled_parts() + ([self.pointer] if self.pointer else [])

    def extra_block_inputs(
        self, embedded: Tensor, tokens: Tensor, positions: Tensor, cache: list[LayerCache] | None
    ) -> list[tuple[Tensor | None, ...]]:
        """For each block: the positions, the bigrams' embedding, and its value embedding.

        The lookups stay outside the blocks. Compiled, they would add up their gradients in no fixed order.
        """
        bigrams = None
        if self.bigram_table is not None:
            bigrams = self.bigram_table(tokens, positions, cache[0] if cache else None).type_as(embedded)
        values = [None] * len(self.blocks) if self.value_embeddings is None else self.value_embeddings(tokens)
        return [(positions, bigrams, value_embedding) for value_embedding in values]
