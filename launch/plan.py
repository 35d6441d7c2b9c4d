"""The plan of a run: every choice that is made before its first step, in the order in which they are made."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import date
from statistics import fmean
from typing import Any

import torch

from checkpoint import Checkpoint, Description, Length
from config import Config, UserError
from data import Cursor, Splits
from launch import addons
from launch.data import context_for_data, open_data, starting_cursors
from launch.execution import Execution, choose_run_precision, plan_execution
from launch.length import choose_length, stage_fractions, too_short_error
from launch.memory import expected_memory, total_memory
from launch.recipe import most_tokens, with_recipe, with_shortcuts
from launch.sizing import Budget, context_for, with_batch, with_shape, with_vocabulary
from launch.speed import GPU_UTILISATION, Card, typical_flops_per_second
from launch.start import Start, find_start
from launch.vocabulary import find_tokenizer
from launch.world import World
from model import GPT, LanguageModel, Precision
from model.costs import Costs, count_costs
from model.self_check import can_sample
from model.variants import ModelArgument, count_size
from tokenizer import Tokenizer

USUAL_CONTEXT = 2048  # the most that a run takes unasked for chat rows, or from someone else's model
LEAST_CONTEXT = 128


@dataclass(frozen=True)
class Plan:
    """A run's stored description, its opened data and tokenizer, and how this machine carries it out."""

    description: Description
    start: Start
    before_recipe: Config  # the settings without the values that follow from the length
    splits: Splits
    tokenizer: Tokenizer
    cursors: list[Cursor]  # where the data starts
    epoch_tokens: int | None  # about how many the run can read before any repeats
    costs: Costs  # at the full context, with the whole vocabulary
    shape_flops: dict[tuple[int, int | None], int]  # for a token, by a stage's `seq_len` and `softmax_sample`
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
        """The run's steps, stages and tokens."""
        return self.description.length

    def flops_per_token(self, step: int | None = None) -> float:
        """Return the mean FLOPs of a token up to this step, or over the whole run."""
        tokens = self.length.stage_tokens(step or self.length.steps)
        flops = [self.shape_flops[stage.seq_len, stage.softmax_sample] for stage in self.length.stages]
        return fmean(flops, tokens)


def make_plan(
    config: Config,
    world: World,
    model: ModelArgument = None,
    documents: Iterable[Any] | None = None,
    write: bool = True,
    card: Card | None = None,
) -> Plan:
    """Plan a run. With `write`, missing data is downloaded and a new tokenizer is saved.

    Minutes become steps at the typical speed of the device, or of a `card` that is not here.
    """
    config, start = find_start(config, world, model)
    config = addons.prepare_settings(config)
    parent = start.checkpoint
    config, precision, precision_reason = choose_run_precision(config, parent.config if parent else None, world)
    splits = open_data(config, start, world, documents, write)

    budget = budget_of(config, precision, world, card)
    if config.model.size and not start.tokenizer:
        config = with_vocabulary(config, replace(budget, epoch_tokens=splits.tokens_before_repeat()))
    tokenizer = start.tokenizer or world.on_main(lambda: find_tokenizer(config, splits, write), long_wait=True)
    vocab_size = start.base.vocab_size if start.base else tokenizer.vocab_size

    if not parent and "seq_len" not in start.asked.model.model_fields_set:
        config = _with_context(config, start, splits, tokenizer, precision, world, budget.memory)
    splits.format.config = config
    budget = replace(budget, epoch_tokens=splits.tokens_before_repeat(tokenizer))
    config, costs, shape_flops, size = choose_model(config, start, model, vocab_size, budget, precision)
    cursors = starting_cursors(config, start, splits)
    epochs = config.training.epochs
    if parent and start.is_branch and epochs and min(cursor.epochs for cursor in cursors) >= epochs:
        raise too_short_error(parent)

    if start.resumed:
        length = start.resumed.length
    elif epochs:
        length = choose_length(config, parent, max(epochs * splits.estimate_tokens(tokenizer), _tokens_of(parent) + 1))
    else:
        length = choose_length(config, parent, planned_tokens(config, parent, size, budget, costs.flops_per_token))
    chose_lr = start.asked.optimizer.lr is not None and not start.resumed
    description = Description(
        config=_with_recipe(config, length, budget.epoch_tokens),
        given=start.resumed.given if start.resumed else start.asked.must_match_on_resume(),
        lr_is_given=chose_lr or bool(parent and parent.description.lr_is_given),
        length=length,
        vocab_size=vocab_size,
        train=splits.state(),
        trained_context=max(config.model.seq_len, start.base.trained_context if start.base else 0),
        is_chat=config.data.format == "chat" or bool(start.base and start.base.is_chat),
        date=parent.description.date if parent else world.on_main(date.today).isoformat(),
        validation=splits.validation_state(),
        tokenizer=tokenizer.fingerprint,
        documents_from_python=documents is not None,
    )
    return Plan(
        description=description,
        start=start,
        before_recipe=config,
        splits=splits,
        tokenizer=tokenizer,
        cursors=cursors,
        epoch_tokens=budget.epoch_tokens,
        costs=costs,
        shape_flops=shape_flops,
        size=size,
        precision=precision,
        precision_reason=precision_reason,
        execution=plan_execution(description.config, costs, length.tokens, precision, world),
    )


def with_measured_speed(plan: Plan, seconds_per_token: float) -> Plan:
    """Fit a run that is given in minutes to the speed that its steps really have."""
    config = plan.before_recipe
    parent = plan.start.checkpoint
    flops = 60 * (config.training.max_minutes or 0) / seconds_per_token * plan.flops_per_token()
    tokens = planned_tokens(config, parent, plan.size, Budget(flops, plan.epoch_tokens), plan.flops_per_token())
    length = choose_length(config, parent, tokens)
    config = _with_recipe(config, length, plan.epoch_tokens)
    return replace(plan, description=replace(plan.description, config=config, length=length))


def budget_of(config: Config, precision: Precision, world: World, card: Card | None) -> Budget:
    """Return the FLOPs that the run's minutes allow, and the memory, on this machine or else on a `card`."""
    seconds = 60 * (config.training.max_minutes or 0)
    if card:
        return Budget(seconds * card.teraflops * 1e12 * GPU_UTILISATION or None, None, card.gigabytes * 10**9)
    flops = seconds * world.size * world.on_main(lambda: typical_flops_per_second(precision)) if seconds else None
    return Budget(flops, None, world.all_reduce_min(total_memory(precision.device)))


def choose_model(
    config: Config, start: Start, given: ModelArgument, vocab_size: int, budget: Budget, precision: Precision
) -> tuple[Config, Costs, dict[tuple[int, int | None], int], int]:
    """Fill in the shape, the batch and the stages. Also return a plan's `costs`, `shape_flops` and `size`."""
    has_shape = start.base or isinstance(given, LanguageModel)
    if config.model.size and not has_shape:
        config = with_shape(config, budget, vocab_size)
    config = config.model_copy(update={"model": config.model.resolved()})
    if config.model.has("bigram_table") and config.model.bigram_rows_per_token is None:
        from model.speedrun.tables import MOST_ROWS_PER_TOKEN, choose_rows_per_token

        rows = choose_rows_per_token(config.model, vocab_size, budget.epoch_tokens, budget.memory)
        config.model.bigram_rows_per_token = MOST_ROWS_PER_TOKEN if has_shape else rows
    with torch.device("meta" if given is None else "cpu"), torch.random.fork_rng(devices=[]):
        model = start.construct(config.model, vocab_size, given)
    may_sample = can_sample(model, config.training) and config.trains_all_weights
    config = with_shortcuts(config, vocab_size, isinstance(model, GPT), may_sample)
    training = config.training
    if training.softmax_sample and not (may_sample and training.softmax_sample < vocab_size):
        raise UserError(
            f"training.softmax_sample must be below the vocabulary's {vocab_size:,} entries, and needs the plain head "
            "and loss: no adapters, z_loss or label_smoothing, and no edit of `project` or `loss_terms`. Set it to 0."
        )
    shapes = {(stage.seq_len, stage.softmax_sample) for _, stage in stage_fractions(config)}
    shapes.add((config.model.seq_len, None))
    shape_costs = {shape: count_costs(model, shape[0], precision.dtype, training, shape[1]) for shape in shapes}
    costs = shape_costs[config.model.seq_len, None]
    size = count_size(model)
    if config.model.size and not start.checkpoint:
        config = with_batch(config, budget, costs, size)
    return config, costs, {shape: each.flops_per_token for shape, each in shape_costs.items()}, size


def planned_tokens(
    config: Config, parent: Checkpoint | None, size: int, budget: Budget, flops_per_token: float
) -> float:
    """Return a length that is given in tokens, in tokens for each parameter or in minutes, as tokens."""
    training = config.training
    if not (training.max_minutes and budget.flops):
        return training.max_tokens or (training.tokens_per_parameter or 0) * size
    if parent and training.max_minutes == parent.config.training.max_minutes:
        return parent.description.length.tokens
    time_left = 1 - parent.state["progress"]["train_seconds"] / (60 * training.max_minutes) if parent else 1
    steps = round(time_left * budget.flops / flops_per_token / config.batch_tokens)
    steps = int(min(steps, most_tokens(config, budget.epoch_tokens) / config.batch_tokens))
    return _tokens_of(parent) + (max(1, steps) * config.batch_tokens if time_left > 0 else 0)


def _tokens_of(parent: Checkpoint | None) -> int:
    return parent.description.length.tokens_at(parent.step) if parent else 0


def _with_recipe(config: Config, length: Length, epoch_tokens: int | None) -> Config:
    return with_recipe(config, length.steps, epochs=length.tokens / (epoch_tokens or math.inf))


def _with_context(
    config: Config, start: Start, splits: Splits, tokenizer: Tokenizer, precision: Precision, world: World, memory: int
) -> Config:
    """Choose a context that holds the chat rows. A fine-tune's also fits its text and the device."""
    config = config.model_copy(deep=True)
    base = start.base
    for_rows = context_for_data(config, splits, tokenizer, base.trained_context if base else USUAL_CONTEXT)
    if for_rows:
        config.model.seq_len = for_rows
    elif base and config.model.size == "auto":
        config.model.seq_len = min(config.model.seq_len, context_for(config.model.d_model))
    elif base and not base.checkpoint:
        config.model.seq_len = min(config.model.seq_len, USUAL_CONTEXT)
    epoch_tokens = math.inf if config.data.format == "chat" else splits.tokens_before_repeat(tokenizer) or math.inf
    while base and config.model.seq_len > LEAST_CONTEXT:
        with torch.device("meta"):
            model = base.construct(config.model)
        costs = count_costs(model, config.model.seq_len, precision.dtype)
        needed = sum(expected_memory(config, costs, precision, 1, world.size).values())
        if config.batch_tokens <= epoch_tokens and needed <= memory:
            break
        config.model.seq_len //= 2
    return config
