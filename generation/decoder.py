"""A batch of sequences that grow a token at a time, through the key-value cache."""

from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor

from config import UserError, require_list
from model import LanguageModel

Allowed = Callable[[int], list[int] | None]  # from a sequence's index to the ids that may come next, or None for any


def require_ids(prompts: Sequence[Sequence[int]]) -> list[list[int]]:
    """The argument `prompts`, if it is a list of lists of ids."""
    prompts = require_list(prompts, "prompts")
    if any(isinstance(ids, str | int) or not len(ids) for ids in prompts):
        raise UserError("Each of the prompts must be a list of ids, such as tokenizer.encode_prompt(text) gives.")
    return [list(ids) for ids in prompts]


def fit_context(ids: list[int], seq_len: int) -> list[int]:
    """A context that is over the limit keeps its first token, and its newest up to three quarters of the limit."""
    return ids if len(ids) <= seq_len else ids[:1] + ids[len(ids) - max(seq_len * 3 // 4 - 1, 0) :]


class Decoder:
    """Call `logits`, `append` and `drop` in turn. Row r of each tensor belongs to the sequence `active[r]`."""

    def __init__(self, model: LanguageModel, prompts: Sequence[Sequence[int]], steps: int, vocab_size: int) -> None:
        """`steps` is the most tokens that will be appended."""
        self.model, self.steps_left, self.vocab_size = model, steps, vocab_size
        self.device = next(model.parameters()).device
        self.contexts = [list(ids) for ids in prompts]
        self.active = list(range(len(prompts)))
        self.seen = torch.zeros(len(prompts), vocab_size, dtype=torch.bool, device=self.device)  # by sequence
        for index, ids in enumerate(self.contexts):
            self.seen[index, ids] = True
        self.cache: list[Any] = []
        self.positions: Tensor | None = None  # of each row's newest token, if the lengths differ

    def logits(self) -> Tensor:
        """Those of each active sequence's next token, (active, vocab_size)."""
        contexts = [self.contexts[index] for index in self.active]
        if not self.cache or max(map(len, contexts)) > self.model.config.seq_len:
            return self._prefill()
        self.positions = None if self.positions is None else self.positions + 1
        return self._run(torch.tensor([ids[-1:] for ids in contexts], device=self.device), self.positions)

    def restrict(self, logits: Tensor, allowed: Allowed) -> Tensor:
        """The logits of the active sequences, with -inf for each id that is not allowed."""
        limits = {row: ids for row, index in enumerate(self.active) if (ids := allowed(index))}
        restricted = logits.clone() if limits else logits
        for row, ids in limits.items():
            restricted[row] = -torch.inf
            restricted[row, ids] = logits[row, ids]
        return restricted

    def append(self, tokens: Tensor) -> None:
        """Add `tokens` (active,), one to each active sequence."""
        self.seen[self.active, tokens] = True
        self.steps_left -= 1
        for index, token in zip(self.active, tokens.tolist(), strict=True):
            self.contexts[index].append(token)

    def drop(self, finished: Container[int]) -> None:
        """These sequences leave the batch. The last rows take their places, so that little of the cache moves."""
        kept = [row for row, index in enumerate(self.active) if index not in finished]
        if len(kept) < len(self.active):
            rows = [kept.pop() if self.active[row] in finished else row for row in range(len(kept))]
            self.active = [self.active[row] for row in rows]
            self._select(rows)

    def _prefill(self) -> Tensor:
        """Read the contexts into a new cache. Equal ones, such as the samples of one prompt, are read once."""
        seq_len = self.model.config.seq_len
        self.contexts = [fit_context(ids, seq_len) for ids in self.contexts]
        distinct: dict[tuple[int, ...], int] = {}
        rows = [distinct.setdefault(tuple(self.contexts[index]), len(distinct)) for index in self.active]
        width, shortest = max(map(len, distinct)), min(map(len, distinct))
        tokens = torch.tensor([[0] * (width - len(ids)) + list(ids) for ids in distinct], device=self.device)
        positions = None
        if shortest < width:  # each pad has position 0, so no later token sees it
            padded = [[0] * (width - len(ids)) + list(range(len(ids))) for ids in distinct]
            positions = torch.tensor(padded, device=self.device)
        self.cache = self.model.new_cache(width + min(self.steps_left, seq_len - shortest))
        self.positions = None if positions is None else positions[:, -1:]
        logits = self._run(tokens, positions)
        if len(distinct) < len(rows):
            self._select(rows)
        return logits[rows]

    def _run(self, tokens: Tensor, positions: Tensor | None) -> Tensor:
        return self.model.project(self.model.decode(tokens, positions, self.cache)[:, -1])[:, : self.vocab_size].float()

    def _select(self, rows: list[int]) -> None:
        self.positions = None if self.positions is None else self.positions[rows]
        self.cache = self.model.select_cache(self.cache, rows)
