"""What training, scoring and generation need from a model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from config.model import ModelConfig


class LanguageModel(nn.Module, ABC):
    """A causal model in two halves, so that the loss never needs the logits of a whole batch at once."""

    config: ModelConfig
    vocab_size: int
    recompute_blocks = False  # activation checkpointing
    tokenizer: Any = None  # the one that its weights go with, once it has been loaded or given to a `Trainer`

    def forward(self, tokens: Tensor, positions: Tensor | None = None) -> Tensor:
        """tokens (batch, time) -> logits (batch, time, vocab_size)"""
        return self.project(self.decode(tokens, positions))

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
        """The cache of these sequences, of which one may be named twice. An empty result has them read again."""
        return []

    def compiled_parts(self) -> list[nn.Module]:
        """The modules that training compiles one by one. Each must run exactly once in a pass."""
        return []


# A `Trainer` also takes any module from tokens to logits. Its logits stand in for the hidden states.


def decode(model: nn.Module, tokens: Tensor, positions: Tensor | None = None) -> Tensor:
    """The first half of any model."""
    if isinstance(model, LanguageModel):
        return model.decode(tokens, positions)
    return model(tokens) if positions is None else model(tokens, positions)


def project(model: nn.Module, hidden: Tensor) -> Tensor:
    """The second half of any model."""
    return model.project(hidden) if isinstance(model, LanguageModel) else hidden


def compiled_parts(model: nn.Module) -> list[nn.Module]:
    """The modules of any model that are compiled one by one."""
    return model.compiled_parts() if isinstance(model, LanguageModel) else [model]


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """Evaluation mode inside, and afterwards the mode that the model had."""
    was_training = model.training
    model.eval()
    try:
        yield
    finally:
        model.train(was_training)
