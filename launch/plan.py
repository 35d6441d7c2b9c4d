"""The plan of a run, and the order in which its parts are settled."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from checkpoint import Description, Length
from config import Config, ModelConfig, UserError
from data import Cursor, Splits, download_missing, open_splits
from finetuning.grpo.questions import open_questions
from interop import StoredModel
from interop.milestones import check_exports
from interop.transformers_model import TransformersModel
from launch.execution import Execution, plan_execution, settle_precision
from launch.length import resolve_length, seconds_per_step, too_short_error
from launch.machine import check_machine
from launch.recipe import OptimizerRule, with_recipe
from launch.repeats import most_tokens
from launch.sizing import Budget, with_batch, with_shape, with_vocabulary
from launch.speed import typical_flops_per_second
from launch.start import Start, check_download_names, check_same_data, find_start, settle_grpo
from launch.vocabulary import find_tokenizer, names_a_tokenizer
from launch.world import World
from model import LanguageModel, Precision, build_model
from model.costs import Costs, count_costs
from model.variants import build_skeleton, count_size
from tokenizer import Tokenizer

ModelArgument = nn.Module | Callable[[ModelConfig, int], nn.Module] | None


@dataclass(frozen=True)
class Plan:
    """A run's description, what it names opened, and how this machine carries it out."""

    description: Description
    start: Start
    splits: Splits
    tokenizer: Tokenizer
    tokenizer_was_given: bool  # as a file, and not by weights or by training one
    cursors: list[Cursor]  # where the data starts
    epoch_tokens: int | None  # about how many the run can read before any repeats
    costs: Costs
    size: int  # the parameters that `model.size` counts
    precision: Precision
    precision_reason: str
    execution: Execution

    @property
    def config(self) -> Config:
        """The settings, with every value written out."""
        return self.description.config

    @property
    def length(self) -> Length:
        """The run's steps and tokens."""
        return self.description.length


Rehearsal = Callable[[Plan], Callable[[int], None]]  # gives a function that takes so many steps on a spare model


def make_plan(
    config: Config,
    world: World,
    rule: OptimizerRule | None = None,
    *,
    model: ModelArgument = None,
    documents: Iterable[Any] | None = None,
    write: bool = True,
    rehearse: Rehearsal | None = None,
    flops_per_second: float | None = None,
) -> Plan:
    """`rule` fills in the optimizer's settings. With `write`, missing data is downloaded and a new tokenizer saved.

    A trainer gives `rehearse`. Then a run that this machine cannot do is refused, and minutes are timed. Without it,
    they are estimated from `flops_per_second`, which by default is typical of the device.
    """
    config, start = find_start(config, world, model)
    config = settle_grpo(config, start)
    checkpoint, resumed = start.checkpoint, start.resumed
    config, precision, precision_reason = settle_precision(config, checkpoint.config if checkpoint else None, world)
    if rehearse and not (model is not None or start.base or config.model.size):  # to refuse before any download
        check_exports(config.training, skeleton := build_skeleton(config.model, vocab_size=1))
        least = count_costs(skeleton, config.model.seq_len, precision.dtype)
        check_machine(config, least, precision, world.size, config.fixed_steps or 0)
    splits = open_data(config, start, world, documents, write)

    flops = None
    if config.training.max_minutes and not resumed:
        flops_per_second = flops_per_second or world.size * world.on_main(lambda: typical_flops_per_second(precision))
        flops = 60 * config.training.max_minutes * flops_per_second
    config, tokenizer, was_given = _settle_tokenizer(config, start, splits, flops, world, write)
    vocab_size = start.base.vocab_size if start.base else tokenizer.vocab_size
    budget = Budget(flops, splits.tokens_before_repeat(tokenizer))
    config, costs, size, reasons = _settle_model(config, start, model, vocab_size, budget, precision)
    cursors = _starting_cursors(config, start, splits)

    def plan_for(length: Length) -> Plan:
        description = Description(
            config=with_recipe(config, length, budget.epoch_tokens, None if checkpoint else rule),
            given=start.given,
            lr_is_given=start.lr_is_given,
            length=length,
            vocab_size=vocab_size,
            train=splits.state(),
            validation=splits.validation_state(),
            tokenizer=tokenizer.fingerprint,
            documents_from_python=documents is not None,
            reasons=resumed.reasons if resumed else reasons,
        )
        if rehearse and model is None:
            check_machine(description.config, costs, precision, world.size, length.steps)
        execution = plan_execution(description.config, costs, length.tokens, precision, world)
        data = (splits, tokenizer, was_given, cursors, budget.epoch_tokens)
        return Plan(description, start, *data, costs, size, precision, precision_reason, execution)

    def length_at(step_seconds: Callable[[], float]) -> Length:
        limit = most_tokens(config, budget.epoch_tokens)
        return resolve_length(config, checkpoint, size, lambda: splits.estimate_tokens(tokenizer), step_seconds, limit)

    if resumed:
        return plan_for(resumed.length)
    plan = plan_for(length_at(lambda: config.batch_tokens * costs.flops_per_token / (flops_per_second or 1)))
    if rehearse and config.training.max_minutes:  # the estimate is good enough to build the steps that are timed
        return plan_for(length_at(lambda: seconds_per_step(lambda: rehearse(plan), config, world)))
    return plan


def plan_without_data(config: Config, flops_per_second: float | None) -> tuple[Config, Costs, Precision]:
    """As much of a plan as can be known before the data has been downloaded."""
    config, start = find_start(config, World())
    check_download_names(config.data)
    config, precision, _ = settle_precision(config, None, World())
    seconds = 60 * (config.training.max_minutes or 0)
    budget = Budget(seconds * (flops_per_second or typical_flops_per_second(precision)) or None, epoch_tokens=None)
    if config.model.size:
        config = with_vocabulary(config, budget)
    vocab_size = start.base.vocab_size if start.base else config.tokenizer.vocab_size
    return *_settle_model(config, start, None, vocab_size, budget, precision)[:2], precision


def construct_model(config: ModelConfig, vocab_size: int, base: StoredModel | None, given: ModelArgument) -> nn.Module:
    """The run's model with its initial values: the one that was `given` to the trainer, or ours, or transformers'."""
    if base is None or base.architecture is None or isinstance(given, TransformersModel):
        return given if isinstance(given, nn.Module) else (given or build_model)(config, vocab_size)
    if given is not None:
        raise UserError(f"{base.name} runs through transformers, so the Trainer cannot be given another model for it.")
    if config.dropout:
        raise UserError(f"{base.name} keeps the dropout of its own config.json. Leave model.dropout out.")
    model = TransformersModel(config, base.architecture)
    if model.max_length and config.rope_theta != base.shape.rotary_base:
        raise UserError(f"{base.name} has no single rotary base to raise. Leave model.rope_theta out.")
    return model


def open_data(config: Config, start: Start, world: World, documents: Iterable[Any] | None, write: bool) -> Splits:
    """The corpora, read as the checkpoint has read them. With `write`, missing files are downloaded first."""
    if documents is None:
        check_download_names(config.data)
    if write and documents is None:
        world.on_main(lambda: download_missing(config.data), long_wait=True)
    stored = start.checkpoint.description.train if start.checkpoint else []
    if config.grpo and start.tokenizer:
        splits = open_questions(config, start.tokenizer, stored, documents)
    else:
        splits = open_splits(config.data, documents, stored=stored, tokenizer_file=config.tokenizer.file)
    if start.resumed:
        check_same_data(start.resumed, splits.state())
    return splits


def _settle_tokenizer(
    config: Config, start: Start, splits: Splits, flops: float | None, world: World, write: bool
) -> tuple[Config, Tokenizer, bool]:
    """Also returns whether a file gave it."""
    tokenizer, was_given = start.tokenizer, False
    if tokenizer is None:
        was_given = bool(splits.token_corpora()) or world.on_main(lambda: names_a_tokenizer(config.tokenizer))
        if config.model.size and not was_given:
            config = with_vocabulary(config, Budget(flops, splits.tokens_before_repeat()))
        tokenizer = world.on_main(lambda: find_tokenizer(config, splits, write), long_wait=True)
    splits.check(tokenizer)
    return config, tokenizer, was_given


def _settle_model(
    config: Config, start: Start, given: ModelArgument, vocab_size: int, budget: Budget, precision: Precision
) -> tuple[Config, Costs, int, tuple[str, ...]]:
    """The settings with the shape and the batch, the model's costs and size, and the reasons for what was chosen."""
    has_shape = start.base is not None or isinstance(given, LanguageModel)
    if config.model.size and not has_shape:
        config = with_shape(config, budget, vocab_size)
    config = config.model_copy(update={"model": config.model.resolved()})
    with torch.device("meta" if given is None else "cpu"), torch.random.fork_rng(devices=[]):
        model = construct_model(config.model, vocab_size, start.base, given)
    costs, size = count_costs(model, config.model.seq_len, precision.dtype), count_size(model)
    reasons: tuple[str, ...] = ()
    if config.model.size and start.checkpoint is None:
        config, reasons = with_batch(config, budget, costs, size, has_shape)
    return config, costs, size, reasons


def _starting_cursors(config: Config, start: Start, splits: Splits) -> list[Cursor]:
    if (checkpoint := start.checkpoint) is None:
        return [Cursor()] * len(splits.train)
    stored = [Cursor.from_json(corpus["cursor"]) for corpus in checkpoint.state["data"]]
    before, now = ((each.model.seq_len, each.seed) for each in (checkpoint.config, config))
    cursors = splits.carry_over(checkpoint.description.train, stored, before, now)
    epochs = config.training.epochs
    if start.is_branch and epochs and min(cursor.epochs for cursor in cursors) >= epochs:
        raise too_short_error(checkpoint)
    return cursors
