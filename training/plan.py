"""Everything that is settled before a model is built: where the run starts, its tokenizer, data and length.

A run starts in one of four ways, and each has a function here: fresh, from a model's weights, from its own
checkpoint, or from another run's.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from checkpoint import Checkpoint, RunFolder, find_checkpoint
from config import Config, TrainingConfig, UserError, notice
from data import Splits, without_unused_origin
from interop import StoredModel, open_model
from tokenizer import Tokenizer
from training.compatibility import check_same_run, inherit_model_config, settings_to_match
from training.optimizer import optimizer_entry, resolve_optimizer, with_defaults
from training.parallel import World
from training.shapes import count_parameters
from training.sizing import Budget, apply_size, flops_in_time, most_tokens, with_vocabulary
from training.system.speed import flops_per_token
from training.training_data import TrainingData, open_data
from training.vocabulary import check_same_tokenizer, find_tokenizer, has_tokenizer

OpenData = Callable[[Checkpoint | None], TrainingData]
VALIDATIONS, LEAST_VALIDATION_INTERVAL = 8, 5  # so that even a short run draws a curve


@dataclass(frozen=True)
class Plan:
    """A run, with every default resolved."""

    config: Config
    given: dict[str, Any]  # the settings that must match on a resume, as the user gave them
    data: TrainingData
    tokenizer: Tokenizer
    vocab_size: int
    total_steps: int = 0  # an estimate, if the length is in epochs
    base: StoredModel | None = None  # the weights to start from
    checkpoint: Checkpoint | None = None  # the run to continue
    is_branch: bool = False  # the checkpoint is another run's
    reasons: Sequence[str] = ()  # for what `model.size` has chosen
    tokenizer_was_given: bool = False  # as a file, and not learned by this start

    @property
    def splits(self) -> Splits:
        """The training and validation corpora."""
        return self.data.splits

    @property
    def epochs(self) -> int | None:
        """The length of the run in epochs, if it is those that end it."""
        return self.config.training.epochs

    @property
    def total_tokens(self) -> int:
        """The length of the run in tokens."""
        return self.total_steps * self.config.batch_tokens

    @cached_property
    def epoch_tokens(self) -> int | None:
        """About how many tokens the run can read before any repeats. None where that is not known."""
        return self.splits.tokens_before_repeat(self.tokenizer)

    @property
    def lr_is_given(self) -> bool:
        """Whether `optimizer.lr` is the user's choice, and so also applies to an optimizer of their own."""
        set_now = self.given["optimizer.lr"] is not None
        if self.checkpoint is None:
            return set_now
        return self.checkpoint.state["train_step"]["lr_is_given"] or (self.is_branch and set_now)


def make_plan(
    config: Config,
    world: World,
    documents: Iterable[Any] | None = None,
    write: bool = True,
    flops_per_second: float | None = None,
    time_step: Callable[[Plan], float] | None = None,
) -> Plan:
    """With `write`, missing data is downloaded and a new tokenizer is saved. A run's own checkpoint comes first.

    A length in minutes is sized for `flops_per_second`, by default the device's. `time_step` then measures it exactly.
    """
    optimizer_entry(config)  # an unknown name should fail before the download
    own_checkpoint = world.on_main(RunFolder(config.run_dir).newest)
    if own_checkpoint is None or own_checkpoint.config.data.validation is None:
        config = _for_own_data(config)
    open_run_data = partial(open_data, config, world, documents, write)
    flops = flops_in_time(config, world, flops_per_second)
    if own_checkpoint:
        plan = _resume(config, own_checkpoint, open_run_data)
    elif config.training.resume_from:
        plan = _branch(config, config.training.resume_from, open_run_data, world)
    elif config.training.init_from:
        plan = _init_from(config, config.training.init_from, open_run_data, world)
    else:
        plan = _start_fresh(config, open_run_data, world, write, flops)
    plan.data.check_tokenizer(plan.tokenizer)
    return _with_length(plan, flops, time_step)


def _for_own_data(config: Config) -> Config:
    data = without_unused_origin(config.data)
    if data is not config.data:
        notice(f"data.train is your own, so validation text is held out from it, in place of {config.data.validation}.")
    return config.model_copy(update={"data": data})


def _start_fresh(config: Config, open_run_data: OpenData, world: World, write: bool, flops: float | None) -> Plan:
    given, data = settings_to_match(config), open_run_data(None)
    tokenizer_was_given = world.on_main(lambda: has_tokenizer(config, data))
    if config.model.size and not tokenizer_was_given:
        config = with_vocabulary(config, Budget(flops, data.splits.tokens_before_repeat()))
    tokenizer = world.on_main(lambda: find_tokenizer(config, data, write), long_wait=True)

    reasons: list[str] = []
    if config.model.size:
        budget = Budget(flops, data.splits.tokens_before_repeat(tokenizer))
        config, reasons = apply_size(config, budget, tokenizer.vocab_size)
    config = config.model_copy(update={"model": config.model.resolved()})
    return Plan(
        config, given, data, tokenizer, tokenizer.vocab_size, reasons=reasons, tokenizer_was_given=tokenizer_was_given
    )


def _init_from(config: Config, name: str, open_run_data: OpenData, world: World) -> Plan:
    """A new run that starts from a model's weights and tokenizer."""
    world.on_main(lambda: open_model(name).vocab_size if world.size > 1 else None, long_wait=True)  # one download
    given, base = settings_to_match(config), open_model(name)
    config = config.model_copy(update={"model": inherit_model_config(config.model, base.shape, name)})
    check_same_tokenizer(config.tokenizer, base, is_resume=False)
    return Plan(config, given, open_run_data(None), base.tokenizer, base.vocab_size, base=base)


def _resume(config: Config, checkpoint: Checkpoint, open_run_data: OpenData) -> Plan:
    """The same run, from its newest checkpoint, with the recipe that it began with."""
    parent = config.training.resume_from
    if parent and Path(parent).resolve() in (checkpoint.path.resolve(), Path(config.run_dir).resolve()):
        config = config.model_copy(deep=True)  # naming the run's own newest checkpoint is a plain resume
        config.training.resume_from = checkpoint.config.training.resume_from
    check_same_run(config, checkpoint)
    data = open_run_data(checkpoint)
    data.check_unchanged(config.run_dir)
    check_same_tokenizer(config.tokenizer, checkpoint, is_resume=True)
    config = config.model_copy(update={"model": checkpoint.config.model})
    return _continuing(config, checkpoint.state["given"], data, checkpoint, is_branch=False)


def _branch(config: Config, parent: str, open_run_data: OpenData, world: World) -> Plan:
    """A new run that takes over another's weights, optimizer, step and place in the data."""
    checkpoint = world.on_main(lambda: find_checkpoint(parent, for_training=True))
    if checkpoint is None:
        raise UserError(
            f"training.resume_from (or preload) is {parent!r}, which is neither a checkpoint nor a run folder. "
            "The .pt files of the script that Firstlight replaces cannot be continued."
        )
    if (config.optimizer.name, config.lora) != (checkpoint.config.optimizer.name, checkpoint.config.lora):
        raise UserError(f"optimizer.name and lora must be those of {parent}. To change them, use training.init_from.")
    given = settings_to_match(config)
    config = config.model_copy(update={"model": inherit_model_config(config.model, checkpoint.config.model, parent)})
    check_same_tokenizer(config.tokenizer, checkpoint, is_resume=False)
    return _continuing(config, given, open_run_data(checkpoint), checkpoint, is_branch=True)


def _continuing(
    config: Config, given: dict[str, Any], data: TrainingData, checkpoint: Checkpoint, is_branch: bool
) -> Plan:
    """What was chosen for the checkpoint's run stays, whatever its length or the rule for it is now."""
    config.optimizer = with_defaults(config.optimizer, checkpoint.config.optimizer.model_dump())
    if config.model.size and "batch_size" not in config.training.model_fields_set:
        config.training = config.training.model_copy(update={"batch_size": checkpoint.config.training.batch_size})
    base = StoredModel.from_checkpoint(checkpoint)
    return Plan(
        config, given, data, base.tokenizer, base.vocab_size, base=base, checkpoint=checkpoint, is_branch=is_branch
    )


def _with_length(plan: Plan, flops: float | None, time_step: Callable[[Plan], float] | None) -> Plan:
    """Fix the number of steps."""
    config, training, checkpoint = plan.config, plan.config.training, plan.checkpoint
    if config.fixed_steps:
        return _with_steps(plan, config.fixed_steps)
    if training.epochs:
        tokens = training.epochs * plan.splits.estimate_tokens(plan.tokenizer)
        return _with_steps(plan, math.ceil(tokens / config.batch_tokens))
    if checkpoint and _same_length(training, checkpoint.config.training):
        return _with_steps(plan, checkpoint.state["total_steps"])
    if training.tokens_per_parameter:
        tokens = math.ceil(training.tokens_per_parameter * count_parameters(config.model, plan.vocab_size))
        return _with_steps(plan, math.ceil(tokens / config.batch_tokens))

    def with_at_most(steps: float) -> Plan:
        most_steps = most_tokens(config, plan.epoch_tokens) / config.batch_tokens
        return _with_steps(plan, max(1, int(min(round(steps), most_steps))))

    guessed = with_at_most((flops or 0) / flops_per_token(config.model, plan.vocab_size) / config.batch_tokens)
    if time_step is None:
        return guessed
    return with_at_most(60 * (training.max_minutes or 0) / time_step(guessed))


def _with_steps(plan: Plan, total_steps: int) -> Plan:
    """Resolve the defaults that depend on the length."""
    config = plan.config.model_copy(deep=True)
    if plan.checkpoint is None:
        config.optimizer = resolve_optimizer(config, total_steps)
    if "validate_every" not in config.training.model_fields_set:
        interval = max(LEAST_VALIDATION_INTERVAL, math.ceil(total_steps / VALIDATIONS))
        config.training.validate_every = min(config.training.validate_every, interval)
    return replace(plan, config=config, total_steps=total_steps)


def _same_length(one: TrainingConfig, other: TrainingConfig) -> bool:
    return (one.max_minutes, one.tokens_per_parameter) == (other.max_minutes, other.tokens_per_parameter)
