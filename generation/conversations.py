"""The one reader of chat rows and questions, so that tuning, rewards and scores all make the same prompt of a row."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from config import DataConfig, UserError
from data import BadRecord
from data.records import repair, require_object, require_text
from tokenizer.chat import ContextMessage, Conversation, Message

TURN_LIST_KEYS = ("messages", "conversations", "conversation")
LIST_KEYS = (*TURN_LIST_KEYS, "history", "choices", "options", "context_options")
QUESTION_KEYS = ("instruction", "question", "prompt")
CONTEXT_KEYS = ("context", "input", "passage")
ANSWER_KEYS = ("response", "output", "answer", "completion")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
SOLUTION_KEYS = (*ANSWER_KEYS, *REASONING_KEYS, "solution", "explanation", "rationale")
LEARN_KEYS = ("weight", "train", "training", "trainable", "learn", "loss", "loss_mask", "kto_tag")
ROLES = {"developer": "system", "human": "user", "gpt": "assistant", "search": "tool", "observation": "tool"}
SEARCH_TOOL = re.compile(r"(?i)((web|internet|google|bing|browser)[_.-]?)?search([_.-]?(web|internet))?")
CLOSING_THINK = re.compile(r"(?<![ `'\"])</think>|</think>(?![ `'\".,])")  # not one that is only talked about
DEFAULT_DATA = DataConfig()


class Question(NamedTuple):
    """A prompt, the answer that is expected, and their row, which has that answer under `answer`."""

    turns: list[Message]
    answer: str
    row: Mapping[str, Any]
    location: str = "a question"


class Row(dict[str, Any]):
    """The filled fields of a row or a turn, under lower-case keys. Those that `data` names are moved to `named`."""

    def __init__(self, record: Any, data: DataConfig = DEFAULT_DATA) -> None:
        self.record = dict(require_object(record))
        self.data = data
        self.question_keys = _question_keys(data)
        self.answer_key = data.answer_key
        self.all_keys = set()  # with those of empty fields
        for name, value in record.items():
            key = str(name).strip().casefold()
            if key in self and key not in record and key in header_columns(data):
                raise BadRecord(f"several fields could be {key!r}. Keep one")
            self.all_keys.add(key)
            if key in LIST_KEYS and isinstance(value, str):  # a table holds a list as JSON
                with suppress(ValueError, RecursionError):
                    value = json.loads(value) if value.lstrip().startswith("[") else value
            if value not in (None, "", []) and value == value:  # pandas writes a gap as NaN
                self[name if key in record or key in self else key] = value
        names = filter(None, {*self.question_keys, data.answer_key, data.reasoning_key})
        self.named: dict[Any, Any] = {name: self.pop(name if name in self else name.casefold(), None) for name in names}

    def find(self, *keys: str) -> Any:
        """Return the value of the first of these fields that is filled, or None."""
        return next((self[key] for key in keys if key in self), None)

    def text(self, *keys: str) -> str:
        """Return the string in the first of these fields that is filled, or an empty one."""
        return next((as_text(self[key], key) for key in keys if key in self), "")

    def prompt(self, *keys: str) -> str:
        """Join the fields that `data.question_key` names, or else these, by blank lines and without repeats."""
        fields = self.named if self.question_keys else self
        texts = [as_text(fields[key], key) for key in self.question_keys or keys if fields.get(key) is not None]
        return "\n\n".join(dict.fromkeys(texts))

    def answer(self, *keys: str) -> tuple[str, Any]:
        """Return the name and the value of the field that `data.answer_key` names, or else of the first of these."""
        if self.answer_key:
            return self.answer_key, self.named[self.answer_key]
        return next(((key, self[key]) for key in keys if key in self), ("answer", None))

    def is_learned(self) -> bool:
        """Return False if a field says not to learn this, in the way of any other trainer."""
        flags = {key: str(self[key]).strip().lower() for key in (*LEARN_KEYS, "masked", "label") if key in self}
        has_answer = self.answer_key or self.all_keys & {*ANSWER_KEYS, *TURN_LIST_KEYS, "content", "value"}
        if flags.pop("label", "") == "false" and has_answer:  # a bad example, as in KTO
            return False
        return flags.pop("masked", "") not in ("1", "1.0", "true") and not {"0", "0.0", "false"} & {*flags.values()}

    def refuse_unused_text(self, used: str, allowed: Sequence[str] = SOLUTION_KEYS) -> None:
        """Refuse running text that is no part of `used`, unless the settings say what the prompt is."""
        names = {key.casefold() for key in self.question_keys}
        if (names and names <= self.all_keys) or self.data.ignore_unused_text:
            return
        for key, value in self.items():
            texts = [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str)]
            if key not in allowed and any(_is_sentence(text) for text in texts if repair(text).strip() not in used):
                raise BadRecord(
                    f"the field {key!r} holds text that the model would never see. List the prompt's fields in "
                    "data.question_key, with this one or without it. If it is reasoning, name it in data.reasoning_key"
                )

    def error(self, problem: str, setting: str = "") -> BadRecord:
        """Return an error that also lists the fields, and the setting that can name one."""
        remedy = f". Name the right one in {setting}" if setting else ""
        return BadRecord(f"{problem}. The fields are {list(self.record)[:20]}{remedy}")


def _question_keys(data: DataConfig) -> list[str]:
    return [data.question_key] if isinstance(data.question_key, str) else data.question_key or []


def _is_sentence(text: str) -> bool:
    """Tell running text from a label or an id. Thai, Japanese and Chinese have no spaces between their words."""
    words = re.sub("[\u0e00-\u0eff\u3040-\u9fff]", " x", text).split()
    return len(words) >= 8 or (len(words) >= 4 and words[-1][-1] in ".?!。")


def header_columns(data: DataConfig) -> list[str]:
    """Return the fields by which the header of a table is recognised."""
    named = filter(None, (*_question_keys(data), data.answer_key, data.reasoning_key))
    return [*named, *TURN_LIST_KEYS, *QUESTION_KEYS, *CONTEXT_KEYS, *ANSWER_KEYS, "system", "reasoning"]


def as_text(value: Any, name: str) -> str:
    """Return the value of the field `name` as a string that can be encoded."""
    return repair(require_text(value, name))


@contextmanager
def located(location: str) -> Iterator[None]:
    """Turn a `BadRecord` into an error that says where the record is."""
    try:
        yield
    except BadRecord as problem:
        raise UserError(f"{location}: {problem}.") from None


def read_conversation(row: Row) -> Conversation:
    """Return the conversation in a chat row. It is empty if the row says that none of it is to be learned."""
    turns = _read_prompt(row)
    name, answer = row.answer(*ANSWER_KEYS)
    if answer is not None and not isinstance(answer, list) and turns[-1].role != "assistant":
        answer = [Message("assistant", as_text(answer, name))]
    if isinstance(answer, list):
        completion = read_turns(answer, row)
        if completion[: len(turns)] == turns:  # some completions repeat their prompt
            del completion[: len(turns)]
        turns = [ContextMessage(*turn) for turn in turns] + completion
    while turns and not (turns[-1].role == "assistant" and conversation_text(turns[-1:]).strip()):
        turns.pop()  # nothing after the last answer counts in the loss
    if not turns:
        raise row.error("the row has no answer", "data.answer_key")
    if not turns[-1].reasoning:
        named = as_text(row.named.get(row.data.reasoning_key) or "", "data.reasoning_key")
        turns[-1] = turns[-1]._replace(reasoning=named or row.text(*REASONING_KEYS))
    turns = _with_history(row, turns)
    row.refuse_unused_text(conversation_text(turns), allowed=())
    turns = [_split_reasoning(turn, row.data.reasoning_separator) for turn in turns]
    if not question_text(turns).strip():
        raise row.error("the chat has no prompt")
    for number, turn in enumerate(turns, 1):
        if turn.role in ("user", "assistant") and not turn.content.strip():
            raise row.error(f"turn {number}, by the {turn.role}, is empty")
    while turns and not turns[-1].is_learned:
        turns.pop()
    return tuple(turns) if row.is_learned() else ()


def read_question(row: Row, needs_answer: bool = True) -> Question:
    """Return the question in a row. Its answer is a field, or else a last turn by the assistant."""
    turns = _with_history(row, _read_prompt(row))
    row.refuse_unused_text(conversation_text(turns))
    name, answer = row.answer("answer", *ANSWER_KEYS)
    if turns[-1].role == "assistant":
        last = turns.pop()
        answer = last.content if answer is None else answer
    if isinstance(answer, str):
        turn = _split_reasoning(Message("assistant", repair(answer)), row.data.reasoning_separator)
        answer = turn.content.rpartition("</think>")[2]
    text = str(answer) if isinstance(answer, str | int | float) else ""
    if isinstance(answer, float):
        text = text.removesuffix(".0")  # as a spreadsheet stores a whole number
    if not text.strip() and (needs_answer or (row.answer_key and answer is None)):
        raise row.error(f"the field {name!r} must be a text or a number", "data.answer_key")
    return Question(require_question(turns), text, row.record if answer is None else {**row.record, "answer": answer})


def require_question(turns: list[Message]) -> list[Message]:
    """Return the turns, if they end with something to reply to."""
    if not turns or turns[-1].role not in ("user", "tool") or not turns[-1].content.strip():
        raise BadRecord("there is nothing to reply to. The last turn must be the user's, and have text")
    return turns


def question_text(turns: Sequence[Message]) -> str:
    """Return what the user asks, or else the system prompt. Rows are held out by it, whatever their answers."""
    asked = [turn for turn in turns if turn.role == "user"]
    return conversation_text(asked or [turn for turn in turns if turn.role == "system"])


def conversation_text(turns: Sequence[Message], separator: str = "\n") -> str:
    """Return all the text of a conversation, without a template."""
    return separator.join(text for turn in turns for text in (turn.reasoning, turn.content) if text)


def _read_prompt(row: Row) -> list[Message]:
    first = row.named[row.question_keys[0]] if row.question_keys else row.find(*TURN_LIST_KEYS, *QUESTION_KEYS)
    turns = first or row.find(*TURN_LIST_KEYS)
    if isinstance(turns, list):
        return read_turns(turns, row)
    text = row.prompt(*QUESTION_KEYS, *CONTEXT_KEYS)
    if not text or not (row.question_keys or row.all_keys.intersection(QUESTION_KEYS)):
        raise row.error("the row has no prompt", "data.question_key")
    return [Message("user", text)]


def _with_history(row: Row, turns: list[Message]) -> list[Message]:
    history = row.get("history") or []
    if not isinstance(history, list):
        raise BadRecord("the field 'history' must be a list of turns, or of pairs of a question and an answer")
    earlier = []
    for entry in history:
        is_pair = isinstance(entry, list) and len(entry) == 2
        earlier += [Message("user", entry[0]), Message("assistant", entry[1])] if is_pair else [entry]
    turns = read_turns(earlier, row) + turns
    if "system" in row and turns[0].role != "system":
        turns.insert(0, Message("system", row.text("system")))
    return turns


def read_turns(turns: Sequence[Any], row: Row) -> list[Message]:
    """Read a list of turns that belongs to `row`. One that is not to be learned becomes a `ContextMessage`."""
    messages = []
    for record in turns:
        turn = Row(record._asdict() if isinstance(record, Message) else record)
        role = turn.text("role", "from").strip().casefold()
        role = ROLES.get(role, role)
        if role not in ROLES.values():
            raise turn.error("a turn has no role that is known: system, user, assistant or tool")
        parts = turn.find("content", "value")
        content = "".join(map(_text_part, parts)) if isinstance(parts, list) else turn.text("content", "value")
        reasoning = ""
        if role == "assistant":
            calls = turn.find("tool_calls", "function_call") or []
            content += "".join(map(_search_request, calls if isinstance(calls, list) else [calls]))
            reasoning = turn.text((row.data.reasoning_key or "reasoning_content").casefold(), *REASONING_KEYS)
        if not (content or turn.all_keys & {"content", "value"}):
            raise turn.error(f"a turn of the {role} has no text")
        if not (row.question_keys or row.data.ignore_unused_text):
            turn.refuse_unused_text(content + reasoning, allowed=())
        messages.append((Message if turn.is_learned() else ContextMessage)(role, content, reasoning))
    return messages


def _text_part(record: Any) -> str:
    part = Row(record)
    if part.get("type") in ("thinking", "reasoning"):
        return f"<think>{part.text('thinking', 'text')}</think>"
    if "text" not in part.all_keys:
        raise part.error("only text can be learned, but a turn has another kind of part")
    return part.text("text")


def _search_request(call: Any) -> str:
    """Spell out a tool call that is in OpenAI's layout."""
    function = Row(Row(call).get("function", call))
    with suppress(KeyError, TypeError, ValueError, RecursionError):
        arguments = function["arguments"]
        query = (json.loads(arguments) if isinstance(arguments, str) else arguments)["query"]
        if SEARCH_TOOL.fullmatch(function.get("name", "search")):
            return f"<search_start>{as_text(query, 'query')}<search_end>"
    raise BadRecord(f"the assistant calls {function.get('name')!r}, but the only tool is search, with a query")


def _split_reasoning(turn: Message, separator: str | None) -> Message:
    """Make reasoning of what precedes the separator, or a `</think>` with no opening tag, as DeepSeek-R1 writes."""
    if turn.role != "assistant" or turn.reasoning:
        return turn
    parts = CLOSING_THINK.split(turn.content, maxsplit=1)
    if len(parts) == 1 or "<think>" in parts[0]:
        parts = turn.content.rsplit(separator, 1) if separator else []
    return turn._replace(reasoning=parts[0].strip(), content=parts[1].strip()) if len(parts) == 2 else turn
