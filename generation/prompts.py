"""From rows and conversations to prompts of ids. Whatever cannot be answered raises `BadRecord`."""

from collections.abc import Mapping, Sequence
from typing import Any

from data.chat.conversations import CONTEXT_KEYS, QUESTION_KEYS
from data.chat.turns import Fields, read_turn
from data.readers import BadRecord
from data.records import TURN_LIST_KEYS, as_list, repair, require_text
from generation.replies import Prompt, encode_conversation, encode_text  # noqa: F401
from tokenizer.chat import Message

PROMPT_COLUMNS = ("question", *QUESTION_KEYS, *CONTEXT_KEYS, *TURN_LIST_KEYS, "system")


def read_turns(record: Mapping[str, Any]) -> list[Message]:
    """The conversation in a row. Its fields make the same prompt as those of a chat row do in training."""
    row = Fields(record)
    name = row.name_of(*TURN_LIST_KEYS, *QUESTION_KEYS)
    if name is None:
        raise BadRecord(f"the row has no question, prompt or messages. Its fields are {row.describe()}")
    if row.name_of("history"):
        raise BadRecord("the field 'history' is not read here. Give all the turns as 'messages'")
    conversation = record[name]
    if row.name_of(*TURN_LIST_KEYS):
        conversation = turns if (turns := as_list(conversation)) is not None else conversation
    elif not isinstance(conversation, list):
        names = filter(None, map(row.name_of, (*QUESTION_KEYS, *CONTEXT_KEYS)))
        conversation = "\n\n".join(dict.fromkeys(require_text(record[each], each) for each in names))
    return with_system(_as_turns(conversation), row.text("system"))


def with_system(turns: list[Message], system: str | None) -> list[Message]:
    """The turns after this system prompt, unless they have their own."""
    return [Message("system", str(repair(system))), *turns] if system and turns[0].role != "system" else turns


def _as_turns(conversation: Any) -> list[Message]:
    if isinstance(conversation, str):
        conversation = [Message("user", conversation)]
    if not isinstance(conversation, Sequence) or isinstance(conversation, Message):
        raise BadRecord(f"expected a question as a string, or a list of turns, not {str(conversation)[:40]}")
    turns = [turn if isinstance(turn, Message) else read_turn(Fields(turn), None) for turn in conversation]
    if not turns or turns[-1].role not in ("user", "tool") or not turns[-1].content.strip():
        raise BadRecord("there is nothing to reply to. The last turn must be the user's, and have text")
    return list(repair(tuple(turns)))  # type: ignore[arg-type]
