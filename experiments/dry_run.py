"""`train.py --dry-run`: what a run would cost."""

import re
from collections.abc import Iterator

import torch

from config import Config, UserError, notice
from data import missing_downloads, without_unused_origin
from evaluation import load_tasks
from interop.milestones import check_exports
from launch import World, make_plan
from launch.advice import advice, describe_batch, describe_corpus, describe_shape, describe_time
from launch.disk import describe_disk, disk_warnings
from launch.execution import plan_execution
from launch.machine import unusable_gpu
from launch.memory import expected_memory
from launch.plan import construct_model, plan_without_data
from launch.speed import GPU_UTILISATION, PUBLISHED_PEAKS, describe_seconds, peak_flops_of_card, rough_seconds
from training.optimizer import optimizer_entry

PROCESS_BYTES = 500_000_000  # on the CPU: Python, torch and a window of text


def dry_run(config: Config, card: str | None = None) -> Iterator[str]:
    """Check the settings and the data, write nothing, and yield the lines of the report.

    With a `card`, such as `H100` or `8xH100`, the time and `model.size=auto` are estimated for that hardware.
    """
    rule, speed = optimizer_entry(config).defaults, _speed_of(card) if card else None
    load_tasks(config.training.tasks, config.training.task_limit)
    if config.grpo:
        from finetuning.grpo.rewards import find_reward  # pretraining never imports it

        find_reward(config.grpo.reward)
    if config.runtime.device == "auto" and (problem := unusable_gpu()):
        notice(problem)

    plan = None
    if missing := missing_downloads(without_unused_origin(config.data)):
        config, costs, precision = plan_without_data(config, speed)
        notice(f"{' and '.join(map(str, missing))} would be downloaded first, so the data is not checked.")
        steps = config.fixed_steps or 0
        tokens, size, vocab_size = steps * config.batch_tokens, costs.parameters, config.tokenizer.vocab_size
        execution = plan_execution(config, costs, tokens, precision, World())
    else:
        plan = make_plan(config, World(), rule, write=False, flops_per_second=speed)
        for corpus in plan.splits.train:
            corpus.sample(8_000_000)
        config, costs, precision, execution = plan.config, plan.costs, plan.precision, plan.execution
        steps, tokens, size, vocab_size = plan.length.steps, plan.length.tokens, plan.size, plan.description.vocab_size
    with torch.device("meta"):
        model = construct_model(config.model, vocab_size, plan.start.base if plan else None, None)
    check_exports(config.training, model, plan.tokenizer if plan else None)
    flops = costs.flops_per_token * tokens

    lines = {"parameters": f"{costs.parameters:,}", "model": describe_shape(config.model)}
    lines |= {"vocabulary": f"{vocab_size:,}", "batch": describe_batch(config)}
    if plan:
        lines["corpus"] = describe_corpus(plan)
    lines["tokens"] = f"{tokens:,} in {steps:,} steps" if steps else "unknown until the data is there"
    if steps:
        lines["length"] = f"{tokens / size:,.1f} tokens per parameter"
    lines["FLOPs"] = f"{flops:.3g} ({costs.flops_per_token:.3g} per token)"
    if speed:
        duration = describe_seconds(flops / speed)
        lines["time"] = f"roughly {duration} on {card}: an estimate, at an assumed MFU of {GPU_UTILISATION:.0%}"
    elif steps:
        lines["time"] = describe_time(plan, rough_seconds(flops, precision, ranks=1))
    lines["disk"] = describe_disk(config, costs, steps)
    yield from (f"{name:<11} {value}" for name, value in lines.items())

    memory = expected_memory(config, costs, precision, execution.micro_batch_size, compiled=execution.compiles)
    if precision.device.type == "cpu":
        memory["Python, torch and text"] = PROCESS_BYTES
    setting = f"on {precision.device} in {precision.name}, with micro-batches of {execution.micro_batch_size} sequences"
    yield f"memory      {sum(memory.values()) / 1e9:.2f} GB {setting}"
    yield from (f"  {size / 1e9:14.2f} GB  {name}" for name, size in memory.items())
    yield from advice(plan) if plan else disk_warnings(config, costs, steps)


def _speed_of(card: str) -> float:
    count, name = re.fullmatch(r"(?:([1-9]\d*) ?x ?)?(.*)", card, re.DOTALL).groups()  # type: ignore[union-attr]
    if (peak := peak_flops_of_card(name)) is None:
        raise UserError(f"--card {name!r} is not known. The cards are: {', '.join(PUBLISHED_PEAKS)}.")
    return int(count or 1) * peak * GPU_UTILISATION
