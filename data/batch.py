"""Tokens to rows, and rows to batches.

A row is an int32 array of shape (3, length). Each column is an input, its target, and whether it starts a document.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from model import IGNORED
from model.precision import to_device


@dataclass(frozen=True)
class Batch:
    """Tensors of shape (batch, seq_len). `positions` is None where documents may attend to each other."""

    tokens: Tensor
    targets: Tensor
    positions: Tensor | None

    def to(self, device: torch.device) -> "Batch":
        """Return a copy on `device`."""
        positions = None if self.positions is None else to_device(self.positions, device)
        return Batch(to_device(self.tokens, device), to_device(self.targets, device), positions)

    def rows(self, start: int, count: int, padded_to: int) -> "Batch":
        """Return `count` rows from `start` on, padded with ignored ones so that all micro-batches have one shape."""

        def take(tensor: Tensor, filler: int) -> Tensor:
            taken = tensor[start : start + count]
            return torch.cat((taken, tensor.new_full((padded_to - len(taken), tensor.size(1)), filler)))

        positions = None if self.positions is None else take(self.positions, 0)
        return Batch(take(self.tokens, 0), take(self.targets, IGNORED), positions)


def pack_whole(row: np.ndarray, lengths: np.ndarray, seq_len: int, first: int) -> Iterator[tuple[np.ndarray, int, int]]:
    """Cut a long row between documents, from the `first` on. Yield each row with the range of its documents."""
    edges = np.cumsum([0, *lengths])
    while first < len(lengths):
        end = int(np.searchsorted(edges, edges[first] + seq_len + 1, side="right")) - 1
        yield row[:, edges[first] : edges[end] - 1], first, end
        first = end


def collate(rows: Sequence[np.ndarray], seq_len: int, isolate_documents: bool) -> Batch:
    """Pad rows to `seq_len`, and stack them."""
    tokens = np.zeros((len(rows), seq_len), np.int64)
    targets = np.full((len(rows), seq_len), IGNORED, np.int64)
    is_start = np.zeros((len(rows), seq_len), bool)
    for index, row in enumerate(rows):
        length = row.shape[1]
        tokens[index, :length], targets[index, :length], is_start[index, :length] = row
    positions = None
    if isolate_documents:
        columns = np.arange(seq_len)
        positions = torch.from_numpy(columns - np.maximum.accumulate(is_start * columns, axis=1))
    return Batch(torch.from_numpy(tokens), torch.from_numpy(targets), positions)
