"""A step samples a group of replies to each question, and learns from the differences in their rewards."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from config import GenerationConfig, RunError, UserError
from data import Cursor
from evaluation.answers import reply_metrics
from evaluation.scoring import in_lockstep
from finetuning.chat_tuning import ChatTuning
from finetuning.grpo.loss import Group, PolicyLoss
from finetuning.grpo.questions import Questions, QuestionStream
from finetuning.grpo.rewards import REWARDS, Reward, apply_reward
from generation.conversations import Question
from generation.replies import complete
from launch import Plan, World
from model import LanguageModel
from training.metrics import Metrics
from training.step import TrainStep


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
        if any(group.has_signal for group in self.groups):
            return self.train_step.update(lr_multiplier, weight_decay_multiplier)
        return self.train_step.skip_update(lr_multiplier, weight_decay_multiplier)

    def roll_out(self, questions: list[Question], temperature: float, seed: int, group_size: int) -> list[Group]:
        """Return a group for each question, on all ranks. Each does its share, and a reward that fails stops all."""
        # No top-k, top-p or penalty, since the loss is that of the model's own distribution.
        kept = self.plan.config.generation.model_dump(include={"max_new_tokens", "stop", "batch_size"})
        settings = GenerationConfig(temperature=temperature, seed=seed, **kept)
        first = len(questions) * self.world.rank // self.world.size
        mine = questions[first : len(questions) * (self.world.rank + 1) // self.world.size]
        prompts = [self.questions.encode(question) for question in mine]
        with self.evaluating(), in_lockstep(self.model, self.world):
            replies = complete(self.model, self.plan.tokenizer, prompts, settings, group_size, first)
        groups = []
        failure = None
        try:
            for question, prompt, group in zip(mine, prompts, replies, strict=True):
                groups.append(Group(prompt.ids, group, [apply_reward(self.reward, question, each) for each in group]))
        except RunError as error:
            failure = error
        shares = self.world.all_gather((groups, failure))
        for _, error_of_rank in shares:
            if error_of_rank:
                raise failure or error_of_rank
        return [group for share, _ in shares for group in share]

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
        return {f"validation/{key}": value for key, value in (values | {"loss": 0 - values["reward"]}).items()}

    def describe(self, metrics: Metrics, group: str) -> str:
        """Put the reward and the replies into a few words, and say if the step has taught nothing."""
        prefix = "grpo" if group == "train" else group
        words = f"reward {metrics[f'{prefix}/reward']:.3f}, {metrics[f'{prefix}/thinking_fraction']:.0%} think"
        words += f", {metrics[f'{prefix}/cut_off_fraction']:.0%} cut off"
        has_signal = group != "train" or metrics["grpo/signal_fraction"]
        return words if has_signal else f"{words}, nothing learned (equal rewards in each group)"

    def summary(self) -> dict[str, str]:
        """Count the batch and the corpus in questions."""
        return self.questions.summary()
