"""Conversations to ids. Training, chat and the exports all use the one Jinja template that a tokenizer carries."""

import datetime
import json
import os
import re
from bisect import bisect
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import AddedToken

from config import UserError
from tokenizer.bpe import Tokenizer

LEADING_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
SEARCH_REQUEST = re.compile(r"<search_start>(.*?)<search_end>", re.DOTALL)

# A template yields one string, in which control tokens must be told from text that spells them. Two Unicode
# noncharacters do that: one breaks up spellings in the text, and the other then flags those that remain.
LITERAL = "\ufdd0"
CONTROL = "\ufdd1"


class Message(NamedTuple):
    """One turn of a conversation."""

    role: str  # system, user, assistant, or tool for a search result
    content: str
    reasoning: str = ""

    @property
    def is_learned(self) -> bool:
        """Whether the turn counts in the loss."""
        return self.role == "assistant" and not isinstance(self, ContextMessage)


class ContextMessage(Message):
    """An assistant's turn that later turns see, but that does not count in the loss."""


Conversation = tuple[Message, ...]


class TemplateError(UserError):
    """The chat template refuses a conversation."""


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


# A template comes from a file, so it runs in Jinja's sandbox, with the functions that transformers offers.
SANDBOX = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
SANDBOX.globals["raise_exception"] = _refuse
SANDBOX.filters["tojson"] = partial(json.dumps, ensure_ascii=False)


class ChatEncoder:
    """Renders conversations with a tokenizer's chat template, and tokenizes them."""

    def __init__(self, tokenizer: Tokenizer, date: str | None = None) -> None:
        """`date` is the ISO date for the template's `strftime_now`. The default is today."""
        self.tokenizer = tokenizer
        source = tokenizer.conventions.chat_template
        day = datetime.date.fromisoformat(date) if date else datetime.date.today()
        try:
            self.template = SANDBOX.from_string(re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", source))
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"The chat template is broken at its line {error.lineno}: {error.message}") from None
        names = tokenizer.conventions
        self.variables = {"bos_token": names.bos_token, "eos_token": names.eos_token, "strftime_now": day.strftime}
        self.fingerprint = f"{source}{day}" if "strftime_now" in source else source  # all that decides the ids
        # In this copy, a flagged spelling is a token of its own, which `real_ids` maps to the special token.
        self.backend = tokenizer.new_backend()
        self.real_ids: dict[int | None, int] = {}
        for index, token in self.backend.get_added_tokens_decoder().items():
            if token.special:
                flagged = CONTROL + token.content
                added = AddedToken(flagged, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
                self.backend.add_tokens([added])
                self.real_ids[self.backend.token_to_id(flagged)] = index
        self.end_of_turn_id = self._find_end_of_turn()
        self.stop_ids = tokenizer.stop_ids | ({self.end_of_turn_id} if self.end_of_turn_id is not None else set())

    def encode_prompt(self, messages: Sequence[Message]) -> list[int]:
        """Return the ids of the conversation so far, and of the opening of the assistant's next turn."""
        return self._tokenize(self._render(self._escape(messages), open_turn=True))[0]

    def encode(self, messages: Sequence[Message]) -> tuple[list[int], list[bool]]:
        """Return the ids and the loss mask, which covers the assistant's text and the ends of its turns."""
        turns = self._escape(messages)
        text = self._render(turns)
        ids, ends = self._tokenize(text)
        loss_mask = [False] * len(ids)
        for index, message in enumerate(messages):
            if not message.is_learned:
                continue
            before = self._render(turns[:index], open_turn=True)
            through = self._render(turns[: index + 1])
            if not text.startswith(before):
                # The opening of a turn may differ from the turn itself, as an empty thought does from a real one.
                if not text.startswith(self._render(turns[:index])):
                    raise TemplateError("the chat template rewrites earlier turns, so the assistant's part is unclear")
                before = os.path.commonprefix([before, text])
            limit = len(through) if text.startswith(through) else len(text)
            for position in range(bisect(ends, len(before)), bisect(ends, limit)):
                loss_mask[position] = True
                if ids[position] in self.stop_ids:
                    break
        return ids, loss_mask

    def _find_end_of_turn(self) -> int | None:
        """Return the special token that follows an answer, which a base model's files often omit from their stops."""
        turns = [Message("user", "Question"), Message("assistant", "Sample answer"), Message("user", "Question")]
        try:
            after = self._render(self._escape(turns)).partition("Sample answer")[2].lstrip()
        except TemplateError:
            return None
        token = self.tokenizer.spelling.match(after, 1) if after.startswith(CONTROL) else None
        return self.tokenizer.special_ids[token[0]] if token else None

    def _escape(self, messages: Sequence[Message]) -> list[dict[str, str]]:
        """Return the template's turns. Only an assistant's leading thought and searches keep their control tokens."""
        turns = []
        for role, content, reasoning in messages:
            if role != "assistant":
                turns.append({"role": role, "content": self._literal(content)})
                continue
            thought = None if reasoning else LEADING_THOUGHT.match(content)
            if thought:
                reasoning = thought[1]
                content = content[thought.end() :]
            opening = f"<think>{self._with_searches(reasoning)}</think>" if thought or reasoning else ""
            turns.append({"role": role, "content": opening + self._with_searches(content)})
        return turns

    def _literal(self, text: str) -> str:
        """Break up the spellings of special tokens, so that they stay text."""
        text = text.replace(LITERAL, "\ufffd").replace(CONTROL, "\ufffd")
        return self.tokenizer.spelling.sub(lambda match: match[0][0] + LITERAL + match[0][1:], text)

    def _with_searches(self, text: str) -> str:
        pieces = [self._literal(piece) for piece in SEARCH_REQUEST.split(text)]  # text, query, text, ...
        pieces[1::2] = [f"<search_start>{query}<search_end>" for query in pieces[1::2]]
        return "".join(pieces)

    def _render(self, turns: list[dict[str, str]], open_turn: bool = False) -> str:
        """Return the template's output, with each control token flagged."""
        try:
            text = self.template.render(self.variables, messages=turns, add_generation_prompt=open_turn)
        except jinja2.TemplateError as error:
            raise TemplateError(f"the chat template refuses this conversation: {error}") from None
        return self.tokenizer.spelling.sub(lambda match: CONTROL + match[0], text).replace(LITERAL, "")

    def _tokenize(self, text: str) -> tuple[list[int], list[int]]:
        """Return the ids, and where in the text each one ends."""
        encoding = self.backend.encode(text)
        return [self.real_ids.get(index, index) for index in encoding.ids], [end for _, end in encoding.offsets]
