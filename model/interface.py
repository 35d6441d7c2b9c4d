"""What training, scoring and generation need from a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from config.model import ModelConfig

HeadLoss = Callable[..., dict[str, Tensor]]  # see `Objective.head_loss`


class LanguageModel(nn.Module, ABC):
    """A model in two halves, `decode` and `project`, so that the logits of a whole batch need never exist."""

    config: ModelConfig
    vocab_size: int
    trained_context: int  # the longest context it was trained at, set on loading
    is_chat = False  # whether it was trained on conversations
    causal = True  # a model that is meant to see later tokens says so here, or the self-check refuses it
    cache_is_exact = True  # the self-check clears this if `decode` gives other results with a cache
    lengths_vary = False  # whether `decode` cuts a batch into sequences of lengths that change from step to step
    recompute_blocks = False  # activation checkpointing
    tokenizer: Any = None  # set on loading, or by a `Trainer`

    def forward(self, tokens: Tensor, positions: Tensor | None = None) -> Tensor:
        """tokens (batch, time) -> logits (batch, time, vocab_size)"""
        return self.project(self.decode(tokens, positions))

    def loss(self, tokens: Tensor, targets: Tensor, positions: Tensor | None, head_loss: HeadLoss) -> dict[str, Tensor]:
        """The terms that training minimises, each summed over the tokens and logged as `train/NAME`.

        `head_loss(hidden, targets)` gives the terms for predicting any targets from any hidden states.
        """
        hidden = self.decode(tokens, positions)
        return head_loss(hidden, targets, may_sample=True)

    @abstractmethod
    def decode(self, tokens: Tensor, positions: Tensor | None = None, cache: list[Any] | None = None) -> Tensor:
        """tokens (batch, time) -> hidden states (batch, time, width). A document begins where `positions` is 0."""

    @abstractmethod
    def project(self, hidden: Tensor) -> Tensor:
        """hidden states (..., width) -> logits (..., vocab_size)"""

    @abstractmethod
    def new_cache(self, capacity: int) -> list[Any]:
        """An empty cache for `decode`, with room for `capacity` positions."""

    def select_cache(self, cache: list[Any], rows: list[int]) -> list[Any]:
        """Return the cache of these batch rows, which may repeat, or [] to force a new prefill."""
        return []

    def compiled_parts(self) -> list[nn.Module]:
        """The modules that training compiles one by one."""
        return []

    def checkpoint_files(self) -> dict[str, str]:
        """The names and contents of any files that a checkpoint of this model needs beside its weights."""
        return {}


def training_only(module: nn.Module) -> nn.Module:
    """Mark a module that only the loss uses, so that exports leave it out."""
    module.training_only = True  # type: ignore[assignment]
    return module


def training_only_names(model: nn.Module) -> set[str]:
    """The keys of the model's state dict that belong to modules marked by `training_only`."""
    marked = [(name, module) for name, module in model.named_modules() if getattr(module, "training_only", False)]
    return {f"{name}.{key}" for name, module in marked for key in module.state_dict()}


def decode(model: nn.Module, tokens: Tensor, positions: Tensor | None = None) -> Tensor:
    """The hidden states of a `LanguageModel`, or the logits of any other module that a `Trainer` was given."""
    if isinstance(model, LanguageModel):
        return model.decode(tokens, positions)
    return model(tokens) if positions is None else model(tokens, positions)


def project(model: nn.Module, hidden: Tensor) -> Tensor:
    """The logits for what the function `decode` returned."""
    return model.project(hidden) if isinstance(model, LanguageModel) else hidden


@contextmanager
def evaluating(model: nn.Module, precision: Any = None) -> Iterator[None]:
    """Inside, the model has no dropout and no gradients, and runs in the `Precision` if one is given."""
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad(), precision.autocast() if precision else nullcontext():
            yield
    finally:
        model.train(was_training)
