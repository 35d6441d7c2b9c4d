"""What happens around the loop: setting a run up, restoring it, and shutting it down."""

import copy
import gc
import json
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from checkpoint import Checkpoint, read_metrics
from checkpoint.probe import record_probe
from config import Config, RunError, UserError, notice
from config.signals import StopSignals
from data import BatchStream
from launch import Plan, World, addons, make_plan
from launch.execution import check_machine
from launch.memory import SMALLER_MODEL, SMALLER_STEP, explaining_out_of_memory, training_attention_kernel
from launch.plan import with_measured_speed
from launch.speed import measured_peak_flops
from launch.summary import describe_plan, format_summary
from launch.world import explaining_lost_ranks, local_rank
from model import LanguageModel, Objective, choose_precision
from model.costs import count_costs
from model.self_check import check_model
from model.variants import ModelArgument, build_skeleton
from training.optimizer import OptimizerArgument, check_optimizer_name
from training.provenance import record_start
from training.state import restore_train_step
from training.step import TrainStep

if TYPE_CHECKING:
    from training.trainer import Trainer


def plan_run(
    config: Config, world: World, model: ModelArgument, optimizer: OptimizerArgument, documents: Iterable[Any] | None
) -> Plan:
    """Make the plan, refuse a run that this machine cannot do, and time the steps of one that is given in minutes."""
    check_optimizer_name(config)
    if model is None and config.from_scratch and not config.model.size:  # so that it is refused before any download
        precision = choose_precision(config.runtime, local_rank())
        skeleton = build_skeleton(config.model, vocab_size=1)
        addons.check_exports(config, skeleton, None)
        least = count_costs(skeleton, config.model.seq_len, precision.dtype)
        steps = config.training.max_steps or (config.training.max_tokens or 0) // config.batch_tokens
        check_machine(config, least, precision, world.size, steps)
    plan = make_plan(config, world, model, documents)
    if model is None:
        check_machine(plan.config, plan.costs, plan.precision, world.size, plan.length.steps)
    if config.training.max_minutes and not plan.start.resumed:
        plan = with_measured_speed(plan, _seconds_per_token(plan, world, model, optimizer))
    return plan


def build_run_model(plan: Plan, given: ModelArgument, world: World) -> tuple[nn.Module, str, str]:
    """Return the model with its starting weights, the `probe.json` of its checkpoints, and its self-check's result.

    Every rank constructs the whole model in host memory from the same seed, so all start with the same tensors.
    """
    config = plan.config
    base = plan.start.base
    entries = plan.tokenizer.vocab_size
    torch.manual_seed(config.seed)
    model = plan.start.construct(config.model, plan.description.vocab_size, given)
    if getattr(model, "vocab_size", entries) < entries:
        raise UserError(f"The model has {model.vocab_size} entries, but the tokenizer {entries}.")
    with torch.random.fork_rng(devices=[]):
        self_check = check_model(model, config, None if isinstance(given, nn.Module) else given)
        world.on_main(lambda: addons.check_exports(config, model, plan.tokenizer))
        strict = True
        probe = {}
        if getattr(model, "needs_probe", True):
            strict = not base or world.on_main(lambda: base.check_start(model, config, plan.start.resumed, given))
            probe = world.on_main(lambda: record_probe(model, config.model.seq_len, entries, config.training))
    addons.add_adapters(model, plan)
    if isinstance(model, LanguageModel):
        model.recompute_blocks = config.runtime.activation_checkpointing
        model.tokenizer = plan.tokenizer
        model.is_chat = plan.description.is_chat
        model.trained_context = plan.description.trained_context
    if base:
        base.load_into(model, strict)
    return model, json.dumps(probe), self_check


def _seconds_per_token(plan: Plan, world: World, given: ModelArgument, optimizer: OptimizerArgument) -> float:
    """Time a throwaway model for 5% of the run, within 1 to 30 s."""
    notice("Measuring the speed, to fit the run into training.max_minutes.")
    spare = build_run_model(plan, copy.deepcopy(given), world)[0]
    if isinstance(optimizer, torch.optim.Optimizer):  # it holds the parameters of the real model
        optimizer = None
    allowance = min(max(3 * (plan.config.training.max_minutes or 0), 1.0), 30.0)
    seconds = TrainStep(plan, world, spare, optimizer, Objective).time_steps(allowance)
    del spare
    torch.compiler.reset()  # its caches would keep the spare model alive
    gc.collect()
    return world.on_main(lambda: seconds)


def restore(trainer: "Trainer", checkpoint: Checkpoint) -> None:
    """Restore the optimizer, callbacks and progress. The weights are already loaded."""
    restore_train_step(trainer.train_step, checkpoint)
    trainer.callbacks.load_state_dict(checkpoint.state["callbacks"])
    trainer.advance(**checkpoint.state["progress"])
    if trainer.finished:  # its last validation came after its last checkpoint, so only the log has it
        for row in read_metrics(trainer.folder.path):
            trainer.latest |= row if row["step"] == trainer.step else {}
        trainer.advance(validation_loss=trainer.latest.get("validation/loss"))
        return
    notice(f"Resuming from step {trainer.step}: {checkpoint.path}")
    is_branch = trainer.plan.start.is_branch
    if is_branch or checkpoint.description.validation != trainer.plan.description.validation:
        trainer.advance(validation_loss=None, best_validation_loss=None, initial_validation_loss=None)
        if not is_branch:
            notice("The validation data is not what it was, so scores start afresh. The earlier best checkpoint stays.")


@contextmanager
def holding(lock: AbstractContextManager[None], world: World) -> Iterator[None]:
    """Hold the run folder's lock on rank 0."""
    with ExitStack() as stack, explaining_lost_ranks(world):
        world.on_main(lambda: stack.enter_context(lock))
        yield


@contextmanager
def running(trainer: "Trainer") -> Iterator[BatchStream]:
    """Open all that the loop needs, and close it again in reverse order."""
    world = trainer.world
    is_smallest = trainer.train_step.micro_batch_size == 1 and trainer.config.runtime.activation_checkpointing
    advice = f"Even one sequence does not fit. {SMALLER_MODEL}" if is_smallest else SMALLER_STEP
    with holding(trainer.folder.lock(), world), explaining_out_of_memory(advice), ExitStack() as stack:
        world.on_main(lambda: _prepare_folder(trainer))
        stack.callback(trainer.saver.finish)
        trainer.signals = StopSignals()
        if world.size > 1:  # a rank that left while compiling would look to the others like a crash
            stack.enter_context(trainer.signals.listening())
        if trainer.plan.start.is_branch and trainer.saver.saved_step is None:
            _skip_batches(trainer)
        batches = stack.enter_context(closing(trainer.method.batches(trainer.progress.cursors, trainer.step)))
        if not trainer.should_stop():
            _warm_up(trainer, batches)
        stack.enter_context(trainer.signals.listening())
        trainer.callbacks.notify("on_start", trainer)
        stack.callback(trainer.callbacks.notify, "on_end", trainer)
        with _saving_after_errors(trainer):
            yield batches
    trainer.callbacks.raise_error()


def _prepare_folder(trainer: "Trainer") -> None:
    folder = trainer.folder
    if folder.checkpoint_paths() != trainer.saver.known_checkpoints:
        raise UserError(f"{folder.path} has changed since this Trainer was made. Make a new one.")
    folder.clear_after(trainer.step)
    if not trainer.finished:
        record_start(folder.path, trainer.plan, trainer.step)


def _skip_batches(trainer: "Trainer") -> None:
    with closing(trainer.method.batches(trainer.plan.cursors, trainer.step)) as batches:
        for _, cursors in islice(batches, trainer.config.training.skip_batches):
            trainer.advance(cursors=cursors)
    if trainer.finished:
        raise UserError("training.skip_batches passes over all the data that is left. Lower it.")


def _warm_up(trainer: "Trainer", batches: BatchStream) -> None:
    """Do what would otherwise count as the first step's time, and print the summary."""
    plan = trainer.plan
    train_step = trainer.train_step
    ranks = trainer.world.size
    measured_peak_flops(plan.precision)  # cached, before the data threads compete for the cores
    batches.prefetch()
    trainer.advance(compile_seconds=trainer.progress.compile_seconds + train_step.warm_up())

    lines = describe_plan(plan, ranks)
    trainable = sum(parameter.numel() for parameter in trainer.model.parameters() if parameter.requires_grad)
    lines["parameters"] = f"{sum(each.numel() for each in trainer.model.parameters()):,} total, {trainable:,} trainable"
    lines["self-check"] = trainer.self_check
    lines["device"] = str(plan.precision.device)
    if ranks > 1:
        lines["device"] += f", {ranks} ranks under {plan.config.runtime.strategy}"
    lines["precision"] = f"{plan.precision.name} ({plan.precision_reason})"
    lines["attention"] = f"{training_attention_kernel(plan.config, plan.costs, plan.precision)} kernel"
    lines["micro-batch"] = f"{train_step.micro_batch_size} sequences"
    lines["compile"] = f"{'yes' if train_step.compiler.enabled else 'no'} ({train_step.compiler.reason})"
    for callback in trainer.callbacks:
        lines |= callback.summary()
    lines["tensorboard"] = trainer.tensorboard_command
    notice("\n".join(format_summary(lines | trainer.method.summary())))


@contextmanager
def _saving_after_errors(trainer: "Trainer") -> Iterator[None]:
    """Save a checkpoint, if possible, when an error or a `break` ends the loop."""
    try:
        yield
    except BaseException as error:
        if trainer.weights_are_sound and trainer.saver.can_save_after_error():
            try:
                trainer.save(wait=True)
            except RunError as failure:
                if isinstance(error, GeneratorExit):
                    raise
                error.add_note(f"Saving failed too. {failure}")
        raise
