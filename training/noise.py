"""Noise on the input tokens, which keeps a model from learning repeated text by heart."""

import numpy as np
import torch

from data import Batch


def with_noise(batch: Batch, fraction: float, vocab_size: int, seed: int, step: int) -> Batch:
    """Replace this fraction of the batch's inputs by random tokens. The targets stay as they are.

    `batch` is that of all ranks, so a sequence's noise does not depend on the rank or the micro-batch that gets it.
    """
    if not fraction:
        return batch
    random = np.random.RandomState([*divmod(seed, 2**32), step])  # numpy promises never to change its numbers
    is_replaced = torch.from_numpy(random.random_sample(batch.tokens.shape) < fraction)
    replacements = torch.from_numpy(random.randint(vocab_size, size=int(is_replaced.sum()), dtype=np.int64))
    return Batch(batch.tokens.masked_scatter(is_replaced, replacements), batch.targets, batch.positions)
