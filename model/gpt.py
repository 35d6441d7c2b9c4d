"""The decoder: embeddings, a stack of blocks, a last norm and the output head."""

import inspect
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from config.model import ModelConfig
from model.attention import attention_mask
from model.block import Block
from model.cache import LayerCache
from model.interface import LanguageModel
from model.kernels.dropout import Dropout
from model.layers import Linear, RMSNorm
from model.rotary import rotation_at

VOCABULARY_MULTIPLE = 64  # tensor cores are fastest on such sizes


class GPT(LanguageModel):
    """A decoder-only transformer with grouped-query attention and rotary embeddings.

    Training, validation and generation all call `decode` and then `project`, so those are the methods to edit.
    """

    variant = "standard"  # the `model.variant` that this class implements

    def __init__(self, config: ModelConfig, vocab_size: int, block: type[Block] = Block) -> None:
        super().__init__()
        config.check_shape()
        if config.variant != self.variant:
            raise ValueError(f"{type(self).__name__} is not the {config.variant} variant. Use build_model.")
        self.config = config
        self.vocab_size = vocab_size
        padded_size = math.ceil(vocab_size / VOCABULARY_MULTIPLE) * VOCABULARY_MULTIPLE

        # Whichever table serves as the head starts small, so that the first predictions are uniform.
        embedding_std = 0.02 if config.tie_embeddings else 0.15
        table = torch.randn(padded_size, config.d_model) * embedding_std
        self.embedding = nn.Embedding.from_pretrained(table, freeze=False)
        self.dropout = Dropout(config.dropout)
        self.blocks = nn.ModuleList(_build_block(block, config, index) for index in range(config.n_layers))
        self.norm = RMSNorm(config.d_model, config.norm_eps)
        # A tied model has no head of its own, so sharding, saving and loading have no tie to break.
        self.head = None if config.tie_embeddings else Linear(config.d_model, padded_size, std=0.001, role="head")
        self.embedding.optimizer_role = "other" if self.head is None else "embedding"  # type: ignore[assignment]
        with torch.no_grad():  # the padding is never used, and an export leaves it out
            self.embedding.weight[vocab_size:] = 0
            self.head_weight[vocab_size:] = 0

    def decode(self, tokens: Tensor, positions: Tensor | None = None, cache: list[LayerCache] | None = None) -> Tensor:
        """tokens (batch, time) -> hidden states (batch, time, d_model)

        Where `positions` (batch, time) goes back to 0, a new document begins, which sees nothing before it.
        """
        time = tokens.size(1)
        cached = cache[0].tokens_seen if cache else 0
        # SDPA's own causal mask lines up with the first key, which is wrong for several queries after a cache.
        needs_mask = positions is not None or (cached > 0 and time > 1)
        if positions is None:
            positions = torch.arange(cached, cached + time, device=tokens.device)[None]
        mask = attention_mask(positions, cached) if needs_mask else None
        rotation = rotation_at(positions, self.config.head_width, self.config.rotary_base)

        x = self.dropout(_as_residual(self.embedding(tokens)))
        extras = self.extra_block_inputs(x, tokens, positions, cache)
        for index, block in enumerate(self.blocks):
            if self.recompute_blocks and torch.is_grad_enabled() and not cache:
                x = checkpoint(block, x, rotation, mask, None, *extras[index], use_reentrant=False)
            else:
                x = block(x, rotation, mask, cache[index] if cache else None, *extras[index])
        for layer in cache or []:
            layer.tokens_seen += time
        return self.norm(x)

    def project(self, hidden: Tensor) -> Tensor:
        """hidden states (..., d_model) -> logits (..., vocab_size). The loss calls it a chunk of tokens at a time."""
        logits = F.linear(hidden, self.embedding.weight) if self.head is None else self.head(hidden)
        return logits[..., : self.vocab_size].contiguous()

    def extra_block_inputs(
        self, embedded: Tensor, tokens: Tensor, positions: Tensor, cache: list[LayerCache] | None
    ) -> list[tuple[Tensor | None, ...]]:
        """Further arguments for each block's `forward`, for blocks that need more than the residual stream."""
        return [() for _ in self.blocks]

    def head_input(self, hidden: Tensor) -> Tensor:
        """The part of `decode`'s output that the head's softmax reads. It is all of it, unless there is a pointer."""
        return hidden

    def mix_loss(self, losses: Tensor, hidden: Tensor, targets: Tensor) -> Tensor:
        """The model's loss for each target, from that of the head's softmax. Only a pointer makes them differ."""
        return losses

    @property
    def head_weight(self) -> Tensor:
        """The output head's matrix, (padded vocabulary, d_model)."""
        return self.embedding.weight if self.head is None else self.head.weight

    def new_cache(self, capacity: int) -> list[LayerCache]:
        """An empty key-value cache for `decode`, with room for `capacity` positions."""
        return [LayerCache(capacity) for _ in self.blocks]

    def select_cache(self, cache: list[LayerCache], rows: list[int]) -> list[LayerCache]:
        """Keep these sequences of the cache, in place. Another kind of cache gets a new prefill."""
        if not all(isinstance(layer, LayerCache) for layer in cache):
            return []
        chosen = torch.tensor(rows, dtype=torch.long, device=self.embedding.weight.device)
        for layer in cache:
            layer.select(chosen)
        return cache

    def compiled_parts(self) -> list[nn.Module]:
        """The blocks and the last norm. Equal blocks share one graph, so depth costs no compile time."""
        return [*self.blocks, self.norm]


def _build_block(block: type[Block], config: ModelConfig, index: int) -> Block:
    """Build a block. If its constructor takes no `index`, set that afterwards."""
    if "index" in inspect.signature(block).parameters:
        return block(config, index=index)
    built = block(config)
    built.index = index
    return built


def _as_residual(x: Tensor) -> Tensor:
    """Under bf16 the residual stream is in bf16 too, which halves its traffic. fp16 lacks the range for that."""
    device = x.device.type
    in_bf16 = not x.is_meta and torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.bfloat16
    return x.bfloat16() if in_bf16 else x
