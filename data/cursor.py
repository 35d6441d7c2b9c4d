"""The place in a corpus, and the last shuffle, of packed rows, which spreads a long document over many steps."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np

from data.corpus import Tally
from data.encoding import TRUNCATED
from data.packing import Row
from data.shuffling import WindowStart, permutation

BLOCK_TOKENS = 2**22  # rows shuffled together. Stored cursors count blocks, so another size is another format.


@dataclass(frozen=True)
class Cursor:
    # The current block starts in this window, in this group, at this token; and has given this many rows.
    window: WindowStart = field(default_factory=WindowStart)
    group: int = 0
    offset: int = 0
    row: int = 0
    # What has been counted so far.
    epochs: float = 0.0
    tokens: int = 0  # since the mixture's weights were set
    truncated: int = 0
    bad: int = 0  # in one epoch, like `repaired`
    repaired: int = 0

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        window = WindowStart(**stored["window"] | {"tally": Tally(**stored["window"]["tally"])})
        return replace(cls(**stored), window=window)


def shuffled_rows(rows: Iterator[Row], cursor: Cursor, seq_len: int, seed: int) -> Iterator[tuple[np.ndarray, Cursor]]:
    """Each row, with the cursor that resumes after it. `rows` begins at the cursor's block."""
    while block := take_block(rows, max(1, BLOCK_TOKENS // seq_len), int(cursor.epochs)):
        window, last = cursor.window, block[-1]
        order = permutation(len(block), seed, window.epoch, window.part, window.record, cursor.group, cursor.offset)
        bad = max(cursor.bad, *(row.group.tally.bad for row in block))
        repaired = max(cursor.repaired, *(row.group.tally.repaired for row in block))
        for index in range(min(cursor.row, len(block) - 1), len(block)):
            encoded = block[order[index]].encoded
            cursor = replace(
                cursor,
                row=index + 1,
                epochs=block[index].epochs,
                tokens=cursor.tokens + encoded.shape[1] - 1,
                truncated=cursor.truncated + int(np.count_nonzero(encoded[1] & TRUNCATED)),
                bad=bad,
                repaired=repaired,
            )
            if cursor.row == len(block):
                cursor = replace(cursor, window=last.group.window, group=last.group.index, offset=last.offset, row=0)
            yield encoded, cursor


def take_block(rows: Iterator[Row], count: int, epoch: int) -> list[Row]:
    """Up to `count` rows, and none beyond the end of the epoch."""
    block = []
    for row in rows:
        block.append(row)
        if len(block) == count or row.epochs >= epoch + 1:
            break
    return block
