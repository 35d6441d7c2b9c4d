"""GRPO's loss. Each sample is learned from once, by the weights that drew it, so it needs no ratio and no clipping."""

import math
from statistics import fmean, stdev
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from data import Batch
from generation import Reply
from model import IGNORED, Objective
from model.interface import HeadLoss, decode


class Group(NamedTuple):
    """The replies to one question, and their rewards."""

    prompt: list[int]
    replies: list[Reply]
    rewards: list[float]

    @property
    def has_signal(self) -> bool:
        """Whether one reply is better than another by more than rounding, which the advantages would magnify."""
        return not math.isclose(min(self.rewards), max(self.rewards), rel_tol=1e-6, abs_tol=1e-7)


class PolicyLoss(Objective):
    """The mean, over all sampled tokens of a step, of -advantage * log p(token).

    A target here is an index into `sampled` and `advantages`, so that a batch is dealt out as in pretraining.
    """

    def prepare(self, temperature: float, vocab_size: int, device: torch.device) -> None:
        """Set the distribution that is sampled. Until `load`, every target is the blank one of a trial step."""
        self.temperature = temperature
        self.vocab_size = vocab_size  # the tokenizer's, since ids beyond it are never sampled
        self.sampled = torch.zeros(vocab_size, dtype=torch.long, device=device)
        self.advantages = torch.zeros(vocab_size, device=device)

    def terms(self, tokens: Tensor, targets: Tensor, positions: Tensor | None, loss: HeadLoss) -> dict[str, Tensor]:
        """Leave out a model's own terms, which would take the targets for ids."""
        return loss(decode(self.model, tokens, positions), targets)

    def summed_terms(self, hidden: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Return the loss of one chunk, summed over its sampled tokens."""
        index = targets.clamp(min=0)
        logits = self.logits(hidden)[:, : self.vocab_size] / self.temperature
        losses = self.advantages[index] * F.cross_entropy(logits, self.sampled[index], reduction="none")
        return {"loss": torch.where(targets != IGNORED, losses, 0.0).sum()}

    def load(self, groups: list[Group]) -> Batch:
        """Return a batch with a row for each reply of the groups that have a signal. The others' advantages are 0."""
        tokens = []
        targets = []
        sampled: list[int] = []
        advantages = []
        for group in (group for group in groups if group.has_signal):
            for reply, reward in zip(group.replies, group.rewards, strict=True):
                indices = range(len(sampled), len(sampled) + len(reply.ids))
                tokens.append(torch.tensor(group.prompt + reply.ids[:-1]))
                targets.append(torch.tensor([IGNORED] * (len(group.prompt) - 1) + list(indices)))
                sampled += reply.ids
                advantages += [(reward - fmean(group.rewards)) / stdev(group.rewards)] * len(reply.ids)
        # The step divides by the batch's targets, but the groups that were left out count in the mean too.
        computed = len(sampled) / sum(len(reply.ids) for group in groups for reply in group.replies)
        self.sampled = self.sampled.new_tensor(sampled)
        self.advantages = self.advantages.new_tensor(advantages) * computed
        return Batch(pad_sequence(tokens, True), pad_sequence(targets, True, IGNORED), None)
