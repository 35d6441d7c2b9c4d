"""How a run learns: by predicting its data, or from rewards. The loop is the same for both."""

from collections.abc import Callable
from typing import Any

from config import UserError
from launch import Plan, World
from launch.plan import ModelArgument
from training.evaluator import Evaluator
from training.optimizer import OptimizerArgument
from training.step import TrainStep

RewardArgument = Callable[[dict[str, Any], str], float] | None


def with_reward(settings: dict[str, Any], reward: RewardArgument) -> dict[str, Any]:
    """The settings record that a reward was given, so that the run cannot resume with the default one by mistake."""
    if reward is None:
        return settings
    if not callable(reward) or settings.get("grpo") is None:
        raise UserError('reward must be a function of a row and a reply, and the settings need a section "grpo": {}.')
    return settings | {"grpo": settings["grpo"] | {"reward": "given to the Trainer"}}


def build_method(
    plan: Plan, world: World, model: ModelArgument, optimizer: OptimizerArgument, reward: RewardArgument
) -> tuple[TrainStep, Evaluator]:
    """The run's step, and its evaluator."""
    if plan.config.grpo:
        from finetuning.grpo.step import GrpoEvaluator, GrpoStep  # pretraining never imports it

        grpo_step = GrpoStep(plan, world, model, optimizer, reward)
        return grpo_step, GrpoEvaluator(plan, grpo_step)
    train_step = TrainStep(plan, world, model, optimizer)
    return train_step, Evaluator(plan, train_step)
