"""The training loss. It is plain torch, and autograd differentiates whatever you write in `loss_terms`."""

from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config import TrainingConfig
from model.auxiliary import Auxiliary
from model.interface import decode, project
from model.kernels.loss import IGNORED, chunk_tokens, chunked_cross_entropy, chunked_sum


def loss_terms(logits: Tensor, targets: Tensor, settings: TrainingConfig) -> dict[str, Tensor]:
    """Each term of the loss, with one value for each token. `logits` is (tokens, vocab_size), in fp32.

    Training minimises the sum of the terms, averaged over the tokens that have a target. Each term is logged as
    `train/NAME`. This function sees a chunk of the tokens at a time, so a term must not mix tokens.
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
    """A model and its loss as one module, since DDP and FSDP only see what passes through `forward`.

    The model is a `LanguageModel`, whose full logits never exist, or any other module that maps tokens to logits.
    """

    is_compiled = False  # whether `summed_terms` is, which allows larger chunks

    def __init__(self, model: nn.Module, smoothing: float = 0.0, settings: TrainingConfig | None = None) -> None:
        """`smoothing` is short for `settings` with only `label_smoothing` set."""
        super().__init__()
        self.model = model
        self.settings = settings or TrainingConfig(label_smoothing=smoothing)
        self.auxiliaries = [module for module in model.modules() if isinstance(module, Auxiliary)]
        self.sums: dict[str, Tensor] = {}  # each loss term and metric of the last micro-batch, over its tokens

    def forward(self, tokens: Tensor, targets: Tensor, positions: Tensor | None, scale: Tensor | None = None) -> Tensor:
        """With a `scale`, the training loss, summed over the tokens. Without, each token's plain cross-entropy.

        `tokens`, `targets` and `positions` are (batch, time). `scale` is the factor that the caller will multiply the
        loss by, which keeps fp16 gradients in range.
        """
        self.reset_auxiliaries(_token_mask(targets) if self.auxiliaries and scale is not None else None)
        outputs = decode(self.model, tokens, positions)
        vocab_size = getattr(self.model, "vocab_size", outputs.size(-1))
        chunk_size = chunk_tokens(outputs.device, vocab_size, self.is_compiled)
        if scale is None:
            return chunked_cross_entropy(self.logits, outputs, targets, chunk_size)

        loss, self.sums = chunked_sum(self.summed_terms, outputs, targets, chunk_size, list(self.parameters()), scale)
        return loss + self._auxiliary_loss(targets) if self.auxiliaries else loss

    def logits(self, outputs: Tensor) -> Tensor:
        """A chunk of the model's outputs (tokens, ...) -> its logits (tokens, vocab_size), in at least fp32."""
        logits = project(self.model, outputs)
        return logits.to(torch.promote_types(logits.dtype, torch.float32))

    def summed_terms(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Each of `loss_terms` for one chunk, summed over the tokens that have a target."""
        has_target = targets != IGNORED
        terms = loss_terms(self.logits(outputs), targets.clamp(min=0), self.settings)
        return {name: torch.where(has_target, term, 0.0).sum() for name, term in terms.items()}

    def reset_auxiliaries(self, token_mask: Tensor | None) -> None:
        """Tell the layers which inputs of the next micro-batch are tokens, or with None that training has paused."""
        for auxiliary in self.auxiliaries:
            auxiliary.reset(token_mask)

    def _auxiliary_loss(self, targets: Tensor) -> Tensor:
        """What the layers added. Their values are means, so each counts once for every token with a target."""
        count = (targets != IGNORED).sum()
        losses, metrics = defaultdict(list), defaultdict(list)
        for auxiliary in self.auxiliaries:
            for name, value in auxiliary.losses.items():
                losses[name].append(value)
            for name, value in auxiliary.metrics.items():
                metrics[name].append(value)
            auxiliary.reset(auxiliary.token_mask)  # a recomputed block must find what it found the first time
        totals = {name: torch.stack(values).sum() * count for name, values in losses.items()}
        self.sums |= {name: total.detach() for name, total in totals.items()}
        self.sums |= {name: torch.stack(values).mean() * count for name, values in metrics.items()}
        return sum(totals.values(), count.new_zeros(()))


def _token_mask(targets: Tensor) -> Tensor:
    """Padding is what follows a sequence's last target. A prompt has no targets either, but comes before one."""
    targets_from_here = (targets != IGNORED).flip(1).cumsum(1).flip(1)
    mask = targets_from_here > 0
    mask[0, :1].fill_(True)  # so that a mean exists even in a micro-batch that is all padding, which weighs nothing
    return mask
