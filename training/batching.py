"""What a step does to its batch on the host: add noise, cut the rows shorter, and deal them out to the ranks."""

import math

import numpy as np
import torch

from data import Batch
from launch import World


def with_noise(batch: Batch, fraction: float, vocab_size: int, seed: int, step: int) -> Batch:
    """Replace this fraction of the inputs by random tokens, against memorisation."""
    if not fraction:
        return batch
    random = np.random.RandomState([*divmod(seed, 2**32), step])  # numpy promises never to change its numbers
    is_replaced = torch.from_numpy(random.random_sample(batch.tokens.shape) < fraction)
    replacements = torch.from_numpy(random.randint(vocab_size, size=int(is_replaced.sum()), dtype=np.int64))
    return Batch(batch.tokens.masked_scatter(is_replaced, replacements), batch.targets, batch.positions)


def cut_rows(batch: Batch, cuts: int) -> Batch:
    """Cut each row into `cuts` shorter ones."""
    length = batch.tokens.size(1) // cuts
    positions = None if batch.positions is None else batch.positions.reshape(-1, length).minimum(torch.arange(length))
    return Batch(batch.tokens.reshape(-1, length), batch.targets.reshape(-1, length), positions)


def deal_out(batch: Batch, most_rows: int, world: World) -> list[Batch]:
    """Return this rank's micro-batches. They are padded to the same shape and number on every rank."""
    rows = len(batch.tokens)
    count = math.ceil(rows / world.size / most_rows)
    size = math.ceil(rows / world.size / count)
    start = rows * world.rank // world.size
    end = rows * (world.rank + 1) // world.size
    firsts = range(start, start + count * size, size)
    return [batch.rows(first, max(0, min(size, end - first)), size) for first in firsts]
