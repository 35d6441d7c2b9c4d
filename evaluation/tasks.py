"""Loading tasks from the Hub or from files. The built-in prompts are lm-evaluation-harness's."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from config import DataConfig, SourceConfig, UserError, require_list
from data import find_files, read_rows
from evaluation.answers import Gsm8kQuestion
from evaluation.core import Core, load_core
from evaluation.items import Item, read_item, to_items, with_examples
from generation.conversations import DEFAULT_DATA, SOLUTION_KEYS, Question, Row, header_columns, read_question

Task = Core | list[Any]  # of `Item`s or of `Question`s
COLUMNS = ("text", "query", "choices", "gold", "continuation", "goal", "sentence_good")  # of a table's header
UNSPACED_SCRIPT = re.compile("CJK|IDEOGRAPHIC|HIRAGANA|KATAKANA|THAI|LAO |KHMER|MYANMAR|TIBETAN")  # in Unicode's names


def _own_layout(data: DataConfig, record: Any) -> Item | Question:
    row = Row(record, data)
    # A run's settings may name the fields of its training data, which a task need not have.
    if all(row.named[key] is None for key in row.question_keys):
        row.question_keys = []
    if row.named.get(row.answer_key) is None:
        row.answer_key = None
    item = read_item(row)
    if item is None:
        return read_question(row)
    row.refuse_unused_text("\n".join(item.contexts + item.choices), allowed=(*SOLUTION_KEYS, "delimiter"))
    if "delimiter" in row or record.get("delimiter") == "":
        return item._replace(delimiter=row.text("delimiter"))
    letters = [letter for letter in item.choices[0] + item.contexts[0] if letter.isalpha()]
    is_unspaced = letters and UNSPACED_SCRIPT.search(unicodedata.name(letters[-1], ""))
    return item._replace(delimiter="" if is_unspaced else " ")


def _lambada(record: Any) -> Item:
    context, _, last_word = record["text"].rpartition(" ")
    return Item([context], [last_word])


def _hellaswag(record: Any) -> Item | None:
    if "endings" not in record:
        return read_item(Row(record))
    texts = [record["activity_label"] + ": " + record["ctx_a"] + " " + record["ctx_b"].capitalize(), *record["endings"]]
    # WikiHow's markup is removed.
    texts = [re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ") for text in texts]
    return Item(texts[:1], texts[1:], int(record["label"]))


def _piqa(record: Any) -> Item:
    return Item(["Question: " + record["goal"] + "\nAnswer:"], [record["sol1"], record["sol2"]], int(record["label"]))


def _arc_easy(record: Any) -> Item:
    answer = record["choices"]["label"].index(record["answerKey"])
    return Item(["Question: " + record["question"] + "\nAnswer:"], record["choices"]["text"], answer)


def _blimp(record: Any) -> Item:
    return Item([""], [record["sentence_good"], record["sentence_bad"]])


def _gsm8k(record: Any) -> Question:
    return Gsm8kQuestion(*read_question(Row(record)))


# How a record is read, and the Hub's data set, subset and split. BLiMP is all of its subsets.
BUILT_IN: dict[str, tuple[Callable[[Any], Any], str, str | None, str]] = {
    "lambada": (_lambada, "EleutherAI/lambada_openai", "default", "test"),
    "hellaswag": (_hellaswag, "Rowan/hellaswag", None, "validation"),
    "piqa": (_piqa, "baber/piqa", None, "validation"),
    "arc_easy": (_arc_easy, "allenai/ai2_arc", "ARC-Easy", "test"),
    "blimp": (_blimp, "nyu-mll/blimp", None, "train"),
    "gsm8k": (_gsm8k, "openai/gsm8k", "main", "test"),
}


def load_tasks(
    specifications: Iterable[str], limit: int | None, data: DataConfig = DEFAULT_DATA, shots: int = 0
) -> dict[str, Task]:
    """Load each `NAME` or `NAME=FILE`. `limit` and `shots` apply within each file or subset."""
    tasks: dict[str, Task] = {}
    for specification in require_list(specifications, "tasks"):
        name, _, path = specification.partition("=")
        known = name.lower().replace("-", "_").removesuffix("_openai")
        if name in tasks:
            raise UserError(f"The task {name} is given twice. For several files, name a folder or a glob.")
        if known == "core":
            tasks[name] = load_core(path, limit)
            continue
        read = BUILT_IN[known][0] if known in BUILT_IN else partial(_own_layout, data)
        items: list[Any] = []
        for source in map(str, find_files(path)) if path else _hub_sources(known):
            rows = _with_labels(read_rows(source, [*COLUMNS, *header_columns(data)]), source if path else "")
            found = to_items(islice(rows, None if shots else limit), read)
            questions = questions_in(items + found)
            if 0 < len(questions) < len(items + found):
                raise UserError(f"{questions[0].location}: this row has no choices, but others do. Make two tasks.")
            items += with_examples(found, shots, limit, source if path else name)
        tasks[name] = items
    return tasks


def questions_in(task: Task) -> list[Question]:
    """Return the items that are scored by generating."""
    return [item for item in task if isinstance(item, Question)]


def _hub_sources(name: str) -> list[Any]:
    if name not in BUILT_IN:
        raise UserError(f"Unknown task {name!r}. Choose from core, {', '.join(BUILT_IN)}, or give NAME=FILE.")
    _, repository, subset, split = BUILT_IN[name]
    if name == "blimp":
        from data.hub import subsets_of  # `datasets` is slow to import, and local tasks do without it

        return subsets_of(repository, split)
    return [SourceConfig(path=f"hf:{repository}", subset=subset, split=split)]


def _with_labels(rows: Iterable[tuple[str, Any]], path: str) -> Iterable[tuple[str, Any]]:
    """Add the labels in NAME-labels.lst to the rows of NAME.jsonl, which is how PIQA is published."""
    file = Path(path.removesuffix(".jsonl") + "-labels.lst")
    if not file.is_file():
        return rows
    labels = iter(file.read_text("utf-8-sig").split())
    return ((location, record | {"label": next(labels, None)}) for location, record in rows)
