"""The text that follows a prompt: its healed start, its thought, and the stop string that ends it."""

import re
from bisect import bisect_left
from collections.abc import Set
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from tokenizers.decoders import DecodeStream

from config import GenerationConfig
from model.sampling import Sample
from tokenizer import Tokenizer
from tokenizer.chat import SEARCH_REQUEST


class Prompt(NamedTuple):
    """Ids to continue. After a question, a search request ends the reply, and stop strings apply only to the answer."""

    ids: list[int]
    heal: bool = False
    is_question: bool = False
    stop_ids: Set[int] = frozenset()  # besides the tokenizer's


@dataclass
class Reply:
    """One sample of a model's reply."""

    text: str = ""  # with the think tokens spelled out
    thought: str = ""
    answer: str = ""  # what follows the thought
    cut_off: bool = True  # by `max_new_tokens` or by the end of the context
    ids: list[int] = field(default_factory=list)  # with the token that ended it
    log_probs: list[float] = field(default_factory=list)  # of each id, in nats, before temperature and filters

    def to_json(self) -> dict[str, Any]:
        """Return the fields that the commands write for a reply."""
        values = asdict(self)
        return {"reply": values.pop("text"), "log_prob": sum(self.log_probs), **values}


class Continuation(Sample):
    """A sample that is read as text. The end of a healed prompt, which it writes again, is no part of it."""

    def __init__(self, tokenizer: Tokenizer, prompt: Prompt, settings: GenerationConfig, seed: str | None) -> None:
        self.choices = healing_choices(tokenizer, prompt.ids) if prompt.heal else []
        kept = prompt.ids[: len(prompt.ids) - len(self.choices)]
        stop_ids = tokenizer.stop_ids | prompt.stop_ids
        super().__init__(kept, settings.max_new_tokens + len(self.choices), stop_ids, seed)
        self.allowed = self.choices[0] if self.choices else None
        self.tokenizer = tokenizer
        self.is_question = prompt.is_question
        self.stops = settings.stop
        # It starts with the prompt, since some decoders drop a space at the start of a text.
        self.decoder = DecodeStream(kept, skip_special_tokens=False)
        self.pending: list[int] = []  # ids that end in part of a character
        self.repeated = len(tokenizer.decode(prompt.ids)) - len(tokenizer.decode(kept)) if self.choices else 0
        self.opening = "<think>" if tokenizer.decode(kept[-4:]).rstrip().endswith("<think>") else ""  # by a template
        self.text = ""
        self.shown = 0  # the characters that `new_text` has returned

    def add(self, token: int, log_prob: float) -> None:
        """Record the next token, and its text up to a stop string or the end of a search request."""
        if self.choices and token == self.choices[0][0]:
            del self.choices[0]
            self.tokens_left -= 1
        else:
            self.tokens_left -= len(self.choices)
            self.choices = []
            super().add(token, log_prob)
        self.allowed = self.choices[0] if self.choices else None
        decoded = "" if self.stopped else self._decode(token)
        if self.finished:
            decoded += self.tokenizer.decode(self.pending)
        self.text += decoded[self.repeated :]
        self.repeated = max(self.repeated - len(decoded), 0)

        start = 0  # a stop string must reach beyond this
        if self.is_question and self.stops:
            answer = split_thought(self.opening + self.text)[1]
            start = len(self.text.rstrip()) - len(answer) if answer else len(self.text)
        ends = [self.text.find(stop, max(start - len(stop) + 1, 0)) for stop in self.stops]
        ends += [request.end() for request in SEARCH_REQUEST.finditer(self.text) if self.is_question]
        if max(ends, default=-1) >= 0:
            self.text = self.text[: min(end for end in ends if end >= 0)]
            self.stopped = True

    def _decode(self, token: int) -> str:
        try:
            decoded = self.decoder.step(self.tokenizer.backend, token)
        except Exception:  # with byte fallback, a byte that is not UTF-8 also spoils the bytes that came before
            decoded = self.tokenizer.decode([*self.pending, token])
            self.decoder = DecodeStream([token], skip_special_tokens=False)
        self.pending = [*self.pending, token] if decoded is None else []
        return decoded or ""

    def new_text(self) -> str:
        """Return the text since the last call, but hold back what may be the start of a stop string."""
        starts = [stop[:length] for stop in self.stops for length in range(1, len(stop)) if not self.finished]
        piece = min(map(self.text.removesuffix, starts), key=len, default=self.text)[self.shown :]
        self.shown += len(piece)
        return piece

    def reply(self) -> Reply:
        """Return the finished sample."""
        return Reply(self.text, *split_thought(self.opening + self.text), not self.stopped, self.ids, self.log_probs)


def split_thought(text: str) -> tuple[str, str]:
    """Return a reply's thought and its answer. A thought that is never closed leaves no answer."""
    thought, closed, answer = text.partition("</think>")
    if not (closed or text.lstrip().startswith("<think>")):
        return "", text.strip()
    return thought.strip().removeprefix("<think>").strip(), answer.strip()


def healing_choices(tokenizer: Tokenizer, prompt: list[int]) -> list[list[int]]:
    """Take back up to four of a prompt's last tokens, and return the ids that may stand in the place of each.

    "def " ends where training saw no boundary, since " main" is one token. So the model may write each token again,
    or choose one that covers all the rest and goes further.
    """
    spellings, ids = _sorted_vocabulary(tokenizer)
    choices: list[list[int]] = []
    rest = ""
    taken_back = 0
    for token in reversed(prompt[1:][-4:]):
        if token in tokenizer.special_ids.values():
            break
        rest = (tokenizer.backend.id_to_token(token) or "") + rest
        longer = ids[bisect_left(spellings, rest + "\0") : bisect_left(spellings, rest + "\U0010ffff")]
        choices.insert(0, [token, *longer])
        # A cut inside a character would leave no clear end to the text that stays.
        if longer and tokenizer.decode(prompt).startswith(tokenizer.decode(prompt[: -len(choices)])):
            taken_back = len(choices)
    return choices[len(choices) - taken_back :]


@lru_cache(maxsize=2)
def _sorted_vocabulary(tokenizer: Tokenizer) -> tuple[list[str], list[int]]:
    """Leave out the tokens that are not spelled as their text: the special ones, and fallback bytes."""
    vocabulary = tokenizer.backend.get_vocab()
    spellings = sorted(each for each in vocabulary.keys() - tokenizer.special_ids if not re.match("<0x..>", each))
    return spellings, [vocabulary[each] for each in spellings]
