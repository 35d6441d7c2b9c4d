"""Tables that add parameters but almost no arithmetic, since a token only looks up one row of each."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config.model import ModelConfig
from model.cache import LayerCache
from model.precision import to_device
from model.speedrun.convolution import look_back

HASH_FACTORS, HASH_PRIME = (1_327_217_885, 889_516_853), 2**31 - 1  # stored tables depend on these
SIGN_PATTERNS = 4096
MOST_ROWS_PER_TOKEN = 32
TEXT_TOKENS_PER_ROW = 16  # with more rows than that, a table learns repeated text by heart
MEMORY_SHARE = 1 / 8
BETA, EPSILON = 0.95, 1e-10


def choose_rows_per_token(config: ModelConfig, vocab_size: int, epoch_tokens: int | None, memory: int) -> int:
    """Return the `bigram_rows_per_token` that suits an epoch's tokens and a device's bytes of memory."""
    rows = MEMORY_SHARE * memory / (4 * config.d_model)
    if epoch_tokens:
        rows = min(rows, epoch_tokens / TEXT_TOKENS_PER_ROW)
    # A power of two, so that similar machines choose alike.
    return min(MOST_ROWS_PER_TOKEN, 2 ** int(math.log2(max(1, rows / vocab_size))))


class BigramTable(nn.Module):
    """An embedding of each token together with the one before, hashed into a table. It is from modded-nanogpt."""

    optimizer_role = "rows"  # which is `RowAdam`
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


class RowAdam(torch.optim.Optimizer):
    """Adam without momentum that moves only the rows which a step looks up, as in modded-nanogpt's record 92."""

    _step_supports_amp_scaling = True  # as in `MuonAdamW`
    found_inf: Tensor | float = 0.0

    def __init__(self, table: BigramTable, lr: float, weight_decay: float) -> None:
        super().__init__([table.weight], {"lr": lr, "weight_decay": weight_decay})
        self.table = table
        self.weight: Any = table.weight
        self.moments = table.weight.new_zeros(len(table.weight), 2)  # (second moment, bias correction)
        self.row_count = 0  # of this step's gradient, without its padding

    def select_rows(self, tokens: Tensor, positions: Tensor | None) -> None:
        """Give the table a sparse zero gradient for the rows that the batch of all ranks looks up.

        The host finds them, so it need not wait for the device. The last row is repeated, so that the shape is fixed.
        """
        weight = self.weight
        rows = self.table.rows_of(tokens, positions).unique()
        self.row_count = len(rows)
        rows = F.pad(rows, (0, min(tokens.numel(), len(weight)) - len(rows)), value=int(rows[-1]))
        rows = to_device(rows, weight.device)
        zeros = weight.new_zeros(len(rows), weight.size(1))
        weight.grad = torch.sparse_coo_tensor(rows[None], zeros, weight.shape, check_invariants=False)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update the rows whose gradient is not 0, unless `found_inf` cancels the step."""
        (group,) = self.param_groups
        weight = self.weight
        rows = weight.grad._indices()[0]
        gradient = weight.grad._values()  # (rows, width)
        applies = 1 - self.found_inf
        square = gradient.norm(dim=1, keepdim=True).square() / gradient.size(1)
        moves = square * applies > 0

        moments = self.moments[rows]
        change = torch.where(moves, (1 - BETA) * (F.pad(square, (0, 1), value=1.0) - moments), 0.0)
        self.moments.index_add_(0, rows, change)
        mean_square, bias = (moments + change).split(1, dim=1)
        update = torch.where(moves, gradient, 0.0).div_((mean_square / bias.clamp(min=EPSILON)).sqrt() + EPSILON)
        if group["weight_decay"]:  # for repeated data, where it is the rarely seen rows that must fade
            weight.mul_(1 - applies * group["lr"] * group["weight_decay"])
        weight.index_add_(0, rows, update, alpha=-group["lr"])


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
