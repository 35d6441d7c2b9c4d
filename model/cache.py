"""The key-value cache that makes generation linear in the length of the output."""

import torch
from torch import Tensor


class LayerCache:
    """One block's keys and values, each (batch, kv_head, capacity, head_dim)."""

    keys: Tensor
    values: Tensor

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0  # of the keys and values
        self.tokens_seen = 0  # before the current call of `decode`, also in a layer that stores no keys
        self.state: dict[str, Tensor] = {}  # whatever else a layer must remember, by name, each (batch, ...)

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store the new positions, and return all so far. All are (batch, kv_head, time, head_dim)."""
        batch, heads, time, head_dim = keys.shape
        start = self.length
        end = start + time
        if end > self.capacity:
            raise ValueError(f"The cache holds {self.capacity} positions, not {end}.")
        if start == 0:  # only now is the type known, which autocast decides
            self.keys = keys.new_empty(batch, heads, self.capacity, head_dim)
            self.values = values.new_empty(batch, heads, self.capacity, values.size(3))
        self.keys[:, :, start:end] = keys
        self.values[:, :, start:end] = values
        self.length = end
        return self.keys[:, :, :end], self.values[:, :, :end]

    def select(self, rows: Tensor) -> None:
        """Go on with these sequences of the batch, in this order. One that is named twice is copied."""
        self.state = {name: value[rows] for name, value in self.state.items()}
        if self.length:
            self.keys = self._select(self.keys, rows)
            self.values = self._select(self.values, rows)

    def _select(self, stored: Tensor, rows: Tensor) -> Tensor:
        if len(rows) > len(stored):
            return stored[rows]
        # In place, so that the end of one sequence does not cost a copy of all the others.
        (moved,) = (rows != torch.arange(len(rows), device=rows.device)).nonzero(as_tuple=True)
        stored[moved, :, : self.length] = stored[rows[moved], :, : self.length]
        return stored[: len(rows)]
