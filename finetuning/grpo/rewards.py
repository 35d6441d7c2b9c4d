"""What `grpo.reward` may name."""

from collections.abc import Callable
from typing import Any

from config import UserError
from evaluation.answers import extract_gsm8k, normalise, read_answer

Reward = Callable[[dict[str, Any], str], float]  # of a task row, and the text of a reply after its thought


def exact_match(row: dict[str, Any], reply: str) -> float:
    """1 if the reply is the row's answer, by the rule of `evaluate.py`, and otherwise 0."""
    return float(normalise(reply) == normalise(read_answer(row)))


def last_number(row: dict[str, Any], reply: str) -> float:
    """1 if the last number in the reply is the row's answer, which is how the task `gsm8k` is scored."""
    return exact_match(row, extract_gsm8k(reply))


# A new reward needs only an entry here.
REWARDS: dict[str, Reward] = {"exact_match": exact_match, "last_number": last_number}


def find_reward(name: str) -> Reward:
    """The entry that `grpo.reward` names."""
    if name not in REWARDS:
        raise UserError(
            f"grpo.reward is {name!r}, but the rewards are {', '.join(REWARDS)}. "
            "Add yours to REWARDS in finetuning/grpo/rewards.py, or pass it as Trainer(reward=...)."
        )
    return REWARDS[name]
