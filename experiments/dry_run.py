"""`train.py --dry-run`: what a run would cost."""

import re
from collections.abc import Iterator

from config import Config, UserError, notice
from data import missing_downloads, without_unused_origin
from evaluation import load_tasks
from model import Precision, choose_precision
from training.advice import advice
from training.optimizer import optimizer_entry
from training.parallel import World
from training.plan import make_plan
from training.reporting.summary import describe_corpus, describe_shape, describe_time
from training.shapes import count_parameters
from training.sizing import Budget, apply_size, flops_in_time, with_vocabulary
from training.system import expected_memory, first_micro_batch_size, flops_per_token, unusable_gpu
from training.system.compiling import choose_compilation, run_flops_for_compiling
from training.system.speed import (
    PUBLISHED_PEAKS,
    TYPICAL_UTILISATION,
    describe_seconds,
    peak_flops_of_card,
    typical_flops_per_second,
)

PROCESS_BYTES = 500_000_000  # on the CPU: Python, torch and a window of text


def dry_run(config: Config, card: str | None = None) -> Iterator[str]:
    """Check the settings and the data, write nothing, and yield the lines of the report.

    With a `card`, such as `H100` or `8xH100`, the time and `model.size=auto` are estimated for that hardware.
    """
    precision = choose_precision(config.runtime)
    flops_per_second = _speed_of(card) if card else typical_flops_per_second(precision)
    optimizer_entry(config)
    load_tasks(config.training.tasks, config.training.task_limit)
    if config.runtime.device == "auto" and (problem := unusable_gpu()):
        notice(problem)

    plan = None
    if missing := missing_downloads(without_unused_origin(config.data)):
        notice(f"{' and '.join(map(str, missing))} would be downloaded first, so the data is not checked.")
        if config.model.size:
            budget = Budget(flops_in_time(config, World(), flops_per_second), epoch_tokens=None)
            config = with_vocabulary(config, budget)
            config, _ = apply_size(config, budget, config.tokenizer.vocab_size)
        config = config.model_copy(update={"model": config.model.resolved()})
        vocab_size, steps = config.tokenizer.vocab_size, config.fixed_steps or 0
    else:
        plan = make_plan(config, World(), write=False, flops_per_second=flops_per_second)
        for corpus in plan.splits.train:
            corpus.sample(8_000_000)
        config, vocab_size, steps = plan.config, plan.vocab_size, plan.total_steps
    parameters, tokens = count_parameters(config.model, vocab_size), steps * config.batch_tokens
    flops = flops_per_token(config.model, vocab_size)
    seconds = flops * tokens / flops_per_second

    lines = {"parameters": f"{parameters:,}", "model": describe_shape(config.model), "vocabulary": f"{vocab_size:,}"}
    lines["batch"] = f"{config.batch_tokens:,} tokens per step, in {config.training.batch_size} sequences"
    if plan:
        lines["corpus"] = describe_corpus(plan)
    lines["tokens"] = f"{tokens:,} in {steps:,} steps" if steps else "unknown until the data is there"
    if steps:
        lines["length"] = f"{tokens / parameters:,.1f} tokens per parameter"
    lines["FLOPs"] = f"{flops * tokens:.3g} ({flops:.3g} per token)"
    if card:
        mfu = TYPICAL_UTILISATION["other"]
        lines["time"] = f"roughly {describe_seconds(seconds)} on {card}: an estimate, at an assumed MFU of {mfu:.0%}"
    elif steps:
        lines["time"] = describe_time(plan, seconds)
    yield from (f"{name:<11} {value}" for name, value in lines.items())
    yield from _memory_lines(config, vocab_size, precision, flops * tokens)
    if plan:
        yield from (*plan.reasons, *advice(plan))


def _speed_of(card: str) -> float:
    count, name = re.fullmatch(r"(?:([1-9]\d*) ?x ?)?(.*)", card, re.DOTALL).groups()  # type: ignore[union-attr]
    if (peak := peak_flops_of_card(name)) is None:
        raise UserError(f"--card {name!r} is not known. The cards are: {', '.join(PUBLISHED_PEAKS)}.")
    return int(count or 1) * peak * TYPICAL_UTILISATION["other"]


def _memory_lines(config: Config, vocab_size: int, precision: Precision, run_flops: float) -> Iterator[str]:
    run_flops = run_flops_for_compiling(config, precision.device, run_flops)
    compiled, _ = choose_compilation(config.runtime.compile, precision.device, run_flops)
    micro_batch_size = first_micro_batch_size(config, vocab_size, precision, ranks=1, compiled=compiled)
    memory = expected_memory(config, vocab_size, precision, micro_batch_size, compiled=compiled)
    if precision.device.type == "cpu":
        memory["Python, torch and text"] = PROCESS_BYTES
    setting = f"on {precision.device} in {precision.name}, with micro-batches of {micro_batch_size} sequences"
    yield f"memory      {sum(memory.values()) / 1e9:.2f} GB {setting}"
    yield from (f"  {size / 1e9:14.2f} GB  {name}" for name, size in memory.items())
