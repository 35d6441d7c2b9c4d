"""A softmax over each token's own target and a sample of the vocabulary, which all tokens of a step share.

The idea is from modded-nanogpt's record 92. The sample is a priority sample (Duffield et al. 2007): it has a fixed
size, favours the batch's frequent targets, and gives an unbiased estimate of any sum over the vocabulary.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

PRIOR_COUNT = 0.5  # is added to each entry's count, so that those which the batch lacks are drawn too


class SoftmaxSample(NamedTuple):
    """Distinct entries of the vocabulary, and the logarithm of how many entries each one stands for."""

    entries: Tensor
    log_weights: Tensor


def draw_sample(targets: Tensor, vocab_size: int, size: int, seed: int, step: int) -> SoftmaxSample:
    """A step's sample of `size` entries, fewer than `vocab_size`, from the targets of all ranks, on the host."""
    counts = np.bincount(targets[targets >= 0].numpy(), minlength=vocab_size) + PRIOR_COUNT
    priorities = counts / (1 - np.random.default_rng([seed % 2**64, step, size]).random(vocab_size))
    order = np.argpartition(-priorities, size)
    entries = np.sort(order[:size])
    chances = np.minimum(counts[entries] / priorities[order[size]], 1.0)
    return SoftmaxSample(torch.from_numpy(entries), torch.from_numpy(-np.log(chances)).float())


def sampled_cross_entropy(
    hidden: Tensor, target_rows: Tensor, targets: Tensor, sample_rows: Tensor, sample: SoftmaxSample
) -> Tensor:
    """An estimate of each token's loss. The rows are the head's, for the targets (tokens,) and for the sample."""
    target_logits = (hidden * target_rows).sum(dim=-1)
    logits = F.linear(hidden, sample_rows) + sample.log_weights  # (tokens, sample), in at least fp32
    others = logits.masked_fill(sample.entries == targets[:, None], torch.finfo(logits.dtype).min)
    return F.softplus(others.logsumexp(dim=-1) - target_logits)
