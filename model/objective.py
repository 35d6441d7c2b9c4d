"""The training loss. It is plain torch, and autograd differentiates whatever you write in `loss_terms`."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config import TrainingConfig
from model.auxiliary import Auxiliary, stack_by_name, token_mask
from model.gpt import GPT
from model.interface import HeadLoss, LanguageModel, decode, project
from model.kernels.loss import IGNORED, chunk_tokens, chunked_sum
from model.sampled_softmax import SoftmaxSample, sampled_cross_entropy


def loss_terms(logits: Tensor, targets: Tensor, settings: TrainingConfig) -> dict[str, Tensor]:
    """Each term of the head's loss, with one value for each token. `logits` is (tokens, vocab_size), in fp32.

    This function sees a chunk of the tokens at a time, so a term must not mix tokens.
    """
    log_normaliser = logits.logsumexp(dim=-1)
    target_logit = -F.nll_loss(logits, targets, reduction="none")  # `gather`'s backward would copy all the logits
    if settings.label_smoothing:
        target_logit = target_logit.lerp(logits.mean(dim=-1), settings.label_smoothing)
    terms = {"loss": log_normaliser - target_logit}  # F.cross_entropy, in a form that compiles to faster code
    if settings.z_loss:
        terms["z_loss"] = settings.z_loss * log_normaliser.square()
    return terms


class Objective(nn.Module):
    """A model and its loss as one module, since DDP and FSDP only see what passes through `forward`."""

    is_compiled = False  # whether `summed_terms` is, which allows larger chunks

    def __init__(self, model: nn.Module, settings: TrainingConfig | None = None) -> None:
        super().__init__()
        self.model: Any = model
        self.settings = settings or TrainingConfig()
        self.auxiliaries = [module for module in model.modules() if isinstance(module, Auxiliary)]
        self.sums: dict[str, Tensor] = {}  # each loss term and metric of the last micro-batch, over its tokens

    def forward(
        self,
        tokens: Tensor,
        targets: Tensor,
        positions: Tensor | None,
        scale: Tensor | None = None,
        sample: SoftmaxSample | None = None,
    ) -> Tensor:
        """Return the training loss, summed over the tokens. The caller must multiply it by `scale`.

        Without a `scale`, return each token's plain cross-entropy, (batch, time).
        """
        mask = token_mask(targets) if self.auxiliaries and scale is not None else None
        self.reset_auxiliaries(mask)
        if scale is None:
            return self._cross_entropy(decode(self.model, tokens, positions), targets)
        terms = self.terms(tokens, targets, positions, partial(self.head_loss, scale=scale, sample=sample))
        losses = list(terms.values())
        self.sums = {name: term.detach() for name, term in terms.items()}
        if self.auxiliaries:
            count = (targets != IGNORED).sum()  # a layer reports a mean, which counts once for each target
            for name, values in stack_by_name([each.losses for each in self.auxiliaries]).items():
                losses.append(values.sum() * count)
                self.sums[name] = losses[-1].detach()
            for name, values in stack_by_name([each.metrics for each in self.auxiliaries]).items():
                self.sums[name] = values.mean() * count
            self.reset_auxiliaries(mask)  # a recomputed block must find what it found the first time
        return sum(losses[1:], losses[0])

    def terms(self, tokens: Tensor, targets: Tensor, positions: Tensor | None, loss: HeadLoss) -> dict[str, Tensor]:
        """The model's own loss terms. A module that only maps tokens to logits gets those of `loss_terms`."""
        if isinstance(self.model, LanguageModel):
            return self.model.loss(tokens, targets, positions, loss)
        return loss(decode(self.model, tokens, positions), targets)

    def head_loss(
        self, hidden: Tensor, targets: Tensor, may_sample: bool = False, *, scale: Tensor, sample: SoftmaxSample | None
    ) -> dict[str, Tensor]:
        """The `loss_terms` of `project(hidden)`, each summed over the targets that are not `IGNORED`.

        Only a call with `may_sample` gets the sampled softmax. The terms of one call must share one weight.
        """
        if sample is None or not may_sample:
            chunk_size = self._chunk_size(hidden)
            return chunked_sum(self.summed_terms, [hidden], targets, list(self.parameters()), chunk_size, scale)
        # One lookup, outside the compiled code, which would add up its gradients in no fixed order.
        rows = self.model.head_weight.index_select(0, torch.cat((sample.entries, targets.flatten().clamp(min=0))))
        sample_rows, target_rows = rows.split([len(sample.entries), targets.numel()])
        terms_of = partial(self.sampled_terms, sample, sample_rows)
        weights = [sample_rows if each is self.model.head_weight else each for each in self.parameters()]
        chunk_size = chunk_tokens(hidden.device, len(sample.entries), self.is_compiled)
        return chunked_sum(terms_of, [hidden, target_rows], targets, weights, chunk_size, scale)

    def summed_terms(self, hidden: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Each of `loss_terms`, summed over one chunk of tokens."""
        head_input = self.model.head_input(hidden) if isinstance(self.model, GPT) else hidden
        return self._sum(loss_terms(self.logits(head_input), targets.clamp(min=0), self.settings), hidden, targets)

    def sampled_terms(
        self, sample: SoftmaxSample, sample_rows: Tensor, hidden: Tensor, target_rows: Tensor, targets: Tensor
    ) -> dict[str, Tensor]:
        """The sampled softmax's estimate of the cross-entropy, summed over one chunk of tokens."""
        losses = sampled_cross_entropy(self.model.head_input(hidden), target_rows, targets, sample_rows, sample)
        return self._sum({"loss": losses}, hidden, targets)

    def logits(self, hidden: Tensor) -> Tensor:
        """hidden states (tokens, width) -> logits (tokens, vocab_size), in at least fp32"""
        logits = project(self.model, hidden)
        return logits.to(torch.promote_types(logits.dtype, torch.float32))

    def reset_auxiliaries(self, mask: Tensor | None) -> None:
        """Give each `Auxiliary` the next micro-batch's token mask. None stops the recording."""
        for auxiliary in self.auxiliaries:
            auxiliary.reset(mask)

    def _sum(self, terms: dict[str, Tensor], hidden: Tensor, targets: Tensor) -> dict[str, Tensor]:
        if isinstance(self.model, GPT):
            terms["loss"] = self.model.mix_loss(terms["loss"], hidden, targets)
        return {name: torch.where(targets != IGNORED, term, 0.0).sum() for name, term in terms.items()}

    @torch.no_grad()
    def _cross_entropy(self, hidden: Tensor, targets: Tensor) -> Tensor:
        size = self._chunk_size(hidden)
        chunks = zip(hidden.flatten(0, -2).split(size), targets.flatten().split(size), strict=True)
        losses = [F.cross_entropy(self.logits(chunk), expected, reduction="none") for chunk, expected in chunks]
        return torch.cat(losses).view_as(targets)

    def _chunk_size(self, hidden: Tensor) -> int:
        return chunk_tokens(hidden.device, getattr(self.model, "vocab_size", hidden.size(-1)), self.is_compiled)
