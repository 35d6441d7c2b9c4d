"""The step and the validation of a run that learns from rewards."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch

from config import GenerationConfig, UserError, notice
from data import Batch, Cursor
from finetuning.grpo.loss import PolicyLoss
from finetuning.grpo.questions import questions_of
from finetuning.grpo.rewards import Reward, find_reward
from finetuning.grpo.rollouts import Rollouts
from launch import Plan, World
from launch.plan import ModelArgument
from model import LanguageModel
from training.evaluator import Evaluator
from training.optimizer import OptimizerArgument
from training.step import TrainStep

PATIENCE = 3  # steps in a row without a signal, before the run says so


class GrpoStep(TrainStep):
    """Samples a group of replies to each question of a batch, and learns from the differences in their rewards."""

    objective_class = PolicyLoss
    objective: PolicyLoss

    def __init__(
        self, plan: Plan, world: World, model: ModelArgument, optimizer: OptimizerArgument, reward: Reward | None
    ) -> None:
        assert plan.config.grpo
        self.plan, self.settings = plan, plan.config.grpo
        reward = reward or find_reward(self.settings.reward)
        super().__init__(plan, world, model, optimizer)
        if not isinstance(self.model, LanguageModel):
            raise UserError("grpo samples from the model, so the model must be a LanguageModel, such as a GPT.")
        self.rollouts = Rollouts(plan, self, self.model, reward)
        self.objective.temperature, self.objective.vocab_size = self.settings.temperature, plan.tokenizer.vocab_size
        self.objective.sampled = self.objective.sampled.to(plan.precision.device)
        self.objective.advantages = self.objective.advantages.to(plan.precision.device)
        self.tokens = self.steps_without_signal = 0
        self.has_warned = False
        if self.is_sharded:  # FSDP's first pass must go through its root, which sampling does not
            self._dummy_step(1)

    def sampling(self, temperature: float, seed: int) -> GenerationConfig:
        """Without top-k, top-p or a penalty, since the loss is that of the model's own distribution."""
        kept = self.config.generation.model_dump(include={"max_new_tokens", "stop", "batch_size"})
        return GenerationConfig(temperature=temperature, seed=seed, **kept)

    def forward_backward(self, batch: Batch, step: int = 0) -> dict[str, Any]:
        """`batch` names the questions. Returns the loss and the `grpo/` metrics."""
        corpora = [questions_of(corpus) for corpus in self.plan.splits.train]
        questions = [corpora[number][index] for number, index in batch.tokens[:, :2].tolist()]
        sampling = self.sampling(self.settings.temperature, seed=hash((self.config.seed, step)) % 2**63)
        groups = self.rollouts.sample(questions, sampling, self.settings.group_size)
        self.tokens = sum(len(group.prompt) + len(reply.ids) for group in groups for reply in group.replies)
        values = self.rollouts.metrics(groups) | {"signal_fraction": fmean(group.has_signal for group in groups)}
        metrics = {f"grpo/{name}": value for name, value in values.items()}

        self.steps_without_signal = 0 if values["signal_fraction"] else self.steps_without_signal + 1
        if self.steps_without_signal:
            self._warn_of_no_signal(values, step)
            self._zero_grad()
            return {"train/loss": 0.0} | metrics
        replies = self.objective.load(groups, self.precision.device)
        self.rank_batch_size = math.ceil(len(replies.tokens) / self.world.size)
        return super().forward_backward(replies) | metrics

    def update(self, lr_multiplier: float, weight_decay_multiplier: float) -> dict[str, Any]:
        """Without a signal there is no update, or momentum and weight decay would still move the weights."""
        if self.steps_without_signal:
            self.set_schedule(lr_multiplier, weight_decay_multiplier)
            return self.update_metrics(torch.zeros(()), self.loss_scale.value)
        return super().update(lr_multiplier, weight_decay_multiplier)

    def count_tokens(self, before: Sequence[Cursor], after: Sequence[Cursor]) -> int:
        """Those of the last step's prompts and replies."""
        return self.tokens

    def _warn_of_no_signal(self, values: dict[str, float], step: int) -> None:
        if self.has_warned or self.steps_without_signal < min(PATIENCE, self.plan.length.steps):
            return
        self.has_warned = True
        notice(
            f"Warning: by step {step}, no group has had any difference in reward for {self.steps_without_signal} "
            f"step(s). Such steps teach nothing, and leave the weights as they are. The mean reward is "
            f"{values['reward']:.3g}, and {values['cut_off_fraction']:.0%} of the replies were cut off. If all replies "
            "are right, stop, or use harder questions. If all are wrong, first tune the model on worked answers, use "
            "easier questions, check the reward, or raise generation.max_new_tokens or grpo.group_size."
        )


class GrpoEvaluator(Evaluator):
    """Validates by the reward of greedy replies."""

    train_step: GrpoStep

    def validate(self) -> dict[str, float]:
        """The loss is the negative reward, so that the best checkpoint is the one with the highest reward."""
        rollouts, greedy = self.train_step.rollouts, self.train_step.sampling(temperature=0, seed=0)
        sets = {corpus.name: rollouts.sample(questions_of(corpus), greedy, 1) for corpus in self.plan.splits.validation}
        values = rollouts.metrics([group for groups in sets.values() for group in groups])
        values |= {f"{name}/reward": rollouts.metrics(groups)["reward"] for name, groups in sets.items() if name}
        return {f"validation/{key}": value for key, value in (values | {"loss": 0 - values["reward"]}).items()}
