"""The one place where the core reaches an add-on, and only when a setting asks for it.

A fork that deletes an add-on's folder loses those settings, and nothing else.
"""

from typing import TYPE_CHECKING, Any

from torch import nn

from checkpoint import Checkpoint
from config import Config, UserError
from data import RecordFormat
from tokenizer import Tokenizer

if TYPE_CHECKING:
    from checkpoint.stored_model import StoredModel
    from launch.plan import Plan
    from training.callbacks import Callback
    from training.method import Method


def open_model(name: str, checkpoint: Checkpoint | None) -> "StoredModel":
    """Open a checkpoint's model, which may have adapters, or else a transformers folder or a model on the Hub."""
    if checkpoint and not (checkpoint.config.lora or "transformers.json" in checkpoint.manifest["files"]):
        from checkpoint.stored_model import StoredModel

        return StoredModel.from_checkpoint(checkpoint)
    from interop import loading

    return loading.open_checkpoint(checkpoint) if checkpoint else loading.open_model(name)


def record_format(config: Config) -> RecordFormat:
    """Choose what a record is: a question, a conversation, or by default a text."""
    if config.grpo:
        from finetuning.grpo.questions import QuestionFormat

        return QuestionFormat(config)
    if config.data.format == "chat":
        from finetuning.chat_data import ChatFormat

        return ChatFormat(config)
    return RecordFormat(config)


def method_class(config: Config) -> "type[Method] | None":
    """Choose how the run learns, if it is not by predicting its data."""
    if config.grpo:
        from finetuning.grpo.method import Grpo

        return Grpo
    if config.data.format == "chat":
        from finetuning.chat_tuning import ChatTuning

        return ChatTuning
    return None


def with_reward(settings: dict[str, Any], reward: object) -> dict[str, Any]:
    """Record that a reward was given to the trainer, so that the run cannot resume with the default one by mistake."""
    if reward is None:
        return settings
    if not callable(reward) or settings.get("grpo") is None:
        raise UserError('reward must be a function of a row and a reply, and the settings need a section "grpo": {}.')
    return settings | {"grpo": settings["grpo"] | {"reward": "given to the Trainer"}}


def prepare_settings(config: Config) -> Config:
    """Give LoRA and GRPO their own defaults, and refuse the settings that do not go with them."""
    if config.lora or config.grpo:
        from finetuning.recipe import prepare_settings

        return prepare_settings(config)
    return config


def check_exports(config: Config, model: nn.Module, tokenizer: Tokenizer | None) -> None:
    """Refuse a run whose milestones could not be exported."""
    if config.training.export_milestones:
        from interop.milestones import check_exports

        check_exports(config.training, model, tokenizer)


def add_adapters(model: nn.Module, plan: "Plan") -> None:
    """Add LoRA's adapters to the model, if the run has any."""
    if plan.config.lora:
        from finetuning.lora import add_adapters

        add_adapters(model, plan)


def callbacks(plan: "Plan", is_main: bool) -> "list[Callback]":
    """Make the callbacks of tasks, Weights & Biases and milestone exports. Only the first rank writes anything."""
    config = plan.config
    made: list[Callback] = []
    if config.training.tasks:
        from evaluation.during_training import Tasks

        made.append(Tasks(plan))
    if config.logging.wandb and is_main:
        from interop.weights_and_biases import WeightsAndBiases

        made.append(WeightsAndBiases(config))
    if config.training.export_milestones and is_main:
        from interop.milestones import MilestoneExports

        made.append(MilestoneExports())
    return made
