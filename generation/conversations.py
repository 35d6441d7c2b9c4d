"""The one reader of chat rows and questions, so that tuning, rewards and scores all make the same prompt of a row.

Nothing that is missing becomes an empty text, and no running text is dropped in silence. Both raise `BadRecord`.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from config import DataConfig
from data import BadRecord
from tokenizer.chat import ContextMessage, Conversation, Message

TURN_LIST_KEYS = ("messages", "conversations", "conversation")
QUESTION_KEYS = ("instruction", "question", "prompt")
CONTEXT_KEYS = ("context", "input", "passage")
ANSWER_KEYS = ("response", "output", "answer", "completion")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
SOLUTION_KEYS = (*ANSWER_KEYS, *REASONING_KEYS, "solution", "explanation", "rationale")  # no part of a question
# With 0 or false in one of these, other trainers leave out a turn or a row.
LEARN_KEYS = ("weight", "train", "training", "trainable", "learn", "loss", "loss_mask", "kto_tag")
ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt"),
    "tool": ("tool", "search", "observation"),
}
SEARCH_TOOL = re.compile(r"((web|internet|google|bing|browser)[_.-]?)?search([_.-]?(web|internet))?", re.IGNORECASE)
# The end of a thought whose start was part of the prompt. A tag between spaces or quotes is only being talked about.
CLOSING_THINK = re.compile(r"(?<![ `'\"])</think>|</think>(?![ `'\".,])")
UNSPACED_WORDS = re.compile("[\u0e00-\u0eff\u3040-\u9fff]{7}")  # Thai, Lao, Japanese or Chinese


class FieldNames(NamedTuple):
    """The fields that the settings name. Each of them loses its usual meaning."""

    question: Sequence[str] = ()
    answer: str | None = None
    reasoning: str | None = None
    separator: str | None = None  # between the reasoning and the answer, within one field

    @classmethod
    def of(cls, data: DataConfig) -> "FieldNames":
        """Return the names in a run's settings."""
        question = [data.question_key] if isinstance(data.question_key, str) else data.question_key or []
        return cls(question, data.answer_key, data.reasoning_key, data.reasoning_separator)

    def named(self) -> list[str]:
        """Return all the fields that are named."""
        return [name for name in (*self.question, self.answer, self.reasoning) if name]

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
        if not isinstance(record, Mapping):
            raise BadRecord(f"expected an object with named fields, not {str(record)[:40]!r}")
        self.record = {str(name): value for name, value in record.items()}
        self.names = names or FieldNames()
        self.reserved = [name.casefold() for name in self.names.named()]
        self.keys = {name.strip().casefold() for name in self.record}
        # NaN, which differs from itself, is how pandas writes a gap.
        self.unread = {name for name, value in self.record.items() if value not in (None, "", []) and value == value}
        self.filled: dict[str, list[str]] = {}
        for name in sorted(self.unread):
            self.filled.setdefault(name.strip().casefold(), []).append(name)

    def find(self, *keys: str, named: str | None = None) -> str | None:
        """Return the row's own spelling of the `named` field, or else of the first of `keys` that has a value."""
        for key in [named] if named else [key for key in keys if key not in self.reserved]:
            matches = self.filled.get(key.strip().casefold(), [])
            if len(matches) > 1 and key not in matches:
                raise BadRecord(f"the fields {matches} could each be {key!r}. Rename all but one")
            if matches:
                return key if key in matches else matches[0]
        return None

    def take(self, name: str | None) -> Any:
        """Return the value of a field that `find` has given, which now counts as read."""
        self.unread -= {name}
        return self.record.get(name)

    def text(self, *keys: str, named: str | None = None) -> str:
        """Return the string in the field that `find` gives, or an empty one."""
        name = self.find(*keys, named=named)
        return require_text(self.take(name), name) if name else ""

    def prompt_text(self, *more_keys: str) -> str:
        """Return the fields of the prompt, joined by blank lines and without repeats."""
        usual = [self.find(key) for key in (*more_keys, *QUESTION_KEYS, *CONTEXT_KEYS)]
        names = filter(None, [self.find(named=key) for key in self.names.question] or usual)
        return "\n\n".join(dict.fromkeys(require_text(_join_lines(self.take(name)), name) for name in names))

    def is_learned(self) -> bool:
        """Return False if a field says not to learn this turn or row."""
        values = {key: str(self.take(self.find(key))).strip().lower() for key in (*LEARN_KEYS, "masked")}
        has_answer = self.find(*ANSWER_KEYS, *TURN_LIST_KEYS, "content", "value") or self.names.answer
        if has_answer and str(self.take(self.find("label"))).lower() == "false":  # a bad example, as in KTO
            return False
        return values.pop("masked") not in ("1", "1.0", "true") and not {"0", "0.0", "false"} & {*values.values()}

    def refuse_unused_text(self, used_text: str = "", hides_solution: bool = True) -> None:
        """Refuse a field of running text that has not been read, unless the settings say what the prompt is."""
        if self.names.question and self.keys >= {key.casefold() for key in self.names.question}:
            return
        solutions = [self.find(named=key) for key in (*SOLUTION_KEYS, self.names.reasoning) if hides_solution]
        for name in sorted(self.unread.difference(solutions)):
            text = _join_lines(self.record[name])
            if isinstance(text, str) and _is_running_text(text) and text.strip() not in used_text:
                raise BadRecord(
                    f"the field {name!r} holds text that the model would never see. List the fields of the prompt in "
                    "data.question_key, with this one or without it. If it is reasoning, name it in data.reasoning_key"
                )

    def error(self, problem: str) -> BadRecord:
        """Return an error that also lists the fields."""
        return BadRecord(f"{problem}. The fields are {list(self.record)[:20]}")


def as_list(value: Any) -> list[Any] | None:
    """Return the value if it is a list, which a table holds as JSON text."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    return value if isinstance(value, list) else None


def require_text(value: Any, name: str) -> str:
    """Return the value of the field `name`, if it is a string."""
    if not isinstance(value, str):
        raise BadRecord(f"the field {name!r} must be a string, but is {json.dumps(value, default=str)[:40]}")
    return value.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")  # half an emoji becomes U+FFFD


def _join_lines(value: Any) -> Any:
    is_lines = isinstance(value, list) and all(isinstance(line, str) for line in value)
    return "\n".join(value) if is_lines else value


def _is_running_text(text: str) -> bool:
    """Tell a sentence from a label, a title or an id."""
    words = text.split()
    return len(words) >= 8 or (len(words) >= 4 and words[-1][-1] in ".?!") or bool(UNSPACED_WORDS.search(text))


def read_conversation(record: Any, names: FieldNames) -> Conversation:
    """Return the conversation in a chat row. It is empty if the row says that none of it is to be learned."""
    row = Row(record, names)
    earlier = _read_history(row)
    turns = _read_exchange(row)
    name = row.find(*ANSWER_KEYS, named=names.answer)
    if name and (isinstance(record[name], list) or turns[-1].role != "assistant"):
        answer = _read_turns(row.take(name), names) if isinstance(record[name], list) else []
        answer = answer or [Message("assistant", row.text(named=name))]
        if answer[: len(turns)] == turns:  # some completions repeat their prompt
            answer = answer[len(turns) :]
        turns = [*(ContextMessage(*turn) if turn.role == "assistant" else turn for turn in turns), *answer]
    while turns and not (turns[-1].role == "assistant" and (turns[-1].content + turns[-1].reasoning).strip()):
        turns.pop()  # nothing after the last answer counts in the loss
    if not turns:
        raise BadRecord(f"{row.error('the row has no answer')}. Name the one that holds it in data.answer_key")
    if not turns[-1].reasoning:
        turns[-1] = turns[-1]._replace(reasoning=row.text(named=names.reasoning) or row.text(*REASONING_KEYS))
    turns = with_system(earlier + turns, row.text("system"))
    row.refuse_unused_text(conversation_text(turns), hides_solution=False)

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
    turns = with_system(_read_history(row) + _read_exchange(row), row.text("system"))
    whole_text = conversation_text(turns)
    value = turns.pop().content if turns[-1].role == "assistant" else None
    _require_question(turns)
    name = row.find("answer", *ANSWER_KEYS, named=names.answer)
    if name:
        value = row.take(name)
    if isinstance(value, str):
        answer = Message("assistant", require_text(value, "answer"))
        value = _split_reasoning(answer, names.separator).content.rpartition("</think>")[2]
    text = str(value) if isinstance(value, str | int) else ""
    if isinstance(value, float):
        text = str(value).removesuffix(".0")  # as a spreadsheet stores a whole number
    if not text.strip() and (needs_answer or (names.answer and value is None)):
        problem = row.error(f"the field {name or names.answer or 'answer'!r} must be a text or a number")
        raise BadRecord(f"{problem}. Name the one that holds the answer in data.answer_key")
    row.refuse_unused_text(whole_text)
    return Question(turns, text, record if value is None else {**record, "answer": value})


def as_turns(conversation: Any) -> list[Message]:
    """Return a caller's question, or list of turns, as turns to reply to."""
    if isinstance(conversation, str):
        conversation = [Message("user", conversation)]
    if not isinstance(conversation, Sequence) or isinstance(conversation, Message):
        raise BadRecord(f"expected a question as a string, or a list of turns, not {str(conversation)[:40]}")
    return _require_question(_read_turns(conversation, FieldNames()))


def _require_question(turns: list[Message]) -> list[Message]:
    if not turns or turns[-1].role not in ("user", "tool") or not turns[-1].content.strip():
        raise BadRecord("there is nothing to reply to. The last turn must be the user's, and have text")
    return turns


def with_system(turns: list[Message], system: str | None) -> list[Message]:
    """Return the turns after this system prompt, unless they have their own."""
    return [Message("system", system), *turns] if system and turns[0].role != "system" else turns


def question_text(turns: Sequence[Message]) -> str:
    """Return what the user asks, or else the system prompt. Rows are held out by it, whatever their answers."""
    asked = [turn for turn in turns if turn.role == "user"]
    return conversation_text(asked or [turn for turn in turns if turn.role == "system"])


def conversation_text(turns: Sequence[Message]) -> str:
    """Return all the text of a conversation, without a template."""
    return "\n".join(text for turn in turns for text in (turn.reasoning, turn.content) if text)


def _read_history(row: Row) -> list[Message]:
    """Read earlier exchanges, which are turns, or pairs of a question and an answer as in Alpaca's layout."""
    name = row.find("history")
    entries = as_list(row.take(name)) if name else []
    if entries is None:
        raise BadRecord(f"the field {name!r} must be a list of turns, or of pairs of a question and an answer")
    turns = []
    for entry in entries:
        is_pair = isinstance(entry, list) and len(entry) == 2
        turns += [Message("user", entry[0]), Message("assistant", entry[1])] if is_pair else [entry]
    return _read_turns(turns, row.names)


def _read_exchange(row: Row) -> list[Message]:
    """Read the row's own turns: a list of them, or the fields of a prompt."""
    named = row.find(named=row.names.question[0]) if row.names.question else None
    name = named or row.find(*TURN_LIST_KEYS) or (None if row.names.question else row.find(*QUESTION_KEYS))
    value = row.record.get(name)
    if name and name.strip().casefold() in TURN_LIST_KEYS:
        value = as_list(value) or value
    if isinstance(_join_lines(value), list):
        row.take(name)
        return _read_turns(value, row.names)
    has_question = row.names.question or row.keys.intersection(QUESTION_KEYS)
    text = row.prompt_text() if has_question else ""
    if not text:
        raise BadRecord(f"{row.error('the row has no prompt')}. Name the one that holds it in data.question_key")
    return [Message("user", text)]


def _read_turns(turns: Sequence[Any], names: FieldNames) -> list[Message]:
    return [_read_turn(Row(turn._asdict() if isinstance(turn, Message) else turn), names) for turn in turns]


def _read_turn(turn: Row, names: FieldNames) -> Message:
    spelling = turn.text("role", "from")
    role = next((role for role, spellings in ROLES.items() if spelling.strip().casefold() in spellings), None)
    if role is None:
        raise turn.error(f"unknown role {spelling!r}. Use {', '.join(ROLES)}" if spelling else "a turn has no role")
    content, reasoning = _read_content(turn)
    if role == "assistant":
        calls = turn.take(turn.find("tool_calls", "function_call")) or []
        content += "".join(map(_search_request, calls if isinstance(calls, list) else [calls]))
        reasoning = turn.text(named=names.reasoning) or turn.text(*REASONING_KEYS) or reasoning
    if not (content or reasoning or turn.keys & {"content", "value"}):
        raise turn.error(f"a turn of the role {spelling!r} has no text")
    if not names.question:
        turn.refuse_unused_text(content + reasoning, hides_solution=False)
    return Message(role, content, reasoning) if turn.is_learned() else ContextMessage(role, content, reasoning)


def _read_content(turn: Row) -> tuple[str, str]:
    """Return a turn's text and its thought. Its content is a string, or a list of typed parts."""
    parts = turn.take(turn.find("content", "value"))
    if not isinstance(parts, list):
        return turn.text("content", "value"), ""
    text = thought = ""
    for part in map(Row, parts):
        if part.text("type") in ("thinking", "reasoning"):
            thought += part.text("thinking", "text")
        elif part.text("type") in ("text", "input_text", "output_text") or part.find("text"):
            text += part.text("text")
        else:
            raise BadRecord(f"only text can be learned, but a turn has the part {str(part.record)[:60]}")
    return text, thought


def _search_request(call: Any) -> str:
    """Spell out a tool call that is in OpenAI's layout."""
    function = Row(Row(call).record.get("function") or call)
    tool = function.text("name")
    if tool and not SEARCH_TOOL.fullmatch(tool):
        raise BadRecord(f"the assistant calls the tool {tool!r}, but the only tool that can be learned is search")
    try:
        arguments = function.record["arguments"]
        query = (json.loads(arguments) if isinstance(arguments, str) else arguments)["query"]
    except (KeyError, TypeError, ValueError, RecursionError):
        raise BadRecord("the only tool is search, so a tool call needs arguments with a query") from None
    return f"<search_start>{require_text(query, 'query')}<search_end>"


def _split_reasoning(turn: Message, separator: str | None) -> Message:
    """Make reasoning of what precedes the separator, or a `</think>` with no opening tag, as DeepSeek-R1 writes."""
    if turn.role != "assistant" or turn.reasoning:
        return turn
    end = CLOSING_THINK.search(turn.content)
    if end and "<think>" not in turn.content[: end.start()]:
        return turn._replace(content=turn.content[end.end() :].strip(), reasoning=turn.content[: end.start()].strip())
    if separator and separator in turn.content:
        reasoning, _, answer = turn.content.rpartition(separator)
        return turn._replace(content=answer.strip(), reasoning=reasoning.strip())
    return turn
