"""Tokens to rows, and rows to batches. A row has up to `seq_len + 1` tokens: the inputs, and one more target."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from data.encoding import FIRST, SCORED
from data.shuffling import Group
from model import IGNORED

EncodedGroups = Iterable[tuple[Group, np.ndarray]]
NOTHING = np.zeros((2, 0), np.int32)


class Row(NamedTuple):
    encoded: np.ndarray
    group: Group  # the next row starts in this group,
    offset: int  # at this token
    epochs: float  # how many have passed by then


def row_before(encoded: np.ndarray, group: Group, offset: int, group_length: int) -> Row:
    before, after = group.epochs
    share = offset / (group_length - 1)
    return Row(encoded, group, offset, after if share >= 1 else before + (after - before) * share)


def text_rows(groups: EncodedGroups, seq_len: int, offset: int = 0) -> Iterator[Row]:
    """Documents run on from row to row, and a row's last target is the next row's first input."""
    carried = NOTHING
    for group, encoded in groups:
        length = encoded.shape[1]
        while (end := offset + seq_len + 1 - carried.shape[1]) <= length:
            yield row_before(np.hstack((carried, encoded[:, offset:end])), group, end - 1, length)
            carried, offset = NOTHING, end - 1
        carried, offset = np.hstack((carried, encoded[:, offset:])), 0
    if carried.shape[1] > 1:
        yield row_before(carried, group, length - 1, length)


def chat_rows(groups: EncodedGroups, seq_len: int, offset: int = 0) -> Iterator[Row]:
    """Conversations stay whole: one that does not fit begins the next row."""
    row = NOTHING
    for group, encoded in groups:
        length = encoded.shape[1]
        starts = offset + np.flatnonzero(encoded[1, offset:] & FIRST)
        for start, end in pairwise([*starts.tolist(), length]):
            if row.shape[1] + end - start > seq_len + 1:
                yield row_before(row, group, start, length)
                row = NOTHING
            row = np.hstack((row, encoded[:, start:end]))
        offset = 0
    if row.size:
        yield row_before(row, group, length, length)


@dataclass(frozen=True)
class Batch:
    """Each tensor is (rows, seq_len). `positions` is None where documents may attend to each other."""

    tokens: Tensor
    targets: Tensor
    positions: Tensor | None

    def to(self, device: torch.device) -> "Batch":
        def move(tensor: Tensor) -> Tensor:
            # From pinned memory, the copy runs while the host goes on.
            return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)

        return Batch(move(self.tokens), move(self.targets), None if self.positions is None else move(self.positions))

    def rows(self, start: int, count: int, padded_to: int) -> "Batch":
        """Some of the rows, filled up with unscored ones so that every pass has the same shape."""

        def take(tensor: Tensor, filler: int) -> Tensor:
            taken = tensor[start : start + count]
            return torch.cat((taken, tensor.new_full((padded_to - len(taken), tensor.size(1)), filler)))

        positions = None if self.positions is None else take(self.positions, 0)
        return Batch(take(self.tokens, 0), take(self.targets, IGNORED), positions)


def collate(rows: Sequence[np.ndarray], seq_len: int, isolate_documents: bool) -> Batch:
    packed = np.zeros((2, len(rows), seq_len + 1), np.int64)
    for index, row in enumerate(rows):
        packed[:, index, : row.shape[1]] = row
    ids, scored, first = packed[0], packed[1] & SCORED > 0, packed[1] & FIRST > 0
    positions = None
    if isolate_documents:
        scored &= ~first  # nothing that it may see could predict a document's first token
        columns = np.arange(seq_len)
        positions = torch.from_numpy(columns - np.maximum.accumulate(first[:, :-1] * columns, axis=1))
    targets = np.where(scored[:, 1:], ids[:, 1:], IGNORED)
    return Batch(torch.from_numpy(ids[:, :-1].copy()), torch.from_numpy(targets), positions)
