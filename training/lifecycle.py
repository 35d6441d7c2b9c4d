"""What happens around the loop: setting a run up, and shutting it down."""

import copy
import gc
import json
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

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
    """Return the model with its starting weights, the `probe.json` of its checkpoints, and its self-check's result."""
    config = plan.config
    base = plan.start.base
    entries = plan.tokenizer.vocab_size
    torch.manual_seed(config.seed)  # every rank constructs the same whole model, in host memory
    model = plan.start.construct(config.model, plan.description.vocab_size, given)
    if getattr(model, "vocab_size", entries) < entries:
        raise UserError(f"The model has {model.vocab_size} entries, but the tokenizer {entries}.")
    with torch.random.fork_rng(devices=[]):
        self_check = check_model(model, config, None if isinstance(given, nn.Module) else given)
        world.on_main(lambda: addons.check_exports(config, model, plan.tokenizer))
        strict = True
        probe = {}
        if getattr(model, "needs_probe", True):
            resumes = plan.start.resumed is not None
            strict = not base or world.on_main(lambda: base.check_start(model, config, resumes, given))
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
    return seconds


@contextmanager
def holding(lock: AbstractContextManager[None], world: World) -> Iterator[None]:
    """Hold the run folder's lock on the first rank, and turn a lost rank or a lack of memory into one message."""
    advice = f"{SMALLER_STEP} If that is not enough: {SMALLER_MODEL}"
    with ExitStack() as stack, explaining_lost_ranks(world), explaining_out_of_memory(advice):
        world.on_main(lambda: stack.enter_context(lock))
        yield


@contextmanager
def running(trainer: "Trainer", signals: StopSignals) -> Iterator[BatchStream]:
    """Open all that the loop needs, save if an error or a `break` ends it, and close everything again."""
    with holding(trainer.folder.lock(), trainer.world), ExitStack() as stack:
        trainer.world.on_main(lambda: _prepare_folder(trainer))
        if trainer.world.size > 1:  # a rank that left while compiling would look to the others like a crash
            stack.enter_context(signals.listening())
        if trainer.plan.start.is_branch and trainer.saver.saved_step is None:
            _skip_batches(trainer)
        batches = stack.enter_context(closing(trainer.method.batches(trainer.progress.cursors, trainer.step)))
        if not trainer.finished and trainer.step < trainer.stop_at:
            measured_peak_flops(trainer.plan.precision)  # cached, before the data threads compete for the cores
            batches.prefetch()
            trainer.advance(compile_seconds=trainer.progress.compile_seconds + trainer.train_step.warm_up())
            _print_summary(trainer)
        stack.enter_context(signals.listening())
        trainer.callbacks.error = None
        trainer.callbacks.notify("on_start", trainer)
        stack.callback(trainer.callbacks.notify, "on_end", trainer)
        try:
            yield batches
        except GeneratorExit:
            trainer.saver.save_if_possible(trainer)
        except BaseException as error:
            try:
                trainer.saver.save_if_possible(trainer)
            except RunError as failure:
                error.add_note(f"Saving failed too. {failure}")
            raise
    if trainer.callbacks.error:
        raise trainer.callbacks.error


def _prepare_folder(trainer: "Trainer") -> None:
    folder = trainer.folder
    if not trainer.saver.known_paths.issuperset(folder.checkpoint_paths()):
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


def _print_summary(trainer: "Trainer") -> None:
    plan = trainer.plan
    train_step = trainer.train_step
    lines = describe_plan(plan)
    total = sum(each.numel() for each in trainer.model.parameters())
    lines["parameters"] = f"{total:,} total, {sum(each.numel() for each in train_step.parameters):,} trainable"
    lines["self-check"] = trainer.self_check
    lines["device"] = str(plan.precision.device)
    if trainer.world.size > 1:
        lines["device"] += f", {trainer.world.size} ranks under {plan.config.runtime.strategy}"
    lines["precision"] = f"{plan.precision.name} ({plan.precision_reason})"
    lines["attention"] = f"{training_attention_kernel(plan.config, plan.costs, plan.precision)} kernel"
    lines["micro-batch"] = f"{train_step.micro_batch_size} sequences"
    lines["compile"] = f"{'yes' if train_step.compiler.enabled else 'no'} ({train_step.compiler.reason})"
    for source in (*trainer.callbacks, trainer.method):
        lines |= source.summary()
    notice("\n".join(format_summary(lines)))
