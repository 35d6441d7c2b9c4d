"""Task items that are scored by likelihood, and how a row of a file becomes one."""

import random
import re
import unicodedata
from collections.abc import Callable
from itertools import product
from string import ascii_uppercase
from typing import Any, NamedTuple

from config import UserError
from data import BadRecord
from generation.conversations import CONTEXT_KEYS, QUESTION_KEYS, REASONING_KEYS, FieldNames, Row, as_list, require_text

PROMPT_KEYS = (*CONTEXT_KEYS, "query", *QUESTION_KEYS)  # a passage comes before its question
ANSWER_KEYS = ("gold", "answer", "answerKey", "label")
LETTER_COLUMN = re.compile("((option|choice|answer|op)[ _]?)?[a-j]", re.IGNORECASE)
UNSPACED_SCRIPT = re.compile("CJK|IDEOGRAPHIC|HIRAGANA|KATAKANA|THAI|LAO |KHMER|MYANMAR|TIBETAN")  # in Unicode's names


class Item(NamedTuple):
    """Each context with each choice is an option. A sole option is right if it is the model's greedy continuation."""

    contexts: list[str]  # only a schema has several, and then one choice
    choices: list[str]
    answer: int = 0  # the index of the right option
    delimiter: str = " "  # between a context and a choice
    is_core: bool = False  # whether CORE's conventions apply, and not lm-evaluation-harness's

    def options(self) -> list[str]:
        """Return the whole text of each option."""
        return [context + self.delimiter + choice for context, choice in product(self.contexts, self.choices)]

    def after(self, examples: list["Item"]) -> "Item":
        """Return this item after solved examples, each of which ends in a blank line."""
        solved = "".join(example.options()[example.answer] + "\n\n" for example in examples)
        return self._replace(contexts=[solved + context for context in self.contexts])


def to_items(rows: list[tuple[str, Any]], read: Callable[[Row], Any], names: FieldNames) -> list[Any]:
    """Turn rows into items, or into questions that know their location. No row may be skipped."""
    items = []
    for location, record in rows:
        try:
            item = read(Row(record, names))
            if item is None:
                raise BadRecord("the row has no choices")
        except BadRecord as problem:
            raise UserError(f"{location}: {problem}.") from None
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(f"{location}: not in this task's layout ({error!r}).") from None
        items.append(item if isinstance(item, Item) else item._replace(location=location))
    return items


def with_examples(items: list[Any], shots: int, limit: int | None, source: str) -> list[Any]:
    """Return the first `limit` items or questions, each after `shots` of the others, drawn as nanochat draws them."""
    if len(items) <= shots:
        raise UserError(f"{source} has {len(items)} rows, and needs at least {shots + 1}.")
    prompted = []
    for index, item in enumerate(items[:limit]):
        others = random.Random(1234 + index).sample(range(len(items) - 1), shots)
        prompted.append(item.after([items[other + (other >= index)] for other in others]))
    return prompted


def read_item(row: Row) -> Item | None:
    """Return the item in a row, or None if it has neither choices nor a continuation."""
    choices, labels = _read_choices(row)
    if row.find("context_options"):
        contexts = _texts(row.take(row.find("context_options")))
        item = Item(contexts, [_continuation(row)], _read_answer(row, contexts, []), is_core=True)
    elif choices:
        item = Item([_prompt(row)], choices, _read_answer(row, choices, labels))
    elif row.find("continuation"):
        item = Item([_prompt(row).strip()], [_continuation(row)], is_core=True)
    else:
        return None
    for key in ("answer", "solution", "explanation", "rationale", *REASONING_KEYS):  # no part of a question
        row.take(row.find(key))
    row.refuse_unused_text()
    return item


def own_delimiter(row: Row, item: Item) -> str:
    """Return the row's `delimiter`, or else a space, unless the text is in a script that has no spaces."""
    if row.find("delimiter") or row.record.get("delimiter") == "":
        return row.text("delimiter")
    letters = [letter for letter in item.choices[0] + item.contexts[0] if letter.isalpha()]
    return "" if letters and UNSPACED_SCRIPT.search(unicodedata.name(letters[-1], "")) else " "


def _prompt(row: Row) -> str:
    prompt = row.prompt_text(*PROMPT_KEYS)
    is_blank = any(value == "" and name.strip().casefold() in PROMPT_KEYS for name, value in row.record.items())
    if not prompt and not is_blank:
        raise BadRecord(f"{row.error('the row has no question')}. Name the one that holds it in data.question_key")
    return prompt


def _continuation(row: Row) -> str:
    if not row.find("continuation"):
        raise row.error("the row has no continuation")
    return _text(row.take(row.find("continuation")), "continuation")


def _read_choices(row: Row) -> tuple[list[str], list[str]]:
    """Return the choices, and their labels if the row gives any. They are a list, or columns A, B and so on."""
    value = row.take(row.find("choices", "options"))
    if isinstance(value, dict):  # {"text": [...], "label": [...]} as in ARC, or {"A": ..., "B": ...}
        return _texts(value.get("text", [*value.values()])), list(map(str, value.get("label", value)))
    if value is not None:
        return _texts(value), []
    if row.find("option1", "option_1", "choice1", "choice_1"):  # their answers count from 0 or from 1
        raise row.error("numbered choices are ambiguous. Name them A, B and so on, or list them in 'choices'")
    columns = {name.strip()[-1].upper(): name for name in row.unread if LETTER_COLUMN.fullmatch(name.strip())}
    answer = row.record.get(row.find(*ANSWER_KEYS, named=row.names.answer) or "")
    are_operands = columns.get("A") == "a" and str(answer).strip().upper() not in columns  # as in a + b
    if are_operands or not {"A", "B"} <= columns.keys():
        return [], []
    return _texts([row.take(columns[letter]) for letter in sorted(columns)]), sorted(columns)


def _texts(value: Any) -> list[str]:
    values = as_list(value) or []
    if len(values) < 2:
        raise BadRecord(f"the choices must be a list of two or more texts, not {str(value)[:40]}")
    return [_text(each, "choices") for each in values]


def _text(value: Any, name: str) -> str:
    return require_text(str(value) if isinstance(value, int | float) else value, name)


def _read_answer(row: Row, choices: list[str], labels: list[str]) -> int:
    """An answer is one of the row's labels, an index from 0, the text of a choice, or a letter."""
    name = row.find(*ANSWER_KEYS, named=row.names.answer)
    if name is None:
        raise BadRecord(f"{row.error('the row has no answer')}. Name the one that holds it in data.answer_key")
    answer = row.take(name)
    indices = [str(index) for index in range(len(choices))]
    texts = [choice.strip() for choice in choices]
    spelling = answer.strip() if isinstance(answer, str) else str(answer).removesuffix(".0")
    if name.strip().casefold() == "gold" and spelling in indices:
        return int(spelling)
    if isinstance(answer, bool):
        texts = [text.capitalize() for text in texts]
    if not isinstance(answer, str) and spelling in indices and spelling in texts and texts[int(spelling)] != spelling:
        raise BadRecord(
            f"the answer {spelling} could be the choice {spelling!r}, or the index of the choice "
            f"{choices[int(spelling)]!r}. For the first, put it in quotes. For an index, name the field 'gold'"
        )
    letters = labels or list(ascii_uppercase[: len(choices)])
    for names in (labels, texts, indices, letters, [letter.lower() for letter in letters]):
        if spelling in names:
            return names.index(spelling)
    raise BadRecord(f"the answer {answer!r} is not an index from 0, a letter or the text of one of the choices")
