"""Scoring questions by the answers that a model generates."""

import math
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from statistics import fmean, stdev
from typing import Any, NamedTuple

from config import GenerationConfig, notice
from data.readers import BadRecord
from data.records import optional_field, refusing_bad_record, repair
from generation.files import describe_reply
from generation.prompts import Prompt, encode_conversation, encode_text, read_turns
from generation.replies import Reply, complete
from model import LanguageModel
from tokenizer import ChatEncoder, Message, Tokenizer

THOUSANDS_COMMA = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
# Digits after a leading zero, as in 007, are a code and not a number.
DECIMAL = re.compile(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)(e[-+]?\d{1,3})?")
NUMBER_IN_TEXT = re.compile(r"(?:(?<![\w)])-)?(?:\d+(?:\.\d+)?|(?<![\w.])\.\d+)(?:/\d+|e[-+]?\d+)?")
# lm-evaluation-harness's two ways to find the answer in a reply to GSM8K: "flexible-extract" and "strict-match".
ANY_NUMBER, MARKED_NUMBER = re.compile(r"-?[$0-9.,]{2,}|-?[0-9]+"), re.compile(r"#### (-?[0-9.,]+)")


class Question(NamedTuple):
    """A task row that has no choices."""

    turns: list[Message]
    answer: str
    row: Mapping[str, Any]
    locate: Callable[[], str] = lambda: "a question"
    is_gsm8k: bool = False


def read_question(record: Mapping[str, Any], needs_answer: bool = True) -> Question:
    """The question in a row. Raises `BadRecord`."""
    return Question(read_turns(record), read_answer(record) if needs_answer else "", record)


def read_answer(record: Mapping[str, Any]) -> str:
    """A row's answer, which may be a number, as text. Raises `BadRecord`."""
    answer = optional_field(record, "answer")
    if isinstance(answer, float) and math.isfinite(answer):
        answer = str(answer).removesuffix(".0")  # as a spreadsheet or pandas stores a whole number
    if not isinstance(answer, str | int) or not normalise(str(answer)):
        raise BadRecord(
            f"the field 'answer' must be a text or a number, but is {answer!r}. The fields are {list(record)}"
        )
    return str(repair(str(answer)))


def normalise(text: str) -> str:
    """The one rule for both a reply and its answer. docs/reasoning.md states it."""
    text = THOUSANDS_COMMA.sub("", text.rpartition("####")[2].replace("$", "").replace("\N{MINUS SIGN}", "-"))
    return " ".join(unicodedata.normalize("NFC", text).lower().split()).removesuffix(".")


def is_right(reply: str, answer: str) -> bool:
    """Whether a reply is the answer: the same text once both are normalised, or an equal number."""
    given = normalise(reply)
    expected = normalise(answer)
    if DECIMAL.fullmatch(given) and DECIMAL.fullmatch(expected):
        return Decimal(given) == Decimal(expected)
    return given == expected


def last_number(reply: str) -> str:
    """Return the last number in a reply, or an empty string. A fraction such as 3/4 is one number."""
    numbers = NUMBER_IN_TEXT.findall(normalise(reply))
    return numbers[-1] if numbers else ""


def extract_gsm8k(text: str, strict: bool = False) -> str:
    """The last number in a reply, or with `strict` the first that follows `#### `."""
    found = MARKED_NUMBER.findall(text)[:1] if strict else ANY_NUMBER.findall(text)[-1:]
    return "".join(found).replace(",", "")


def encode_questions(tokenizer: Tokenizer, questions: Sequence[Question], seq_len: int, chat: bool) -> list[Prompt]:
    """The prompts. A model that does not `chat` continues the question, which for GSM8K is in the harness's frame."""
    encoder, prompts = ChatEncoder(tokenizer), []
    for question in questions:
        text = "\n\n".join(turn.content for turn in question.turns)
        with refusing_bad_record(question.locate):
            if chat:
                prompts.append(encode_conversation(encoder, question.turns, seq_len))
            elif question.is_gsm8k:
                prompts.append(encode_text(tokenizer, f"Question: {text}\nAnswer:", seq_len, heal=False))
            else:
                prompts.append(encode_text(tokenizer, text, seq_len))
    return prompts


def score_answers(
    model: LanguageModel,
    tokenizer: Tokenizer,
    questions: Sequence[Question],
    settings: GenerationConfig,
    chat: bool,
    samples: int | None = None,
    name: str = "",
) -> dict[str, Any]:
    """The exact match of greedy replies, and with `samples` the pass@k of sampled ones. `replies` describes each."""
    prompts = encode_questions(tokenizer, questions, model.config.seq_len, chat)
    ends = [] if chat else ["Question:"] if questions[0].is_gsm8k else ["\n"]  # a base model would go on for ever
    settings = settings.model_copy(update={"stop": [*settings.stop, *ends], "seed": settings.seed or 0})

    def ask(temperature: float, count: int) -> list[list[Reply]]:
        tempered = settings.model_copy(update={"temperature": temperature})
        return complete(model, tokenizer, prompts, tempered, count, progress=name)

    greedy = [group[0] for group in ask(0, 1)]
    rows = [_grade(questions[index], index, None, each) for index, each in enumerate(greedy)]
    results: dict[str, Any] = {"items": len(questions), **_mean("exact_match", [row["correct"] for row in rows])}
    if questions[0].is_gsm8k:
        strict = (normalise(extract_gsm8k(row["answer"], strict=True)) == row["expected"] for row in rows)
        results |= _mean("strict_match", list(strict))
    results |= {"predictions": [row["prediction"] for row in rows], **reply_metrics(tokenizer, greedy)}
    if samples:
        if not settings.temperature:
            notice("generation.temperature is 0, at which all samples would be equal, so they are drawn at 1.")
        groups = [
            [_grade(questions[index], index, sample, each) for sample, each in enumerate(group)]
            for index, group in enumerate(ask(settings.temperature or 1.0, samples))
        ]
        results |= _mean("pass_at_1", [fmean(row["correct"] for row in group) for group in groups])
        results |= _mean(f"pass_at_{samples}", [any(row["correct"] for row in group) for group in groups])
        rows += [row for group in groups for row in group]
    return results | {"chat": chat, "max_new_tokens": settings.max_new_tokens, "replies": rows}


def _grade(question: Question, index: int, sample: int | None, reply: Reply) -> dict[str, Any]:
    prediction = normalise(extract_gsm8k(reply.answer) if question.is_gsm8k else reply.answer)
    expected = normalise(question.answer)
    verdict = {"prediction": prediction, "expected": expected, "correct": prediction == expected}
    return {"index": index, "sample": sample, "row": question.row, **verdict, **describe_reply(reply)}


def standard_error(values: Sequence[float]) -> float:
    """Of their mean."""
    return stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0.0


def _mean(name: str, values: Sequence[float]) -> dict[str, float]:
    return {name: fmean(values), f"{name}_standard_error": standard_error(values)}


def reply_metrics(tokenizer: Tokenizer, replies: Sequence[Reply]) -> dict[str, float]:
    """How long the replies are, how many of them think and for how long, and how many were cut off."""
    thoughts = tokenizer.encode_batch([each.thought for each in replies if each.thought])
    return {
        "reply_tokens": fmean(len(each.ids) for each in replies),
        "thinking_fraction": len(thoughts) / len(replies),
        "thought_tokens": fmean(map(len, thoughts)) if thoughts else 0.0,
        "cut_off_fraction": fmean(each.cut_off for each in replies),
    }
