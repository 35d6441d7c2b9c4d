"""Tables that add parameters but almost no arithmetic, since a token only looks up one row of each."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config.model import ModelConfig
from model.cache import LayerCache
from model.speedrun.convolution import look_back

HASH_FACTORS, HASH_PRIME = (1_327_217_885, 889_516_853), 2**31 - 1  # stored tables depend on these
SIGN_PATTERNS = 4096
MOST_ROWS_PER_TOKEN = 32
TEXT_TOKENS_PER_ROW = 16  # with more rows than that, a table learns repeated text by heart
MEMORY_SHARE = 1 / 8


def choose_rows_per_token(config: ModelConfig, vocab_size: int, epoch_tokens: int | None, memory: int) -> int:
    """Return the `bigram_rows_per_token` that suits so much text, and a device with so many bytes of memory."""
    rows = MEMORY_SHARE * memory / (4 * config.d_model)
    if epoch_tokens:
        rows = min(rows, epoch_tokens / TEXT_TOKENS_PER_ROW)
    # A power of two, so that similar machines choose alike.
    return min(MOST_ROWS_PER_TOKEN, 2 ** int(math.log2(max(1, rows / vocab_size))))


class BigramTable(nn.Module):
    """An embedding of each token together with the one before, hashed into a table. It is from modded-nanogpt."""

    optimizer_role = "rows"  # see training/rows.py
    signs: Tensor | None

    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        super().__init__()
        rows = (config.bigram_rows_per_token or MOST_ROWS_PER_TOKEN) * vocab_size
        self.weight = nn.Parameter(torch.zeros(rows, config.d_model))
        # Bigrams that share a row multiply it by different signs, which makes their vectors nearly orthogonal.
        bits = torch.randint(2, (SIGN_PATTERNS, config.d_model), generator=torch.Generator().manual_seed(0))
        self.register_buffer("signs", (2 * bits - 1).to(torch.int8) if config.has("bigram_signs") else None)

    def forward(self, tokens: Tensor, positions: Tensor, cache: LayerCache | None) -> Tensor:
        """tokens (batch, time) -> (batch, time, d_model)"""
        hashes = _hash_bigrams(tokens, positions, cache)
        rows = hashes % len(self.weight)
        if torch.is_grad_enabled() and self.weight.grad is not None and self.weight.grad.is_sparse:
            vectors = F.embedding(rows, self.weight.detach()).requires_grad_()
            vectors.register_hook(partial(self._add_to_sparse_gradient, rows.flatten()))
        else:
            vectors = F.embedding(rows, self.weight)
        if self.signs is None:
            return vectors
        return vectors * F.embedding(hashes // len(self.weight) % SIGN_PATTERNS, self.signs)

    def rows_of(self, tokens: Tensor, positions: Tensor | None) -> Tensor:
        """Return the row that each token looks up, (batch, time)."""
        if positions is None:
            positions = torch.arange(tokens.size(1))[None]
        return _hash_bigrams(tokens, positions, None) % len(self.weight)

    def _add_to_sparse_gradient(self, rows: Tensor, gradient: Tensor) -> None:
        """Add to the rows that the sparse gradient has. Any other row was looked up by padding."""
        assert self.weight.grad is not None
        selected = self.weight.grad._indices()[0]  # sorted
        places = torch.searchsorted(selected, rows).clamp(max=len(selected) - 1)
        is_selected = selected[places] == rows
        self.weight.grad._values().index_add_(0, places, gradient.flatten(0, 1) * is_selected[:, None])


def _hash_bigrams(tokens: Tensor, positions: Tensor, cache: LayerCache | None) -> Tensor:
    ids = tokens[..., None].long() + 1  # so that 0 can mean "no token"
    (previous,) = look_back(ids, 1, positions, cache, "bigram")
    return (ids * HASH_FACTORS[0] + previous * HASH_FACTORS[1])[..., 0] % HASH_PRIME


class ValueEmbeddings(nn.Module):
    """For the last block and every second one before it, an embedding to add to the values. From modded-nanogpt."""

    optimizer_role = "embedding"

    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        super().__init__()
        self.n_layers = config.n_layers
        self.layers = range(config.n_layers - 1, -1, -2)
        # One table for all of them, since a lookup's backward pass launches many kernels.
        width = len(self.layers) * config.kv_head * config.head_width
        self.weight = nn.Parameter(torch.randn(vocab_size, width) * 0.15)

    def forward(self, tokens: Tensor) -> list[Tensor | None]:
        """tokens (batch, time) -> for each block, (batch, time, kv_head * head_dim) or None"""
        parts = F.embedding(tokens, self.weight).chunk(len(self.layers), dim=-1)
        by_layer = dict(zip(self.layers, parts, strict=True))
        return [by_layer.get(layer) for layer in range(self.n_layers)]
