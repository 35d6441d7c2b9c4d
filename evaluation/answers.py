"""Questions that are scored by generating: their prompts, and the rule by which a reply is right."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from statistics import fmean
from typing import Any

from generation.continuation import Prompt, Reply
from generation.conversations import Question, located
from generation.replies import chat_prompt, text_prompt
from tokenizer import Tokenizer
from tokenizer.chat import ChatEncoder

THOUSANDS_SEPARATOR = re.compile(r"(?<=\d)[,\xa0\u202f](?=\d{3}(?!\d))")  # spreadsheets may write a no-break space
# Digits after a leading zero, as in 007, are a code and not a number.
DECIMAL = re.compile(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)(e[-+]?\d{1,3})?")
NUMBER_IN_TEXT = re.compile(r"(?:(?<![\w)])-)?(?:\d+(?:\.\d+)?|(?<![\w.])\.\d+)(?:/\d+|e[-+]?\d+)?")
# lm-evaluation-harness's two ways to find the answer in a reply to GSM8K: "flexible-extract" and "strict-match".
ANY_NUMBER = re.compile(r"-?[$0-9.,]{2,}|-?[0-9]+")
MARKED_NUMBER = re.compile(r"#### (-?[0-9.,]+)")


class Gsm8kQuestion(Question):
    """A question that is framed, and whose answer is found, as in lm-evaluation-harness's gsm8k."""


def encode_question(item: Question, tokenizer: Tokenizer, chat: ChatEncoder | None, seq_len: int) -> Prompt:
    """Return the prompt: in the `chat` template, or else as plain text."""
    is_gsm8k = isinstance(item, Gsm8kQuestion)
    asking = "\n\nQuestion: " if is_gsm8k else "\n\n"
    answering = "\nAnswer: " if is_gsm8k else "\n"
    text = "".join((answering if turn.role == "assistant" else asking) + turn.content for turn in item.turns)
    with located(item.location):
        if chat:
            return chat_prompt(chat, item.turns, seq_len)
        prompt = text_prompt(tokenizer, text.removeprefix("\n\n") + answering.rstrip(), seq_len)
    return prompt._replace(heal=not is_gsm8k, is_question=True)


def normalise(text: str) -> str:
    """Keep what follows the last ####, without dollar signs, thousands separators, case, spacing and a final stop."""
    text = text.rpartition("####")[2].replace("$", "").replace("\N{MINUS SIGN}", "-")
    text = re.sub(r"\d", lambda digit: str(int(digit[0])), text)  # such as full-width digits
    words = unicodedata.normalize("NFC", THOUSANDS_SEPARATOR.sub("", text)).lower().split()
    return " ".join(words).removesuffix(".")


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


def grade(item: Question, reply: Reply, strict: bool = False) -> dict[str, Any]:
    """Compare a reply with the answer. One that was cut off is never right. `strict` is GSM8K's strict match."""
    expected = normalise(item.answer)
    if isinstance(item, Gsm8kQuestion):
        found = MARKED_NUMBER.findall(reply.answer)[:1] if strict else ANY_NUMBER.findall(reply.answer)[-1:]
        prediction = normalise("".join(found).replace(",", ""))
        matches = prediction == expected
    else:
        prediction = normalise(reply.answer)
        matches = is_right(reply.answer, item.answer)
    return {"prediction": prediction, "expected": expected, "correct": matches and not reply.cut_off}


def reply_metrics(tokenizer: Tokenizer, replies: Sequence[Reply]) -> dict[str, float]:
    """Return how long the replies are, how many of them think and for how long, and how many were cut off."""
    thoughts = tokenizer.encode_batch([each.thought for each in replies if each.thought])
    return {
        "reply_tokens": fmean(len(each.ids) for each in replies),
        "thinking_fraction": len(thoughts) / len(replies),
        "thought_tokens": fmean(map(len, thoughts)) if thoughts else 0.0,
        "cut_off_fraction": fmean(each.cut_off for each in replies),
    }
