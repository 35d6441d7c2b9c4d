"""Sampling groups of replies and rewarding them. Each rank does its share, and all get the whole result."""

import copy
import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from config import GenerationConfig, RunError
from evaluation import evaluating
from evaluation.answers import Question, reply_metrics
from finetuning.grpo.rewards import Reward
from generation.prompts import Prompt
from generation.replies import Reply, complete
from launch import Plan
from model import LanguageModel
from tokenizer import ChatEncoder
from training.sharding import root_gathered
from training.step import TrainStep


class Group(NamedTuple):
    """The replies to one question, and their rewards."""

    prompt: list[int]
    replies: list[Reply]
    rewards: list[float]

    @property
    def has_signal(self) -> bool:
        """Whether one reply is better than another."""
        return min(self.rewards) < max(self.rewards)


class Rollouts:
    """Asks the model of a `TrainStep`. The replies depend on the weights and the seed, but not on the ranks."""

    def __init__(self, plan: Plan, train_step: TrainStep, model: LanguageModel, reward: Reward) -> None:
        self.train_step, self.model, self.reward = train_step, model, reward
        self.tokenizer, self.encoder = plan.tokenizer, ChatEncoder(plan.tokenizer)
        self.precision = plan.precision.for_scoring

    def sample(self, questions: Sequence[Question], settings: GenerationConfig, group_size: int) -> list[Group]:
        """A group for each question. A reward that fails on one rank stops them all."""
        world = self.train_step.world
        start, end = (len(questions) * rank // world.size for rank in (world.rank, world.rank + 1))
        # The ranks of a sharded model must make the same calls, so each of them samples everything.
        first, last = (0, len(questions)) if self.train_step.is_sharded else (start, end)
        prompts = [Prompt(self.encoder.encode_prompt(question.turns)) for question in questions[first:last]]
        with root_gathered(self.train_step.objective), evaluating(self.model, self.precision):
            replies = complete(self.model, self.tokenizer, prompts, settings, group_size, first)

        groups, failure = [], None
        try:
            for index in range(start, end):
                rewards = [self._reward_of(questions[index], reply) for reply in replies[index - first]]
                groups.append(Group(prompts[index - first].ids, replies[index - first], rewards))
        except RunError as error:
            failure = error
        shares = world.all_gather((groups, failure)) if world.size > 1 else [(groups, failure)]
        if first_failure := failure or next((error for _, error in shares if error), None):
            raise first_failure
        return [group for share, _ in shares for group in share]

    def _reward_of(self, question: Question, reply: Reply) -> float:
        try:
            value = float(self.reward(copy.deepcopy(dict(question.row)), reply.answer))
            if not math.isfinite(value):
                raise ValueError(f"it is {value}, which is not finite")
        except Exception as error:
            raise RunError(
                f"{question.locate()}: the reward failed for the reply {reply.answer[:80]!r}, with "
                f"{type(error).__name__}: {error}. Mend the reward, and start the run again to resume it."
            ) from error
        return value

    def metrics(self, groups: Sequence[Group]) -> dict[str, float]:
        """The mean reward, and what the replies were like."""
        reward = fmean(reward for group in groups for reward in group.rewards)
        return {"reward": reward, **reply_metrics(self.tokenizer, [each for group in groups for each in group.replies])}
