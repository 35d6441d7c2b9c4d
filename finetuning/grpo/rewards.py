"""The rewards that `grpo.reward` may name, and how one is applied to a reply."""

import copy
import math
from collections.abc import Callable
from typing import Any

from config import RunError
from evaluation import answers
from generation import Reply
from generation.conversations import Question

Reward = Callable[[dict[str, Any], str], float]  # of a task row, and the text of a reply after its thought


def exact_match(row: dict[str, Any], reply: str) -> float:
    """Give 1 if the reply is the row's answer, by the rule of `evaluate.py`, and otherwise 0."""
    return float(answers.is_right(reply, str(row["answer"])))


def last_number(row: dict[str, Any], reply: str) -> float:
    """Give 1 if the last number in the reply is the row's answer, and otherwise 0."""
    return exact_match(row, answers.last_number(reply))


# A new reward needs only an entry here.
REWARDS: dict[str, Reward] = {"exact_match": exact_match, "last_number": last_number}


def apply_reward(reward: Reward, question: Question, reply: Reply) -> float:
    """Reward a reply. One that has the answer in it, but was cut off, earns no more than an empty one."""
    row = dict(question.row)
    texts = [reply.answer]
    if reply.cut_off and question.answer:
        has_answer = answers.normalise(question.answer) in answers.normalise(reply.answer)
        if has_answer or exact_match(row, reply.answer) or last_number(row, reply.answer):
            texts.append("")
    try:
        values = [float(reward(copy.deepcopy(row), text)) for text in texts]
        if not all(map(math.isfinite, values)):
            raise ValueError("its value is not finite")
    except Exception as error:
        raise RunError(
            f"{question.location}: the reward failed for the reply {reply.answer[:80]!r}, with "
            f"{type(error).__name__}: {error}. Mend the reward, and start the run again to resume it."
        ) from error
    return min(values)
