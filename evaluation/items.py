"""Task items that are scored by likelihood, how rows become items, and solved examples before them."""

import random
import re
from collections.abc import Callable, Iterable
from itertools import product
from string import ascii_uppercase
from typing import Any, NamedTuple

from config import UserError
from data import BadRecord
from generation.conversations import CONTEXT_KEYS, QUESTION_KEYS, Row, as_text, located
from tokenizer.chat import Message

PROMPT_KEYS = (*CONTEXT_KEYS, "query", *QUESTION_KEYS)  # a passage comes before its question
CHOICE_COLUMN = re.compile(r"[a-j]|(option|choice)[ _]?\w")


class Item(NamedTuple):
    """Each context with each choice is an option. A sole option is right if greedy decoding gives it."""

    contexts: list[str]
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
        with located(location):
            try:
                item = read(record)
                if isinstance(item, Item) and item.answer not in range(len(item.options())):
                    raise BadRecord("the answer is not one of the choices")
                items.append(item if isinstance(item, Item) else item._replace(location=location))
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                raise BadRecord(f"not in this task's layout ({error!r})") from None
    return items


def with_examples(items: list[Any], shots: int, limit: int | None, source: object) -> list[Any]:
    """Return the first `limit` items, each after `shots` of the others, which are drawn as nanochat draws them."""
    if not 0 <= shots < len(items):
        problem = f"{len(items)} rows, which cannot give an item and {shots} examples" if items else "no rows"
        raise UserError(f"{source} has {problem}.")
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
    name, answer = row.answer("gold", "answer", "answerkey", "label")
    choices, labels = _read_choices(row, answer)
    if not choices and "continuation" not in row:
        return None
    is_schema = not choices and "context_options" in row
    contexts = _texts(row["context_options"]) if is_schema else [row.prompt(*PROMPT_KEYS)]
    if contexts == [""] and "" not in map(row.record.get, PROMPT_KEYS):
        raise row.error("the row has no question", "data.question_key")
    if not choices and not is_schema:
        return Item([contexts[0].strip()], [row.text("continuation")], is_core=True)
    if answer is None:
        raise row.error("the row has no answer", "data.answer_key")
    index = _find_answer(answer, choices or contexts, labels, is_index=name.lower() == "gold")
    return Item(contexts, choices or [row.text("continuation")], index, is_core=is_schema)


def _read_choices(row: Row, answer: Any) -> tuple[list[str], list[str]]:
    """Return the choices, from a list or from columns A, B and so on, and their labels if they have any."""
    value = row.find("choices", "options")
    if isinstance(value, dict):  # as in ARC
        return _texts(value["text"]), value["label"]
    if value is not None:
        return _texts(value), []
    columns = {key[-1].upper(): row[key] for key in row if CHOICE_COLUMN.fullmatch(key)}
    if "1" in columns:
        raise row.error("numbered choices may count from 0 or 1. Name them A, B and so on")
    are_operands = "a" in row.record and str(answer).strip().upper() not in columns  # as in a + b
    if are_operands or not {"A", "B"} <= columns.keys():
        return [], []
    return _texts([columns[letter] for letter in sorted(columns)]), sorted(columns)


def _texts(values: Any) -> list[str]:
    if not isinstance(values, list) or len(values) < 2:
        raise BadRecord("the choices must be a list of two or more texts")
    return [as_text(str(each) if isinstance(each, int | float) else each, "choices") for each in values]


def _find_answer(answer: Any, choices: list[str], labels: list[str], is_index: bool) -> int:
    spelling = answer.strip() if isinstance(answer, str) else str(answer).removesuffix(".0")
    texts = [choice.strip() for choice in choices]
    if spelling in map(str, range(len(choices))) and spelling not in labels:
        if is_index or spelling not in texts or texts[int(spelling)] == spelling:
            return int(spelling)
        if not isinstance(answer, str):
            raise BadRecord(f"{spelling} may be a choice or an index. Put it in quotes, or name an index 'gold'")
    letters = labels or list(ascii_uppercase[: len(choices)])
    for names in (labels, texts, letters, [letter.lower() for letter in letters]):
        if spelling in names:
            return names.index(spelling)
    raise BadRecord(f"the answer {answer!r} is not an index from 0, a letter or one of the choices")
