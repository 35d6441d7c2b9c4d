"""The one reader of chat rows and questions, so that tuning, rewards and scores all make the same prompt of a row.

Nothing that is missing becomes an empty text, and no running text is dropped in silence. Both raise `BadRecord`.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from config import DataConfig
from data import BadRecord, records
from tokenizer.chat import ContextMessage, Conversation, Message

TURN_LIST_KEYS = ("messages", "conversations", "conversation")
QUESTION_KEYS = ("instruction", "question", "prompt")
CONTEXT_KEYS = ("context", "input", "passage")
ANSWER_KEYS = ("response", "output", "answer", "completion")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
SOLUTION_KEYS = (*ANSWER_KEYS, *REASONING_KEYS, "solution", "explanation", "rationale")
LEARN_KEYS = ("weight", "train", "training", "trainable", "learn", "loss", "loss_mask", "kto_tag")
OTHER_ROLES = {"developer": "system", "human": "user", "gpt": "assistant", "search": "tool", "observation": "tool"}
SEARCH_TOOL = re.compile(r"(?i)((web|internet|google|bing|browser)[_.-]?)?search([_.-]?(web|internet))?")
# A tag between spaces or quotes ends no thought, but is only being talked about.
CLOSING_THINK = re.compile(r"(?<![ `'\"])</think>|</think>(?![ `'\".,])")


class FieldNames(NamedTuple):
    """The fields that the settings name. Each of them loses its usual meaning."""

    question: Sequence[str] = ()
    answer: str | None = None
    reasoning: str | None = None
    separator: str | None = None  # between the reasoning and the answer, within one field
    ignores_unused_text: bool = False

    @classmethod
    def of(cls, data: DataConfig) -> "FieldNames":
        """Return the names in a run's settings."""
        question = [data.question_key] if isinstance(data.question_key, str) else data.question_key or []
        return cls(question, data.answer_key, data.reasoning_key, data.reasoning_separator, data.ignore_unused_text)

    def named(self) -> list[str]:
        """Return all the fields that are named, in lower case."""
        return [name.casefold() for name in (*self.question, self.answer, self.reasoning) if name]

    def columns(self) -> list[str]:
        """Return the fields by which the header of a table is recognised."""
        return [*self.named(), *TURN_LIST_KEYS, *QUESTION_KEYS, *CONTEXT_KEYS, *ANSWER_KEYS, "system", "reasoning"]


class Question(NamedTuple):
    """A prompt, the answer that is expected, and their row, which has that answer under `answer`."""

    turns: list[Message]
    answer: str
    row: Mapping[str, Any]
    location: str = "a question"


class Row:
    """The fields of a row or a turn, in any letter case. It remembers which of them have been read."""

    def __init__(self, record: Any, names: FieldNames | None = None) -> None:
        self.record = {str(name): value for name, value in records.require_object(record).items()}
        self.names = names or FieldNames()
        self.keys = {name.strip().casefold() for name in self.record}
        # NaN, which differs from itself, is how pandas writes a gap.
        self.filled = {name for name, value in self.record.items() if value not in (None, "", []) and value == value}
        self.unread = set(self.filled)

    def find(self, *keys: str, named: str | None = None) -> str | None:
        """Return the row's own spelling of the `named` field, or else of the first of `keys` that has a value."""
        usual = [key for key in keys if key in self.keys and key not in self.names.named()]
        spellings = [records.find_key(self.record, key) for key in ([named] if named else usual)]
        return next((name for name in spellings if name in self.filled), None)

    def take(self, name: str | None) -> Any:
        """Return the value of a field that `find` has given, which now counts as read."""
        self.unread -= {name}
        return self.record[name] if name else None

    def text(self, *keys: str, named: str | None = None) -> str:
        """Return the string in the field that `find` gives, or an empty one."""
        name = self.find(*keys, named=named)
        return require_text(self.take(name), name) if name else ""

    def prompt_text(self, *more_keys: str) -> str:
        """Return the fields of the prompt, joined by blank lines and without repeats."""
        texts = [self.text(named=key) for key in self.names.question]
        texts = texts or [self.text(key) for key in (*more_keys, *QUESTION_KEYS, *CONTEXT_KEYS)]
        return "\n\n".join(dict.fromkeys(filter(None, texts)))

    def is_learned(self) -> bool:
        """Return False if a field says not to learn this, in the way of any other trainer."""
        flags = {key: str(self.take(self.find(key))).strip().lower() for key in self.keys & {*LEARN_KEYS, "masked"}}
        has_answer = self.names.answer or self.keys & {*ANSWER_KEYS, *TURN_LIST_KEYS, "content", "value"}
        if has_answer and str(self.take(self.find("label"))).lower() == "false":  # a bad example, as in KTO
            return False
        return flags.pop("masked", "") not in ("1", "1.0", "true") and not {"0", "0.0", "false"} & {*flags.values()}

    def refuse_unused_text(self, used_text: str = "", allowed: Sequence[str] = SOLUTION_KEYS) -> None:
        """Refuse a field of running text that has not been read, unless the settings say what the prompt is."""
        has_named_prompt = self.names.question and self.keys >= {key.casefold() for key in self.names.question}
        if has_named_prompt or self.names.ignores_unused_text:
            return
        for name in sorted(self.unread):
            values = self.record[name] if isinstance(self.record[name], list) else [self.record[name]]
            is_lost = any(_is_running_text(value) and value.strip() not in used_text for value in values)
            if is_lost and name.strip().casefold() not in (*allowed, *self.names.named()):
                raise BadRecord(
                    f"the field {name!r} holds text that the model would never see. List the prompt's fields in "
                    "data.question_key, with this one or without it. If it is reasoning, name it in data.reasoning_key"
                )

    def error(self, problem: str, setting: str = "") -> BadRecord:
        """Return an error that also lists the fields, and the setting that can name one."""
        remedy = f". Name the right one in {setting}" if setting else ""
        return BadRecord(f"{problem}. The fields are {list(self.record)[:20]}{remedy}")


def as_list(value: Any) -> list[Any] | None:
    """Return the value if it is a list, which a table holds as JSON text."""
    with suppress(TypeError, ValueError, RecursionError):
        value = json.loads(value)
    return value if isinstance(value, list) else None


def require_text(value: Any, name: str) -> str:
    """Return the value of the field `name` as a string that can be encoded."""
    return records.repair(records.require_text(value, name))


def _is_running_text(value: Any) -> bool:
    """Tell a sentence from a label or an id. Thai, Japanese and Chinese have no spaces between their words."""
    words = re.sub("[\u0e00-\u0eff\u3040-\u9fff]", " x", value).split() if isinstance(value, str) else []
    return len(words) >= 8 or (len(words) >= 4 and words[-1][-1] in ".?!。")


def read_conversation(record: Any, names: FieldNames) -> Conversation:
    """Return the conversation in a chat row. It is empty if the row says that none of it is to be learned."""
    row = Row(record, names)
    turns = _read_prompt(row)
    name = row.find(*ANSWER_KEYS, named=names.answer)
    has_list = name and isinstance(row.record[name], list)
    if has_list or (name and turns[-1].role != "assistant"):
        answer = read_turns(row.take(name), names) if has_list else [Message("assistant", row.text(named=name))]
        if answer[: len(turns)] == turns:  # some completions repeat their prompt
            answer = answer[len(turns) :]
        turns = [*(ContextMessage(*turn) for turn in turns), *answer]
    while turns and not (turns[-1].role == "assistant" and conversation_text(turns[-1:]).strip()):
        turns.pop()  # nothing after the last answer counts in the loss
    if not turns:
        raise row.error("the row has no answer", "data.answer_key")
    if not turns[-1].reasoning:
        turns[-1] = turns[-1]._replace(reasoning=row.text(named=names.reasoning) or row.text(*REASONING_KEYS))
    turns = _with_history(row, turns)
    row.refuse_unused_text(conversation_text(turns), allowed=())
    turns = [_split_reasoning(turn, names.separator) for turn in turns]
    if not question_text(turns).strip():
        raise row.error("the chat has no prompt")
    for number, turn in enumerate(turns, 1):
        if turn.role in ("user", "assistant") and not turn.content.strip():
            raise row.error(f"turn {number}, by the {turn.role}, is empty")
    while turns and not turns[-1].is_learned:
        turns.pop()
    return tuple(turns) if row.is_learned() else ()


def read_question(record: Any, names: FieldNames, needs_answer: bool = True) -> Question:
    """Return the question in a row. Its answer is a field, or else a last turn by the assistant."""
    row = Row(record, names)
    turns = _with_history(row, _read_prompt(row))
    row.refuse_unused_text(conversation_text(turns))
    value = turns.pop().content if turns[-1].role == "assistant" else None
    value = row.record.get(row.find("answer", *ANSWER_KEYS, named=names.answer) or "", value)
    if isinstance(value, str):
        answer = _split_reasoning(Message("assistant", records.repair(value)), names.separator)
        value = answer.content.rpartition("</think>")[2]
    text = str(value) if isinstance(value, str | int | float) else ""
    if isinstance(value, float):
        text = text.removesuffix(".0")  # as a spreadsheet stores a whole number
    if not text.strip() and (needs_answer or (names.answer and value is None)):
        raise row.error(f"the field {names.answer or 'answer'!r} must be a text or a number", "data.answer_key")
    return Question(require_question(turns), text, record if value is None else {**record, "answer": value})


def require_question(turns: list[Message]) -> list[Message]:
    """Return the turns, if they end with something to reply to."""
    if not turns or turns[-1].role not in ("user", "tool") or not turns[-1].content.strip():
        raise BadRecord("there is nothing to reply to. The last turn must be the user's, and have text")
    return turns


def question_text(turns: Sequence[Message]) -> str:
    """Return what the user asks, or else the system prompt. Rows are held out by it, whatever their answers."""
    asked = [turn for turn in turns if turn.role == "user"]
    return conversation_text(asked or [turn for turn in turns if turn.role == "system"])


def conversation_text(turns: Sequence[Message]) -> str:
    """Return all the text of a conversation, without a template."""
    return "\n".join(text for turn in turns for text in (turn.reasoning, turn.content) if text)


def _read_prompt(row: Row) -> list[Message]:
    """Read the row's list of turns, or else the fields of its prompt."""
    named = row.names.question
    name = row.find(named=named[0]) if named else row.find(*TURN_LIST_KEYS, *QUESTION_KEYS)
    value = row.take(name or row.find(*TURN_LIST_KEYS))
    if name is None or name.strip().casefold() in TURN_LIST_KEYS:
        value = as_list(value) or value
    if isinstance(value, list):
        return read_turns(value, row.names)
    text = row.prompt_text() if named or row.keys.intersection(QUESTION_KEYS) else ""
    if not text:
        raise row.error("the row has no prompt", "data.question_key")
    return [Message("user", text)]


def _with_history(row: Row, turns: list[Message]) -> list[Message]:
    """Put the system prompt and the history first. That has turns, or Alpaca's pairs of a question and an answer."""
    entries = as_list(row.take(row.find("history")) or [])
    if entries is None:
        raise BadRecord("the field 'history' must be a list of turns, or of pairs of a question and an answer")
    earlier = []
    for entry in entries:
        is_pair = isinstance(entry, list) and len(entry) == 2
        earlier += [Message("user", entry[0]), Message("assistant", entry[1])] if is_pair else [entry]
    turns = read_turns(earlier, row.names) + turns
    return (
        [Message("system", row.text("system")), *turns] if row.find("system") and turns[0].role != "system" else turns
    )


def read_turns(turns: Sequence[Any], names: FieldNames) -> list[Message]:
    """Read a list of turns. One that is not to be learned becomes a `ContextMessage`."""
    messages = []
    for turn in (Row(each._asdict() if isinstance(each, Message) else each) for each in turns):
        role = turn.text("role", "from").strip().casefold()
        role = OTHER_ROLES.get(role, role)
        if role not in OTHER_ROLES.values():
            raise turn.error("a turn has no role that is known: system, user, assistant or tool")
        parts = turn.take(turn.find("content", "value"))
        content = "".join(map(_text_part, parts)) if isinstance(parts, list) else turn.text("content", "value")
        reasoning = ""
        if role == "assistant":
            calls = turn.take(turn.find("tool_calls", "function_call")) or []
            content += "".join(map(_search_request, calls if isinstance(calls, list) else [calls]))
            reasoning = turn.text(named=names.reasoning) or turn.text(*REASONING_KEYS)
        if not (content or turn.keys & {"content", "value"}):
            raise turn.error(f"a turn of the {role} has no text")
        if not (names.question or names.ignores_unused_text):
            turn.refuse_unused_text(content + reasoning, allowed=())
        messages.append((Message if turn.is_learned() else ContextMessage)(role, content, reasoning))
    return messages


def _text_part(record: Any) -> str:
    part = Row(record)
    if part.text("type") in ("thinking", "reasoning"):
        return f"<think>{part.text('thinking', 'text')}</think>"
    if "text" not in part.keys:
        raise part.error("only text can be learned, but a turn has another kind of part")
    return part.text("text")


def _search_request(call: Any) -> str:
    """Spell out a tool call that is in OpenAI's layout."""
    function = Row(Row(call).record.get("function") or call)
    with suppress(KeyError, TypeError, ValueError, RecursionError):
        arguments = function.record["arguments"]
        query = (json.loads(arguments) if isinstance(arguments, str) else arguments)["query"]
        if SEARCH_TOOL.fullmatch(function.text("name") or "search"):
            return f"<search_start>{require_text(query, 'query')}<search_end>"
    raise BadRecord(f"the assistant calls {function.text('name')!r}, but the only tool is search, with a query")


def _split_reasoning(turn: Message, separator: str | None) -> Message:
    """Make reasoning of what precedes the separator, or a `</think>` with no opening tag, as DeepSeek-R1 writes."""
    if turn.role != "assistant" or turn.reasoning:
        return turn
    parts = CLOSING_THINK.split(turn.content, maxsplit=1)
    if len(parts) == 1 or "<think>" in parts[0]:
        parts = turn.content.rsplit(separator, 1) if separator else []
    return turn._replace(reasoning=parts[0].strip(), content=parts[1].strip()) if len(parts) == 2 else turn
