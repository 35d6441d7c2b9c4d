"""Task items that are scored by likelihood, how rows become items, and solved examples before them."""

import random
import re
from collections.abc import Callable, Iterable
from itertools import product
from string import ascii_uppercase
from typing import Any, NamedTuple

from config import UserError
from data import BadRecord
from generation.conversations import CONTEXT_KEYS, QUESTION_KEYS, Question, Row, as_list, require_text
from tokenizer.chat import Message

PROMPT_KEYS = (*CONTEXT_KEYS, "query", *QUESTION_KEYS)  # a passage comes before its question
ANSWER_KEYS = ("gold", "answer", "answerkey", "label")
CHOICE_COLUMN = re.compile(r"[a-j]|(option|choice)[ _]?\w", re.IGNORECASE)


class Item(NamedTuple):
    """Each context with each choice is an option. A sole option is right if greedy decoding gives it."""

    contexts: list[str]  # only a schema has several
    choices: list[str]
    answer: int = 0
    delimiter: str = " "
    is_core: bool = False  # whether CORE's conventions apply, or lm-evaluation-harness's

    def options(self) -> list[str]:
        """Return the whole text of each option."""
        return [context + self.delimiter + choice for context, choice in product(self.contexts, self.choices)]


def to_items(rows: Iterable[tuple[str, Any]], read: Callable[[Any], Any]) -> list[Any]:
    """Turn each record into an `Item` or a `Question`. None may be skipped."""
    items = []
    for location, record in rows:
        try:
            item = read(record)
            if isinstance(item, Question):
                item = item._replace(location=location)
            elif item.answer not in range(len(item.options())):
                raise BadRecord("the answer is not one of the choices")
        except (BadRecord, AttributeError, KeyError, TypeError, ValueError) as error:
            problem = error if isinstance(error, BadRecord) else f"not in this task's layout ({error!r})"
            raise UserError(f"{location}: {problem}.") from None
        items.append(item)
    return items


def with_examples(items: list[Any], shots: int, limit: int | None, source: object) -> list[Any]:
    """Return the first `limit` items, each after `shots` of the others, which are drawn as nanochat draws them."""
    if not 0 <= shots < len(items):
        raise UserError(f"{source} has {len(items)} rows, which cannot give an item and {shots} examples.")
    prompted = []
    for index, item in enumerate(items[:limit]):
        drawn = random.Random(1234 + index).sample(range(len(items) - 1), shots)
        examples = [items[other + (other >= index)] for other in drawn]
        if isinstance(item, Item):
            solved = "".join(example.options()[example.answer] + "\n\n" for example in examples)
            prompted.append(item._replace(contexts=[solved + context for context in item.contexts]))
        else:
            turns = [turn for each in examples for turn in (*each.turns, Message("assistant", each.answer))]
            system = [turn for turn in item.turns[:1] if turn.role == "system"]
            earlier = [turn for turn in turns if turn.role != "system"]
            prompted.append(item._replace(turns=system + earlier + item.turns[len(system) :]))
    return prompted


def read_item(row: Row) -> Item | None:
    """Return the item in a row, or None if it has neither choices nor a continuation."""
    choices, labels = _read_choices(row)
    if choices:
        return Item([_read_prompt(row)], choices, _read_answer(row, choices, labels))
    if not row.find("continuation"):
        return None
    continuation = [row.text("continuation")]
    if not row.find("context_options"):
        return Item([_read_prompt(row).strip()], continuation, is_core=True)
    contexts = _texts(row.take(row.find("context_options")))
    return Item(contexts, continuation, _read_answer(row, contexts, []), is_core=True)


def _read_prompt(row: Row) -> str:
    prompt = row.prompt_text(*PROMPT_KEYS)
    if not prompt and "" not in map(row.record.get, PROMPT_KEYS):
        raise BadRecord(f"{row.error('the row has no question')}. Name the one that holds it in data.question_key")
    return prompt


def _read_choices(row: Row) -> tuple[list[str], list[str]]:
    """Return the choices, from a list or from columns A, B and so on, and their labels if they have any."""
    value = row.take(row.find("choices", "options"))
    if isinstance(value, dict):  # as in ARC
        return _texts(value["text"]), value["label"]
    if value is not None:
        return _texts(value), []
    columns = {name.strip()[-1].upper(): name for name in row.unread if CHOICE_COLUMN.fullmatch(name.strip())}
    if "1" in columns:
        raise row.error("numbered choices may count from 0 or 1. Name them A, B and so on")
    answer = str(row.take(row.find(*ANSWER_KEYS, named=row.names.answer))).strip().upper()
    if not {"A", "B"} <= columns.keys() or (columns["A"] == "a" and answer not in columns):  # operands, as in a + b
        return [], []
    return _texts([row.take(columns[letter]) for letter in sorted(columns)]), sorted(columns)


def _texts(value: Any) -> list[str]:
    values = as_list(value) or []
    if len(values) < 2:
        raise BadRecord("the choices must be a list of two or more texts")
    return [require_text(str(each) if isinstance(each, int | float) else each, "choices") for each in values]


def _read_answer(row: Row, choices: list[str], labels: list[str]) -> int:
    name = row.find(*ANSWER_KEYS, named=row.names.answer)
    if name is None:
        raise BadRecord(f"{row.error('the row has no answer')}. Name the one that holds it in data.answer_key")
    answer = row.take(name)
    spelling = answer.strip() if isinstance(answer, str) else str(answer).removesuffix(".0")
    texts = [choice.strip() for choice in choices]
    if spelling in map(str, range(len(choices))) and spelling not in labels:
        if name.strip().casefold() == "gold" or spelling not in texts or texts[int(spelling)] == spelling:
            return int(spelling)
        if not isinstance(answer, str):
            raise BadRecord(f"{spelling} may be a choice or an index. Put it in quotes, or name an index 'gold'")
    letters = labels or list(ascii_uppercase[: len(choices)])
    for names in (labels, texts, letters, [letter.lower() for letter in letters]):
        if spelling in names:
            return names.index(spelling)
    raise BadRecord(f"the answer {answer!r} is not an index from 0, a letter or one of the choices")
