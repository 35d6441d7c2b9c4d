"""From a chat row to a conversation. Three rules hold for every layout.

A field that is not used is reported once. A field that says not to learn something is obeyed. A prompt or an answer
that is missing makes the row a bad record.
"""

from collections.abc import Mapping
from typing import Any

from config import DataConfig, notice
from data.chat.turns import REASONING_KEYS, Fields, read_turn, split_reasoning, split_unopened_thought
from data.corpus import Corpus
from data.readers import BadRecord
from data.records import TURN_LIST_KEYS, as_list, require_text
from tokenizer import ContextMessage, Conversation, Message

QUESTION_KEYS = ("instruction", "question", "prompt")
CONTEXT_KEYS = ("context", "input")
ANSWER_KEYS = ("response", "output", "answer", "completion")
MAX_REPORTED = 30  # notices, since every row might have other fields


def chat_columns(config: DataConfig) -> list[str]:
    """The fields by which the header of a table of chats is recognised."""
    return [*_named_keys(config), *TURN_LIST_KEYS, "system", "reasoning", *QUESTION_KEYS, *CONTEXT_KEYS, *ANSWER_KEYS]


def _named_keys(config: DataConfig) -> list[str]:
    return [key for key in (config.question_key, config.answer_key, config.reasoning_key) if key]


class ConversationReader:
    """Reads the chat rows of a corpus, which remembers what has been reported about them."""

    def __init__(self, corpus: Corpus, reserves_named_fields: bool) -> None:
        self.corpus, self.config, self.reported = corpus, corpus.config, corpus.reported
        self.reserved = [key.casefold() for key in _named_keys(self.config) if reserves_named_fields]

    def read(self, record: Mapping[str, Any]) -> Conversation:
        """The conversation in a row. It is empty if the row says that none of it is to be learned."""
        row = Fields(record, self.reserved)
        messages = [*self._history(row), *self._exchange(row)]
        if all(message.role != "system" for message in messages[:1]) and (system := row.text("system")):
            messages.insert(0, Message("system", system))
        while messages and not (messages[-1].role == "assistant" and _has_text(messages[-1])):
            messages.pop()  # nothing after the last answer counts in the loss
        if not messages:
            raise BadRecord(f"the chat has no answer from the assistant. The row's fields are {row.describe()}")
        if not messages[-1].reasoning:
            reasoning = row.text(*REASONING_KEYS, named=self.config.reasoning_key)
            messages[-1] = messages[-1]._replace(reasoning=reasoning)
        messages = [split_unopened_thought(message) for message in messages]
        if separator := self.config.reasoning_separator:
            messages = [split_reasoning(message, separator) for message in messages]
        _check_nothing_is_missing(messages, row)

        is_learned = row.is_learned()
        self._report_unused(row, "row", "data.question_key, data.answer_key or data.reasoning_key")
        while messages and not (is_learned and messages[-1].is_learned):
            messages.pop()
        if not messages:
            self.corpus.report_once("Chat rows that are marked as not to be learned are left out.")
        return tuple(messages)

    def _history(self, row: Fields) -> list[Message]:
        """Earlier exchanges: pairs of a question and an answer, as in Alpaca's layout, or turns."""
        name = row.name_of("history")
        if name is None:
            return []
        entries = as_list(row.take(name))
        if entries is None:
            raise BadRecord(f"the field {name!r} must be a list of turns, or of pairs of a question and an answer")
        messages = []
        for entry in entries:
            if isinstance(entry, list) and len(entry) == 2:
                question, answer = (require_text(text, name) for text in entry)
                messages += [Message("user", question), Message("assistant", answer)]
            else:
                messages += self._turns([entry])
        return messages

    def _exchange(self, row: Fields) -> list[Message]:
        """The row's own turns: a list of them, or a prompt and an answer, each of which may be a list."""
        question_key, answer_key = self.config.question_key, self.config.answer_key
        name = row.name_of(*TURN_LIST_KEYS)
        if name and not row.name_of(named=question_key) and (turns := as_list(row.record[name])) is not None:
            row.take(name)
            return self._turns(turns)

        names = [row.name_of(named=question_key)] if question_key else map(row.name_of, QUESTION_KEYS + CONTEXT_KEYS)
        questions = [name for name in names if name]
        answer = row.name_of(named=answer_key) if answer_key else row.name_of(*ANSWER_KEYS)
        has_question_field = question_key or any(key in QUESTION_KEYS for key in row.plain_names)
        if not (questions and has_question_field and answer):
            missing = "answer" if questions and has_question_field else "prompt"
            raise BadRecord(
                f"the row has no {missing}. Its fields are {row.describe()}. "
                "To say which hold the prompt and the answer, set data.question_key and data.answer_key"
            )
        if isinstance(row.record[questions[0]], list):  # the answers within a prompt are only its context
            turns = self._turns(row.take(questions[0]))
            prompt = [ContextMessage(*turn) if turn.role == "assistant" else turn for turn in turns]
        else:
            texts = dict.fromkeys(require_text(row.take(name), name) for name in questions)  # without repeats
            prompt = [Message("user", "\n\n".join(texts))]
        if not isinstance(row.record[answer], list):
            return [*prompt, Message("assistant", require_text(row.take(answer), answer))]
        completion = self._turns(row.take(answer))
        repeats_prompt = completion[: len(prompt)] == prompt
        return prompt + (completion[len(prompt) :] if repeats_prompt else completion)

    def _turns(self, turns: list[Any]) -> list[Message]:
        messages = []
        for turn in map(Fields, turns):
            messages.append(read_turn(turn, self.config.reasoning_key))
            self._report_unused(turn, "turn", "data.reasoning_key")
        return messages

    def _report_unused(self, fields: Fields, kind: str, settings: str) -> None:
        new = [name for name in fields.unused() if f"{kind} {name}" not in self.reported]
        if new and len(self.reported) < MAX_REPORTED:
            self.reported.update(f"{kind} {name}" for name in new)
            names = ", ".join(map(repr, new))
            notice(f"These fields of a chat {kind} are not used: {names}. To use one, name it in {settings}.")


def _has_text(message: Message) -> bool:
    return bool((message.content + message.reasoning).strip())


def _check_nothing_is_missing(messages: list[Message], row: Fields) -> None:
    if not any(message.role in ("user", "system") and _has_text(message) for message in messages):
        raise BadRecord(f"the chat has no prompt. The row's fields are {row.describe()}")
    for number, message in enumerate(messages, 1):
        if message.role in ("user", "assistant") and not message.content.strip():
            raise BadRecord(f"turn {number}, by the {message.role}, is empty. The row's fields are {row.describe()}")
