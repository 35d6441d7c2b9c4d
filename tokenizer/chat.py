"""Conversations to ids. Training, chat and the exports all use the one Jinja template that a tokenizer carries."""

import json
import re
from collections.abc import Sequence
from datetime import date
from typing import NamedTuple, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import AddedToken

from config import UserError
from tokenizer.bpe import Tokenizer

# A system turn and a search result are bare text. A turn that ends in a search request stays open.
NATIVE_TEMPLATE = """\
{{- bos_token -}}
{%- for message in messages -%}
  {%- if message.role == 'user' -%}
    {{- '<user>' + message.content -}}
  {%- elif message.role == 'assistant' -%}
    {{- '<ai>' -}}
    {%- if message.reasoning_content -%}{{- '<think>' + message.reasoning_content + '</think>' -}}{%- endif -%}
    {{- message.content -}}
    {%- if not message.content.endswith('<search_end>') -%}{{- eos_token -}}{%- endif -%}
  {%- else -%}
    {{- message.content -}}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<ai>' -}}{%- endif -%}
"""

# For imported models that bring no template, and have no chat tokens.
PLAIN_TEMPLATE = """\
{{- bos_token -}}
{%- for message in messages -%}
  {%- if message.role == 'user' -%}
    {{- '### Instruction:\\n' + message.content + '\\n\\n' -}}
  {%- elif message.role == 'assistant' -%}
    {{- '### Response:\\n' -}}
    {%- if message.reasoning_content -%}{{- '<think>' + message.reasoning_content + '</think>' -}}{%- endif -%}
    {{- message.content -}}
    {%- if not message.content.endswith('<search_end>') -%}{{- eos_token -}}{%- endif -%}
  {%- else -%}
    {{- message.content + '\\n\\n' -}}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '### Response:\\n' -}}{%- endif -%}
"""

LEADING_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
SEARCH_REQUEST = re.compile(r"<search_start>(.*?)<search_end>", re.DOTALL)

# A template yields one string, in which control tokens must be told from text that spells them. Two Unicode
# noncharacters do that: one breaks up spellings in the text, and the other then flags those that remain.
LITERAL, CONTROL = "\ufdd0", "\ufdd1"


class Message(NamedTuple):
    role: str  # system, user, assistant, or tool for a search result
    content: str
    reasoning: str = ""


Conversation = tuple[Message, ...]


class TemplateError(UserError):
    """The chat template refuses a conversation."""


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.template = compile_template(tokenizer.conventions.chat_template)
        self.spelling = re.compile("|".join(map(re.escape, sorted(tokenizer.special_ids, key=len, reverse=True))))
        # In this copy, a flagged spelling is a token of its own, which `real_ids` maps to the special token.
        self.backend = tokenizer.new_backend()
        self.real_ids: dict[int | None, int] = {}
        for index, token in self.backend.get_added_tokens_decoder().items():
            if token.special:
                flagged = CONTROL + token.content
                self.backend.add_tokens(
                    [AddedToken(flagged, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)]
                )
                self.real_ids[self.backend.token_to_id(flagged)] = index

    def encode_prompt(self, messages: Sequence[Message]) -> list[int]:
        """The conversation so far, and the opening of the assistant's next turn."""
        return self.tokenize(self.render(self.escape(messages), open_turn=True))[0]

    def encode(self, messages: Sequence[Message]) -> tuple[list[int], list[bool]]:
        """The ids, and whether each is the assistant's to write: its text and the end of its turn."""
        turns = self.escape(messages)
        text = self.render(turns)
        ids, ends = self.tokenize(text)
        scored = [False] * len(ids)
        for index in (index for index, turn in enumerate(turns) if turn["role"] == "assistant"):
            before, through = self.render(turns[:index], open_turn=True), self.render(turns[: index + 1])
            if not text.startswith(before):
                raise TemplateError("the chat template rewrites earlier turns, so the assistant's part is unclear")
            limit = len(through) if text.startswith(through) else len(text)
            for position in (position for position, end in enumerate(ends) if len(before) < end <= limit):
                scored[position] = True
                if ids[position] in self.tokenizer.stop_ids:
                    break
        return ids, scored

    def escape(self, messages: Sequence[Message]) -> list[dict[str, str]]:
        return [
            {"role": role, "content": self.answer(content, reasoning) if role == "assistant" else self.literal(content)}
            for role, content, reasoning in messages
        ]

    def literal(self, text: str) -> str:
        text = text.replace(LITERAL, "\ufffd").replace(CONTROL, "\ufffd")
        return self.spelling.sub(lambda match: match[0][0] + LITERAL + match[0][1:], text)

    def answer(self, content: str, reasoning: str) -> str:
        """In an assistant's text, a leading thought and search requests are live. All else is literal."""
        if not reasoning and (thought := LEADING_THOUGHT.match(content)):
            return f"<think>{self.with_searches(thought[1])}</think>{self.with_searches(content[thought.end() :])}"
        return (f"<think>{self.with_searches(reasoning)}</think>" if reasoning else "") + self.with_searches(content)

    def with_searches(self, text: str) -> str:
        pieces = map(self.literal, SEARCH_REQUEST.split(text))  # text, query, text, ...
        return "".join(f"<search_start>{piece}<search_end>" if odd % 2 else piece for odd, piece in enumerate(pieces))

    def render(self, turns: list[dict[str, str]], open_turn: bool = False) -> str:
        names = self.tokenizer.conventions
        try:
            text = self.template.render(
                messages=turns, add_generation_prompt=open_turn, bos_token=names.bos_token, eos_token=names.eos_token
            )
        except jinja2.TemplateError as error:
            raise TemplateError(f"the chat template refuses this conversation: {error}") from None
        return self.spelling.sub(lambda match: CONTROL + match[0], text).replace(LITERAL, "")

    def tokenize(self, text: str) -> tuple[list[int], list[int]]:
        """The ids, and where in the text each one ends."""
        encoding = self.backend.encode(text)
        return [self.real_ids.get(index, index) for index in encoding.ids], [end for _, end in encoding.offsets]


def compile_template(source: str) -> jinja2.Template:
    """A template comes from a file, so it runs in Jinja's sandbox, with the functions that transformers offers."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.globals.update(raise_exception=raise_exception, strftime_now=date.today().strftime)
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    try:
        return sandbox.from_string(re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", source))
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"The model's chat template is broken at its line {error.lineno}: {error.message}") from None
