"""Loading tasks from the Hub or from files. The built-in prompts are lm-evaluation-harness's, so scores compare."""

import re
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import Any

from config import SourceConfig, UserError, require_list
from data import BadRecord, find_files, read_rows
from evaluation.answers import QuestionItem
from evaluation.core import Core, load_core
from evaluation.items import Item, own_delimiter, read_item, to_items, with_examples
from generation.conversations import FieldNames, Row, read_question

Task = Core | list[Any]  # a list holds either `Item`s or `QuestionItem`s
COLUMNS = ("text", "query", "choices", "gold", "label", "continuation", "goal", "ctx_a", "sentence_good")


def _own(row: Row) -> Item | QuestionItem:
    item = read_item(row)
    if item is None:
        return QuestionItem(*read_question(row.record, row.names))
    return item._replace(delimiter=own_delimiter(row, item))


def _gsm8k(row: Row) -> QuestionItem:
    return QuestionItem(*read_question(row.record, row.names), is_gsm8k=True)


def _lambada(row: Row) -> Item:
    context, _, last_word = _field(row, "text").rpartition(" ")
    return Item([context], [last_word])


def _hellaswag(row: Row) -> Item | None:
    def clean(text: str) -> str:  # of WikiHow's markup
        return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

    if not row.find("endings"):
        return read_item(row)
    context = f"{row.text('activity_label')}: {_field(row, 'ctx_a')} {row.text('ctx_b').capitalize()}"
    return Item([clean(context)], list(map(clean, row.record["endings"])), int(row.record["label"]))


def _piqa(row: Row) -> Item:
    if not row.find("label"):
        raise BadRecord("there is no label, and no file NAME-labels.lst beside NAME.jsonl")
    choices = [_field(row, "sol1"), _field(row, "sol2")]
    return Item([f"Question: {_field(row, 'goal')}\nAnswer:"], choices, int(row.take(row.find("label"))))


def _arc_easy(row: Row) -> Item | None:
    item = read_item(row)
    return item and item._replace(contexts=[f"Question: {item.contexts[0]}\nAnswer:"])


def _blimp(row: Row) -> Item:
    return Item([""], [_field(row, "sentence_good"), _field(row, "sentence_bad")])


def _field(row: Row, name: str) -> str:
    if not row.find(name):
        raise row.error(f"the row has no {name!r}")
    return row.text(name)


# How a row is read, and the data set on the Hub. BLiMP is all of its subsets.
BUILT_IN: dict[str, tuple[Callable[[Row], Any], SourceConfig]] = {
    "lambada": (_lambada, SourceConfig(path="hf:EleutherAI/lambada_openai", subset="default", split="test")),
    "hellaswag": (_hellaswag, SourceConfig(path="hf:Rowan/hellaswag", split="validation")),
    "piqa": (_piqa, SourceConfig(path="hf:baber/piqa", split="validation")),
    "arc_easy": (_arc_easy, SourceConfig(path="hf:allenai/ai2_arc", subset="ARC-Easy", split="test")),
    "blimp": (_blimp, SourceConfig(path="hf:nyu-mll/blimp", split="train")),
    "gsm8k": (_gsm8k, SourceConfig(path="hf:openai/gsm8k", subset="main", split="test")),
}


def load_tasks(
    specifications: Iterable[str], limit: int | None, names: FieldNames | None = None, shots: int = 0
) -> dict[str, Task]:
    """Load each `NAME` or `NAME=FILE`. The `limit` and the `shots` examples are taken within each file or subset."""
    tasks: dict[str, Task] = {}
    for specification in require_list(specifications, "tasks"):
        name, _, path = specification.partition("=")
        known = name.lower().replace("-", "_").removesuffix("_openai")
        if name in tasks:
            raise UserError(f"The task {name} is given twice. For several files, name a folder or a glob.")
        if known == "core" and not Path(path).expanduser().is_file():
            tasks[name] = load_core(path, limit)
            continue
        read = BUILT_IN[known][0] if known in BUILT_IN else _own
        field_names = names if names and read is _own else FieldNames()
        items: list[Any] = []
        for source in _sources(known, path):
            rows = list(islice(read_rows(source, [*COLUMNS, *field_names.columns()]), None if path or shots else limit))
            names_in_file = _names_in(rows, field_names)
            rows = _with_labels(rows, source)[: None if shots else limit]
            found = to_items(rows, read, names_in_file)
            questions = questions_in(items + found)
            if 0 < len(questions) < len(items + found):
                raise UserError(f"{questions[0].location}: this row has no choices, but others do. Make two tasks.")
            items += with_examples(found, shots, limit, source if path else name)
        tasks[name] = items
    return tasks


def questions_in(task: Task) -> list[QuestionItem]:
    """Return the items that are scored by generating."""
    return [item for item in task if isinstance(item, QuestionItem)]


def _sources(name: str, path: str) -> list[Any]:
    if path:
        return [str(file) for file in find_files(path)]
    if name not in BUILT_IN:
        raise UserError(f"Unknown task {name!r}. Choose from core, {', '.join(BUILT_IN)}, or give NAME=FILE.")
    if name == "blimp":
        from data.hub import subsets_of

        return subsets_of("nyu-mll/blimp", "train")
    return [BUILT_IN[name][1]]


def _with_labels(rows: list[tuple[str, Any]], source: Any) -> list[tuple[str, Any]]:
    """Add the labels in NAME-labels.lst to the rows of NAME.jsonl, which is how PIQA is published."""
    file = Path(source.removesuffix(".jsonl") + "-labels.lst") if isinstance(source, str) else None
    if not (file and file.is_file()):
        return rows
    labels = file.read_text("utf-8-sig").split()
    if len(labels) < len(rows):
        raise UserError(f"{file} has {len(labels)} labels for {len(rows)} rows.")
    return [(location, {**record, "label": label}) for (location, record), label in zip(rows, labels, strict=False)]


def _names_in(rows: list[tuple[str, Any]], names: FieldNames) -> FieldNames:
    """Keep the named fields that these rows have, since a run's settings may name those of its training data."""
    fields = {key.strip().casefold() for _, record in rows if isinstance(record, dict) for key in record}
    if not fields.issuperset(name.casefold() for name in names.question):
        names = names._replace(question=())
    return names if str(names.answer).casefold() in fields else names._replace(answer=None)
