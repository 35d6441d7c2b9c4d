"""The text that follows a prompt, as its ids come: whole characters only, and nothing of a stop string."""

from collections.abc import Set
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from tokenizers.decoders import DecodeStream

from config import GenerationConfig
from generation.healing import healing_choices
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


def split_thought(text: str) -> tuple[str, str]:
    """Return a reply's thought and its answer. A thought that is never closed leaves no answer."""
    thought, closed, answer = text.partition("</think>")
    if not (closed or text.lstrip().startswith("<think>")):
        return "", text.strip()
    return thought.strip().removeprefix("<think>").strip(), answer.strip()


class Continuation(Sample):
    """A sample that also keeps its text. The end of a healed prompt, which it writes again, is no part of either."""

    def __init__(self, tokenizer: Tokenizer, prompt: Prompt, settings: GenerationConfig, seed: str | None) -> None:
        self.choices = healing_choices(tokenizer, prompt.ids) if prompt.heal else []
        kept = prompt.ids[: len(prompt.ids) - len(self.choices)]
        super().__init__(kept, settings.max_new_tokens + len(self.choices), tokenizer.stop_ids | prompt.stop_ids, seed)
        self.allowed = self.choices[0] if self.choices else None
        self.tokenizer = tokenizer
        self.is_question = prompt.is_question
        self.stops = settings.stop
        # It starts with the prompt, since some decoders drop a space at the start of a text.
        self.decoder = DecodeStream(kept, skip_special_tokens=False)
        self.pending: list[int] = []  # ids that end in part of a character
        self.repeated = len(tokenizer.decode(prompt.ids)) - len(tokenizer.decode(kept)) if self.choices else 0
        # Some templates open the thought themselves.
        self.opening = "<think>" if tokenizer.decode(prompt.ids[-4:]).rstrip().endswith("<think>") else ""
        self.text = ""
        self.shown = 0

    def add(self, token: int, log_prob: float) -> None:
        """Record the next token and its text."""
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
        self._end_at_stop_string()

    def new_text(self) -> str:
        """Return the text since the last call, but hold back what may be the start of a stop string."""
        end = len(self.text)
        if not self.finished:
            starts = [stop[:length] for stop in self.stops for length in range(1, len(stop))]
            end -= max((len(start) for start in starts if self.text.endswith(start)), default=0)
        piece = self.text[self.shown : end]
        self.shown += len(piece)
        return piece

    def reply(self) -> Reply:
        """Return the finished sample."""
        thought, answer = split_thought(self.opening + self.text)
        return Reply(self.text, thought, answer, not self.stopped, self.ids, self.log_probs)

    def _decode(self, token: int) -> str:
        try:
            decoded = self.decoder.step(self.tokenizer.backend, token)
        except Exception:  # with byte fallback, a byte that is not UTF-8 also spoils the bytes that were shown before
            decoded = self.tokenizer.decode([*self.pending, token])
            self.decoder = DecodeStream([token], skip_special_tokens=False)
        self.pending = [*self.pending, token] if decoded is None else []
        return decoded or ""

    def _end_at_stop_string(self) -> None:
        start = 0  # a stop string must reach beyond this
        if self.is_question and self.stops:
            answer = split_thought(self.opening + self.text)[1]
            start = len(self.text.rstrip()) - len(answer) if answer else len(self.text)
        ends = [self.text.find(stop, max(start - len(stop) + 1, 0)) for stop in self.stops]
        request = SEARCH_REQUEST.search(self.text) if self.is_question else None
        ends = [end for end in (*ends, request.end() if request else -1) if end >= 0]
        if ends:
            self.text = self.text[: min(ends)]
            self.stopped = True
