"""The plan of a run: every choice that is made before its first step, in the order in which they are made."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import date
from statistics import fmean
from typing import Any

import torch

from checkpoint import Description, Length
from config import Config, UserError
from data import Cursor, Splits
from launch import addons
from launch.data import context_for_data, open_data, starting_cursors
from launch.execution import Execution, Machine, choose_run_precision, find_machine, plan_execution
from launch.length import choose_length, planned_tokens, stage_fractions, too_short_error
from launch.memory import expected_memory
from launch.recipe import with_recipe, with_shortcuts
from launch.sizing import choose_batch, choose_size, context_for
from launch.speed import Card
from launch.start import Start, find_start
from launch.vocabulary import find_tokenizer
from launch.world import World
from model import GPT, LanguageModel, Precision
from model.costs import Costs, count_costs
from model.self_check import supports_sampled_softmax
from model.variants import ModelArgument, count_size
from tokenizer import Tokenizer

USUAL_CONTEXT = 2048  # the most that a run takes unasked for chat rows, or from someone else's model


@dataclass(frozen=True)
class Outline:
    """The part of a plan that can be made without reading the data."""

    config: Config  # with every value written out
    before_recipe: Config  # without the values that follow from the length
    start: Start
    length: Length
    epoch_tokens: int | None  # about how many tokens the run can read before a source repeats
    costs: Costs  # at the full context, with the whole vocabulary
    shape_flops: dict[tuple[int, int | None], int]  # FLOPs per token, by a stage's (seq_len, softmax_sample)
    size: int  # the parameters that `model.size` counts
    machine: Machine
    execution: Execution

    def flops_per_token(self, step: int | None = None) -> float:
        """Return the mean FLOPs of a token up to this step, or over the whole run."""
        flops = [self.shape_flops[stage.seq_len, stage.softmax_sample] for stage in self.length.stages]
        return fmean(flops, self.length.stage_tokens(step or self.length.steps))


@dataclass(frozen=True)
class Plan(Outline):
    """An outline, with the opened data and the tokenizer."""

    description: Description  # what checkpoints store of the plan
    splits: Splits
    tokenizer: Tokenizer
    cursors: list[Cursor]  # where the data starts
    precision: Precision
    precision_reason: str


def make_plan(
    config: Config,
    world: World,
    model: ModelArgument = None,
    documents: Iterable[Any] | None = None,
    write: bool = True,
    card: Card | None = None,
) -> Plan:
    """Plan a run for this machine, or for a `card`. With `write`, data is downloaded and a new tokenizer saved."""
    config, start = find_start(config, world, model)
    parent = start.checkpoint
    config = addons.prepare_settings(config)
    config, precision, reason = choose_run_precision(config, parent.config if parent else None, world)
    machine = find_machine(config, precision, world, card)

    splits = open_data(config, start, world, documents, write)
    if config.model.size and not start.tokenizer and "vocab_size" not in config.tokenizer.model_fields_set:
        _, config.tokenizer.vocab_size = choose_size(config, machine.flops_per_second, splits.tokens_before_repeat())
    tokenizer = start.tokenizer or world.on_main(lambda: find_tokenizer(config, splits, write), long_wait=True)
    if not parent and "seq_len" not in start.asked.model.model_fields_set:
        _choose_context(config, start, machine, splits, tokenizer)

    cursors = starting_cursors(config, start, splits)
    epochs = None if start.resumed else config.training.epochs
    if epochs and parent and min(cursor.epochs for cursor in cursors) >= epochs:
        raise too_short_error(parent)
    epoch_tokens = splits.estimate_tokens(tokenizer) if epochs else splits.tokens_before_repeat(tokenizer)
    outline = make_outline(config, start, machine, (start.base or tokenizer).vocab_size, epoch_tokens, model)
    today = world.on_main(date.today).isoformat()
    return Plan(
        **vars(outline),
        description=_describe(outline, splits, tokenizer, today, documents is not None),
        splits=splits,
        tokenizer=tokenizer,
        cursors=cursors,
        precision=precision,
        precision_reason=reason,
    )


def make_outline(
    config: Config, start: Start, machine: Machine, vocab_size: int, epoch_tokens: int | None, given: ModelArgument
) -> Outline:
    """Choose the model's shape, the stages, the batch, the length and the recipe. This changes `config`."""
    has_shape = start.base or isinstance(given, LanguageModel)
    if config.model.size and not has_shape:
        config.model, _ = choose_size(config, machine.flops_per_second, epoch_tokens, vocab_size)
    if config.model.has("bigram_table") and not config.model.bigram_rows_per_token:
        from model.speedrun.tables import MOST_ROWS_PER_TOKEN, choose_rows_per_token

        rows = choose_rows_per_token(config.model, vocab_size, epoch_tokens, machine.memory)
        config.model.bigram_rows_per_token = MOST_ROWS_PER_TOKEN if has_shape else rows
    config.model = config.model.resolved()
    with torch.device("meta" if given is None else "cpu"), torch.random.fork_rng(devices=[]):
        model = start.construct(config.model, vocab_size, given)

    may_sample = supports_sampled_softmax(model, config.training) and not config.lora
    config = with_shortcuts(config, vocab_size, isinstance(model, GPT), may_sample)
    sample = config.training.softmax_sample
    if sample and not (may_sample and sample < vocab_size):
        raise UserError(
            f"training.softmax_sample must be below the vocabulary's {vocab_size:,} entries, and needs the plain head "
            "and loss: no adapters, z_loss or label_smoothing, and no edit of `project` or `loss_terms`. Set it to 0."
        )

    dtype = machine.precision.dtype
    costs = count_costs(model, config.model.seq_len, dtype, config.training)
    flops: dict[tuple[int, int | None], int] = {(config.model.seq_len, None): costs.flops_per_token}
    for _, stage in stage_fractions(config):
        shape = (stage.seq_len, stage.softmax_sample)
        if shape not in flops:
            flops[shape] = count_costs(model, shape[0], dtype, config.training, shape[1]).flops_per_token
    size = count_size(model)
    speed = machine.flops_per_second / costs.flops_per_token  # in tokens per second

    if start.resumed:
        length = start.resumed.length
    else:
        choose_batch(config, planned_tokens(config, size, epoch_tokens, speed), epoch_tokens)
        length = choose_length(config, start.checkpoint, size, epoch_tokens, speed)
    complete = with_recipe(config, length.steps, length.tokens / (epoch_tokens or math.inf))
    execution = plan_execution(complete, costs, length.tokens, machine)
    return Outline(complete, config, start, length, epoch_tokens, costs, flops, size, machine, execution)


def with_measured_speed(plan: Plan, seconds_per_token: float) -> Plan:
    """Fit a run that is given in minutes to the speed that its steps really have."""
    config = plan.before_recipe
    length = choose_length(config, plan.start.checkpoint, plan.size, plan.epoch_tokens, 1 / seconds_per_token)
    config = with_recipe(config, length.steps, length.tokens / (plan.epoch_tokens or math.inf))
    description = replace(plan.description, config=config, length=length)
    return replace(plan, config=config, length=length, description=description)


def _choose_context(config: Config, start: Start, machine: Machine, splits: Splits, tokenizer: Tokenizer) -> None:
    """Set a context that holds the chat rows. A fine-tune's also fits its text and the device."""
    base = start.base
    shape = config.model
    for_rows = context_for_data(config, splits, tokenizer, base.trained_context if base else USUAL_CONTEXT)
    if for_rows:
        shape.seq_len = for_rows
    elif base and shape.size == "auto":
        shape.seq_len = min(shape.seq_len, context_for(shape.d_model))
    elif base and not base.checkpoint:
        shape.seq_len = min(shape.seq_len, USUAL_CONTEXT)
    while base and shape.seq_len > 128:
        with torch.device("meta"):
            model = base.construct(shape)
        costs = count_costs(model, shape.seq_len, machine.precision.dtype)
        needed = sum(expected_memory(config, costs, machine.precision, 1, machine.ranks).values())
        fits_text = for_rows or config.batch_tokens <= (splits.tokens_before_repeat(tokenizer) or math.inf)
        if fits_text and needed <= machine.memory:
            break
        shape.seq_len //= 2


def _describe(outline: Outline, splits: Splits, tokenizer: Tokenizer, today: str, from_python: bool) -> Description:
    config = outline.config
    start = outline.start
    base = start.base
    earlier = start.checkpoint.description if start.checkpoint else None
    chose_lr = start.asked.optimizer.lr is not None and not start.resumed
    return Description(
        config=config,
        given=start.resumed.given if start.resumed else start.asked.must_match_on_resume(),
        lr_is_given=chose_lr or bool(earlier and earlier.lr_is_given),
        length=outline.length,
        vocab_size=(base or tokenizer).vocab_size,
        train=splits.state(),
        trained_context=max(config.model.seq_len, base.trained_context if base else 0),
        is_chat=config.data.format == "chat" or bool(base and base.is_chat),
        date=earlier.date if earlier else today,
        validation=splits.validation_state(),
        tokenizer=tokenizer.fingerprint,
        documents_from_python=from_python,
    )
