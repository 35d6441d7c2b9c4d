"""Task items, from the Hub or from files. The prompts are those of lm-evaluation-harness, so scores compare."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from config import SourceConfig, UserError, require_list
from data.readers import BadRecord, ReadOptions, Source, open_file
from data.readers.finding import find_files
from data.readers.hub import HubDataset, open_subsets
from data.records import find_key, optional_field, repair, require_object, require_text, text_field
from evaluation.answers import Question, read_question
from generation.files import located_records
from generation.prompts import PROMPT_COLUMNS

Record = Mapping[str, Any]
COLUMNS = (
    *("question", "text", "query", "context", "choices", "gold", "answer", "label", "answerKey"),
    *("goal", "sol1", "sol2", "activity_label", "ctx_a", "ctx_b", "endings", "sentence_good", "sentence_bad"),
    *("delimiter", *PROMPT_COLUMNS),
)
CONTEXT_FIELDS = ("query", "question", "context")
UNSPACED_SCRIPT = re.compile("CJK|IDEOGRAPHIC|HIRAGANA|KATAKANA|THAI|LAO |KHMER|MYANMAR|TIBETAN")  # in Unicode's names


class Item(NamedTuple):
    """One question of a task."""

    context: str
    choices: list[str]  # a single one must be the greedy continuation
    answer: int
    delimiter: str = " "  # between the context and a choice


def _make_item(context: str, choices: Any, answer: Any) -> Item:
    """`answer` is an index from 0, the text of a choice, or a letter."""
    if not isinstance(choices, list) or len(choices) < 2 or not all(isinstance(choice, str) for choice in choices):
        raise BadRecord("choices must be a list of two or more strings")
    options: list[Any] = [list(range(len(choices))), choices, list(map(str, range(len(choices)))), list("ABCDEFGHIJ")]
    index = next((names.index(answer) for names in options if answer in names[: len(choices)]), None)
    if index is None:
        raise BadRecord(f"the answer {answer!r} is not an index from 0, a letter or the text of one of the choices")
    return Item(context, choices, index)


def _multiple_choice(record: Record) -> Item:
    contexts = [record[name] for key in CONTEXT_FIELDS if (name := find_key(record, key))]
    if all(context is None for context in contexts):
        raise BadRecord(f"query, question and context are all missing or null. The fields are {list(record)}")
    context = optional_field(record, *CONTEXT_FIELDS)
    choices, answer = optional_field(record, "choices"), optional_field(record, "gold", "answer", "label")
    if optional_field(record, "gold") is None and isinstance(answer, int | float) and isinstance(choices, list):
        answer = _number_or_choice(answer, choices)
    return _make_item(require_text("" if context is None else context, "question"), choices, answer)


def _number_or_choice(answer: float, choices: list[Any]) -> Any:
    """A number is an index, unless it is also the text of a choice."""
    spelling = str(answer).lower().removesuffix(".0")
    same = [index for index, choice in enumerate(choices) if str(choice).strip().lower() == spelling]
    if not same or answer in same:
        return answer
    if answer in range(len(choices)):
        raise BadRecord(
            f"the answer {spelling} could be the choice {choices[same[0]]!r}, or the index of the choice "
            f"{choices[int(answer)]!r}. For the first, put it in quotes. For an index, name the field 'gold'"
        )
    return same[0]


def _own(record: Record) -> Item | Question:
    if optional_field(record, "choices") is None:
        if name := find_key(record, "options"):  # the question alone would be asked
            raise BadRecord(f"the row has {name!r}, but no 'choices'. Rename that field, or put it into the question")
        return read_question(record)
    item, name = _multiple_choice(record), find_key(record, "delimiter")
    if name and record[name] is not None:
        return item._replace(delimiter=require_text(record[name], name))
    letters = [each for each in item.context if each.isalpha()] or [each for each in item.choices[0] if each.isalpha()]
    return item._replace(delimiter="" if letters and UNSPACED_SCRIPT.search(unicodedata.name(letters[-1], "")) else " ")


def _gsm8k(record: Record) -> Question:
    return read_question(record)._replace(is_gsm8k=True)


def _lambada(record: Record) -> Item:
    context, _, last_word = text_field(record, "text").rpartition(" ")
    return Item(context, [last_word], 0)


def _hellaswag(record: Record) -> Item:
    def clean(text: str) -> str:  # of WikiHow's markup
        return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

    if "endings" not in record:
        return _multiple_choice(record)
    context = f"{record['activity_label']}: {record['ctx_a']} {record['ctx_b'].capitalize()}"
    return _make_item(clean(context), [clean(ending) for ending in record["endings"]], int(record["label"]))


def _piqa(record: Record) -> Item:
    if "label" not in record:
        raise BadRecord("there is no label, and no file NAME-labels.lst beside NAME.jsonl")
    choices = [text_field(record, "sol1"), text_field(record, "sol2")]
    return _make_item(f"Question: {text_field(record, 'goal')}\nAnswer:", choices, int(record["label"]))


def _arc_easy(record: Record) -> Item:
    answer = record["choices"]["label"].index(record["answerKey"])
    return _make_item(f"Question: {text_field(record, 'question')}\nAnswer:", record["choices"]["text"], answer)


def _blimp(record: Record) -> Item:
    return Item("", [text_field(record, "sentence_good"), text_field(record, "sentence_bad")], 0)


# How to read a record, and the Hub data set, subset and split. BLiMP is all of its subsets.
TASKS: dict[str, tuple[Callable[[Record], Item | Question], str, str | None, str]] = {
    "lambada": (_lambada, "EleutherAI/lambada_openai", "default", "test"),
    "hellaswag": (_hellaswag, "Rowan/hellaswag", None, "validation"),
    "piqa": (_piqa, "baber/piqa", None, "validation"),
    "arc_easy": (_arc_easy, "allenai/ai2_arc", "ARC-Easy", "test"),
    "blimp": (_blimp, "nyu-mll/blimp", None, "train"),
    "gsm8k": (_gsm8k, "openai/gsm8k", "main", "test"),
}


def load_tasks(specifications: Iterable[str], limit: int | None) -> dict[str, list[Item | Question]]:
    """Each is `NAME` or `NAME=FILE`. `limit` applies to each file or subset."""
    tasks: dict[str, list[Item | Question]] = {}
    for specification in require_list(specifications, "tasks"):
        name, _, path = specification.partition("=")
        known = name.lower().replace("-", "_").removesuffix("_openai")
        if name in tasks:
            raise UserError(f"The task {name} is given twice. For several files, name a folder or a glob.")
        if not path and known not in TASKS:
            raise UserError(f"Unknown task {name!r}. Choose from {', '.join(TASKS)}, or give your own as NAME=FILE.")
        if path:
            sources = [open_file(file, ReadOptions("line", COLUMNS)) for file in find_files(path)]
        else:
            sources = _hub_sources(known)
        to_item = TASKS[known][0] if known in TASKS else _own
        tasks[name] = [item for source in sources for item in islice(_read_items(source, to_item), limit)]
        if not tasks[name]:
            raise UserError(f"The task {specification} has no items.")
        questions = [item for item in tasks[name] if isinstance(item, Question)]
        if 0 < len(questions) < len(tasks[name]):
            raise UserError(f"{questions[0].locate()}: this row has no choices, but others do. Give each kind a task.")
    return tasks


def _hub_sources(task: str) -> list[Source]:
    _, repository, subset, split = TASKS[task]
    if task == "blimp":
        return open_subsets(repository, split)
    path = f"hf:{repository}"
    return [HubDataset(path, SourceConfig(path=path, subset=subset, split=split))]


def _read_items(source: Source, to_item: Callable[[Record], Item | Question]) -> Iterator[Item | Question]:
    labels_file = Path(source.name.removesuffix(".jsonl") + "-labels.lst")  # as PIQA is published
    labels = iter(labels_file.read_text("utf-8-sig").split() if labels_file.is_file() else [])
    for record, locate in located_records(source):
        try:
            label = next(labels, None)
            item = to_item({**require_object(record), **({} if label is None else {"label": label})})
        except BadRecord as problem:
            raise UserError(f"{locate()}: {problem}.") from None
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(f"{locate()}: not in this task's layout ({error!r}).") from None
        if isinstance(item, Question):
            yield item._replace(locate=locate)
        else:
            context, delimiter, *choices = (str(repair(text)) for text in (item.context, item.delimiter, *item.choices))
            yield Item(context, choices, item.answer, delimiter)
