"""The decoder: embeddings, a stack of blocks, a last norm and the output head."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from config import ModelConfig
from model.attention import visible_keys
from model.block import Block
from model.cache import LayerCache
from model.norm import RMSNorm
from model.rotary import rotation_at

VOCABULARY_MULTIPLE = 64  # tensor cores are fastest on such sizes


class GPT(nn.Module):
    def __init__(self, config: ModelConfig, vocab_size: int, block: type[Block] = Block) -> None:
        super().__init__()
        config.check_shape()
        self.config = config
        self.vocab_size = vocab_size
        self.recompute_blocks = False  # activation checkpointing
        padded_size = vocab_size + -vocab_size % VOCABULARY_MULTIPLE
        self.embedding = nn.Embedding(padded_size, config.d_model)
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(block(config) for _ in range(config.n_layers))
        self.norm = RMSNorm(config.d_model, config.norm_eps)
        # A tied model has no head of its own, so sharding, saving and loading have no tie to break.
        self.head = None if config.tie_embeddings else nn.Linear(config.d_model, padded_size, bias=False)
        if not self.embedding.weight.is_meta:
            self.load_state_dict(dict(self.initial_weights()), strict=False)

    def initial_weights(self) -> Iterator[tuple[str, Tensor]]:
        """All initialisation. One tensor at a time, so that a sharded model never has to be whole."""
        for name, parameter in self.named_parameters():
            if name.endswith("norm.weight"):
                yield name, torch.ones(parameter.shape)
            elif name.endswith(("o_proj.weight", "down_proj.weight")):
                yield name, torch.zeros(parameter.shape)  # each block starts as the identity
            elif name in ("embedding.weight", "head.weight"):
                # A table that serves as the head starts small, so that the first predictions are uniform.
                std = 0.02 if self.head is None else 0.001 if name == "head.weight" else 0.15
                table = torch.randn(parameter.shape) * std
                table[self.vocab_size :] = 0
                yield name, table
            elif parameter.ndim == 2:
                yield name, torch.randn(parameter.shape) * parameter.size(1) ** -0.5

    @property
    def head_weight(self) -> Tensor:
        """(padded vocabulary, d_model)"""
        return self.embedding.weight if self.head is None else self.head.weight

    def new_cache(self, capacity: int) -> list[LayerCache]:
        return [LayerCache(capacity) for _ in self.blocks]

    def decode(self, tokens: Tensor, positions: Tensor | None = None, cache: list[LayerCache] | None = None) -> Tensor:
        """tokens (batch, time) -> hidden states (batch, time, d_model).

        Where `positions` (batch, time) goes back to 0, a new document begins, which sees nothing before it.
        """
        time, cached = tokens.size(1), cache[0].length if cache else 0
        # SDPA's own causal mask lines up with the first key, which is wrong for several queries after a cache.
        needs_mask = positions is not None or (cached > 0 and time > 1)
        if positions is None:
            positions = torch.arange(cached, cached + time, device=tokens.device)[None]
        mask = visible_keys(positions, cached) if needs_mask else None
        rotation = rotation_at(positions, self.config.head_width, self.config.rotary_base)

        x = self.dropout(self.embedding(tokens))
        for index, block in enumerate(self.blocks):
            if self.recompute_blocks and self.training:
                x = checkpoint(block, x, rotation, mask, None, use_reentrant=False)
            else:
                x = block(x, rotation, mask, cache[index] if cache else None)
        return self.norm(x)

    def project(self, hidden: Tensor) -> Tensor:
        """hidden states (..., d_model) -> logits (..., vocab_size)"""
        return nn.functional.linear(hidden, self.head_weight[: self.vocab_size])

    def forward(self, tokens: Tensor, positions: Tensor | None = None) -> Tensor:
        return self.project(self.decode(tokens, positions))


def build_gpt(
    vocab_size: int,
    seq_len: int,
    d_model: int = 256,
    N: int = 4,
    q_head: int = 4,
    kv_head: int = 2,
    d_ff: int | None = None,
    dropout: float = 0.0,
    **options: Any,
) -> GPT:
    """A freshly initialised decoder of N blocks. `options` are further `model` settings, such as `qk_norm`."""
    shape = {"seq_len": seq_len, "d_model": d_model, "n_layers": N, "q_head": q_head, "kv_head": kv_head}
    return GPT(ModelConfig.model_validate({**shape, "d_ff": d_ff, "dropout": dropout, **options}), vocab_size)
