"""GRPO's loss. Each sample is learned from once, by the weights that drew it, so it needs no ratio and no clipping."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from data import Batch
from finetuning.grpo.rollouts import Group
from model import IGNORED, Objective


def advantages_of(rewards: Sequence[float]) -> list[float]:
    """By how many standard deviations each reward of a group is above the group's mean. They must not all be equal."""
    values = torch.tensor(rewards, dtype=torch.float64)
    return ((values - values.mean()) / values.std()).tolist()


class PolicyLoss(Objective):
    """The mean, over all sampled tokens of a step, of -advantage * log p(token).

    A target here is not an id, but an index into `sampled` and `advantages`. That way a batch is dealt out to ranks,
    micro-batches and chunks just as in pretraining.
    """

    temperature = 1.0
    vocab_size: int | None = None  # the tokenizer's, since ids beyond it are never sampled
    sampled = torch.zeros(1, dtype=torch.long)
    advantages = torch.zeros(1)

    def summed_terms(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """The loss of one chunk, summed over its sampled tokens."""
        index = targets.clamp(min=0)
        logits = self.logits(outputs)[:, : self.vocab_size] / self.temperature  # the distribution that was sampled
        log_probs = -F.cross_entropy(logits, self.sampled[index], reduction="none")
        return {"loss": torch.where(targets != IGNORED, -self.advantages[index] * log_probs, 0.0).sum()}

    def load(self, groups: Sequence[Group], device: torch.device) -> Batch:
        """The batch for these groups, with one reply to a row. At least one group must have different rewards."""
        tokens, targets, advantages = [], [], []
        sampled: list[int] = []
        for group in groups:
            if not group.has_signal:  # its advantages are 0, so it need not be computed
                continue
            for reply, advantage in zip(group.replies, advantages_of(group.rewards), strict=True):
                indices = range(len(sampled), len(sampled) + len(reply.ids))
                tokens.append(torch.tensor(group.prompt + reply.ids[:-1]))
                targets.append(torch.tensor([IGNORED] * (len(group.prompt) - 1) + list(indices)))
                sampled += reply.ids
                advantages += [advantage] * len(reply.ids)
        # The step divides by the batch's targets, but the groups that were left out count in the mean too.
        computed = len(sampled) / sum(len(reply.ids) for group in groups for reply in group.replies)
        self.sampled = torch.tensor(sampled, device=device)
        self.advantages = torch.tensor(advantages, device=device) * computed
        return Batch(pad_sequence(tokens, True), pad_sequence(targets, True, IGNORED), None)
