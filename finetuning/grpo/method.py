"""A step samples a group of replies to each question, and learns from the differences in their rewards.

Each reply is learned from once, by the weights that drew it, so the loss needs no ratio and no clipping.
"""

import math
from collections.abc import Sequence
from functools import partial
from statistics import fmean, stdev
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from config import GenerationConfig, UserError
from data import Batch, Cursor
from evaluation.answers import encode_question, reply_metrics
from evaluation.scoring import share
from finetuning.chat_tuning import ChatTuning
from finetuning.grpo.questions import Questions, QuestionStream
from finetuning.grpo.rewards import REWARDS, Reward, apply_reward
from generation import Reply
from generation.conversations import Question
from generation.replies import complete
from launch import Plan, World
from model import IGNORED, LanguageModel, Objective
from model.interface import HeadLoss, decode
from training.metrics import Metrics
from training.step import TrainStep


class Group(NamedTuple):
    """The replies to one question, and their rewards."""

    prompt: list[int]
    replies: list[Reply]
    rewards: list[float]

    @property
    def has_signal(self) -> bool:
        """Whether one reply is better than another by more than rounding, which the advantages would magnify."""
        return not math.isclose(min(self.rewards), max(self.rewards), rel_tol=1e-6, abs_tol=1e-7)


class PolicyLoss(Objective):
    """The mean, over all sampled tokens of a step, of -advantage * log p(token).

    A target here is an index into `sampled` and `advantages`, so that a batch is dealt out as in pretraining.
    """

    def prepare(self, temperature: float, vocab_size: int, device: torch.device) -> None:
        """Set the distribution that is sampled. Until `load`, every target is the blank one of a trial step."""
        self.temperature = temperature
        self.vocab_size = vocab_size  # the tokenizer's, since ids beyond it are never sampled
        self.sampled = torch.zeros(vocab_size, dtype=torch.long, device=device)
        self.advantages = torch.zeros(vocab_size, device=device)

    def terms(self, tokens: Tensor, targets: Tensor, positions: Tensor | None, loss: HeadLoss) -> dict[str, Tensor]:
        """Leave out a model's own terms, which would take the targets for ids."""
        return loss(decode(self.model, tokens, positions), targets)

    def summed_terms(self, hidden: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Return the loss of one chunk, summed over its sampled tokens."""
        index = targets.clamp(min=0)
        logits = self.logits(hidden)[:, : self.vocab_size] / self.temperature
        losses = self.advantages[index] * F.cross_entropy(logits, self.sampled[index], reduction="none")
        return {"loss": torch.where(targets != IGNORED, losses, 0.0).sum()}

    def load(self, groups: list[Group]) -> Batch:
        """Return a batch with a row for each reply of the groups that have a signal. The others' advantages are 0."""
        tokens = []
        targets = []
        sampled: list[int] = []
        advantages = []
        for group in (group for group in groups if group.has_signal):
            for reply, reward in zip(group.replies, group.rewards, strict=True):
                indices = range(len(sampled), len(sampled) + len(reply.ids))
                tokens.append(torch.tensor(group.prompt + reply.ids[:-1]))
                targets.append(torch.tensor([IGNORED] * (len(group.prompt) - 1) + list(indices)))
                sampled += reply.ids
                advantages += [(reward - fmean(group.rewards)) / stdev(group.rewards)] * len(reply.ids)
        # The step divides by the batch's targets, but the groups that were left out count in the mean too.
        computed = len(sampled) / sum(len(reply.ids) for group in groups for reply in group.replies)
        self.sampled = self.sampled.new_tensor(sampled)
        self.advantages = self.advantages.new_tensor(advantages) * computed
        return Batch(pad_sequence(tokens, True), pad_sequence(targets, True, IGNORED), None)


class Grpo(ChatTuning):
    """Learns from rewards. The replies depend on the weights and the seed, but not on the ranks."""

    objective_class = PolicyLoss
    overview = {
        "grpo/reward": "Overview/1 reward",
        "grpo/reply_tokens": "Overview/2 reply length",
        "grpo/thinking_fraction": "Overview/3 fraction that thinks",
    }

    def __init__(self, plan: Plan, world: World, train_step: TrainStep, reward: Reward | None = None) -> None:
        assert plan.config.grpo and isinstance(train_step.objective, PolicyLoss)
        self.settings = plan.config.grpo
        super().__init__(plan, world, train_step, reward or REWARDS.get(self.settings.reward))
        if not (isinstance(train_step.model, LanguageModel) and self.reward):
            raise UserError("grpo needs a LanguageModel, such as a GPT, and the reward that the run was started with.")
        self.model = train_step.model
        self.loss = train_step.objective
        self.loss.prepare(self.settings.temperature, plan.tokenizer.vocab_size, plan.precision.device)
        self.questions = Questions(plan)
        self.groups: list[Group] = []  # of the last step

    def batches(self, cursors: Sequence[Cursor], step: int) -> Any:
        """Open the batches of questions that follow the cursors."""
        return QuestionStream(self.plan, self.questions.train, cursors)

    def forward_backward(self, batch: Any, step: int) -> dict[str, Any]:
        """Sample and reward replies to the questions in `batch`, and compute the gradients."""
        seed = hash((self.plan.config.seed, step)) % 2**63
        self.groups = self.roll_out(batch, self.settings.temperature, seed, self.settings.group_size)
        values = self._measure(self.groups) | {"signal_fraction": fmean(group.has_signal for group in self.groups)}
        metrics = {f"grpo/{name}": value for name, value in values.items()}
        if not values["signal_fraction"]:
            return {"train/loss": 0.0} | metrics
        self.model.eval()  # the loss must be that of the model which sampled, so without dropout
        return self.train_step.forward_backward(self.loss.load(self.groups), step) | metrics

    def update(self, lr_multiplier: float, weight_decay_multiplier: float) -> dict[str, Any]:
        """Change the weights only after a signal, or momentum and weight decay would still move them."""
        has_signal = any(group.has_signal for group in self.groups)
        update = self.train_step.update if has_signal else self.train_step.skip_update
        return update(lr_multiplier, weight_decay_multiplier)

    def roll_out(self, questions: list[Question], temperature: float, seed: int, group_size: int) -> list[Group]:
        """Return a group of rewarded replies to each question, on all ranks."""
        # No top-k, top-p or penalty, since the loss is that of the model's own distribution.
        kept = self.plan.config.generation.model_dump(include={"max_new_tokens", "stop", "batch_size"})
        settings = GenerationConfig(temperature=temperature, seed=seed, **kept)
        tokenizer = self.plan.tokenizer
        seq_len = self.plan.config.model.seq_len
        prompts = [encode_question(question, tokenizer, self.questions.encoder, seq_len) for question in questions]
        indices = range(len(questions))
        with self.evaluating():
            work = partial(complete, self.model, tokenizer, prompts, settings, group_size, "")
            replies = share(work, indices, self.model, self.world)

        def reward(mine: range) -> list[list[float]]:
            return [[apply_reward(self.reward, questions[index], each) for each in replies[index]] for index in mine]

        rewards = share(reward, indices, self.model, self.world)
        return [Group(prompts[index].ids, replies[index], rewards[index]) for index in indices]

    def _measure(self, groups: list[Group]) -> dict[str, float]:
        replies = [reply for group in groups for reply in group.replies]
        reward = fmean(reward for group in groups for reward in group.rewards)
        return {"reward": reward, **reply_metrics(self.plan.tokenizer, replies)}

    def count_tokens(self, before: Sequence[Cursor], after: Sequence[Cursor]) -> int:
        """Count the tokens of the last step's prompts and replies."""
        return sum(len(group.prompt) + len(reply.ids) for group in self.groups for reply in group.replies)

    def validate(self) -> dict[str, float]:
        """Reward greedy replies. The loss is the negative reward, so that the best checkpoint has the highest."""
        if not self.questions.validation:
            return {}
        sets = {name: self.roll_out(questions, 0, 0, 1) for name, questions in self.questions.validation.items()}
        values = self._measure([group for groups in sets.values() for group in groups])
        values |= {f"{name}/reward": self._measure(groups)["reward"] for name, groups in sets.items() if name}
        values["loss"] = 0 - values["reward"]  # never -0.0
        return {f"validation/{key}": value for key, value in values.items()}

    def describe(self, metrics: Metrics, group: str) -> str:
        """Format the reward and the replies for the console."""
        prefix = "grpo" if group == "train" else group
        words = f"reward {metrics[f'{prefix}/reward']:.3f}, {metrics[f'{prefix}/thinking_fraction']:.0%} think"
        words += f", {metrics[f'{prefix}/cut_off_fraction']:.0%} cut off"
        has_signal = group != "train" or metrics["grpo/signal_fraction"]
        return words if has_signal else f"{words}, nothing learned (equal rewards in each group)"

    def summary(self) -> dict[str, str]:
        """Count the batch and the corpus in questions."""
        return self.questions.summary()
