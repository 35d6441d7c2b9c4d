"""`train.py --dry-run`: what a run would cost."""

import re
from collections.abc import Iterator

import torch

from checkpoint import Length
from config import Config, UserError
from data import missing_downloads, without_unused_origin
from launch import World, addons, make_plan
from launch.execution import choose_run_precision, plan_execution
from launch.length import choose_length
from launch.memory import HEADROOM, expected_memory, first_micro_batch_size
from launch.plan import budget_of, choose_model, planned_tokens
from launch.recipe import with_recipe
from launch.sizing import with_vocabulary
from launch.speed import CARDS, GPU_UTILISATION, Card, describe_seconds, find_card
from launch.start import Start, find_start
from launch.summary import describe_plan, describe_settings, format_summary
from model import Precision
from model.costs import Costs, count_costs
from training.optimizer import check_optimizer_name

PROCESS_BYTES = 500_000_000  # on the CPU: Python, torch and a shard of text


def dry_run(config: Config, card: str | None = None) -> Iterator[str]:
    """Check the settings and the data, write nothing, and yield the lines of the report.

    With a `card`, such as `H100` or `8xH100`, the time, the memory and `model.size=auto` are for that hardware.
    """
    check_optimizer_name(config)
    ranks, hardware = _parse_card(card) if card else (1, None)
    missing = missing_downloads(without_unused_origin(config.data))
    if missing:
        config, start = find_start(config, World())
        config, precision, _ = choose_run_precision(config, None, World())
        config, costs, length = _plan_without_data(config, start, precision, hardware)
        flops: float = costs.flops_per_token * length.tokens
        lines = describe_settings(config, costs, length)
        lines["corpus"] = f"not checked, since {' and '.join(map(str, missing))} would be downloaded first"
        lines["FLOPs"] = f"{flops:.3g} ({costs.flops_per_token:.3g} per token)"
    else:
        plan = make_plan(config, World(), write=False, card=hardware)
        config, start, precision = plan.config, plan.start, plan.precision
        costs = plan.costs
        length = plan.length
        flops = plan.flops_per_token() * length.tokens
        lines = describe_plan(plan)
        if config.grpo:
            from finetuning.grpo.questions import Questions

            lines |= Questions(plan).summary()
        for callback in addons.callbacks(plan, is_main=False):
            lines |= callback.summary()
    with torch.device("meta"):
        model = start.construct(config.model, costs.vocab_size)
    addons.check_exports(config, model, None if missing else plan.tokenizer)

    if hardware:
        duration = describe_seconds(flops / (hardware.teraflops * 1e12 * GPU_UTILISATION))
        lines["time"] = f"roughly {duration} on {card}: an estimate, at an assumed MFU of {GPU_UTILISATION:.0%}"
        precision = _precision_on(hardware, config)
        costs = count_costs(model, config.model.seq_len, precision.dtype)
        room = hardware.gigabytes * 10**9
        size = first_micro_batch_size(config, costs, precision, ranks, compiled=True, memory=room)
        memory = expected_memory(config, costs, precision, size, ranks, compiled=True)
        verdict = "fits" if sum(memory.values()) <= (1 - HEADROOM) * room else "does not fit"
        place = f"which {verdict} the {hardware.gigabytes} GB of each card,"
    else:
        execution = plan_execution(config, costs, length.tokens, precision, World())
        size = execution.micro_batch_size
        memory = expected_memory(config, costs, precision, size, compiled=execution.compiles)
        if precision.device.type == "cpu":
            memory["Python, torch and text"] = PROCESS_BYTES
        place = f"on {precision.device}"
    lines["memory"] = f"{sum(memory.values()) / 1e9:.2f} GB {place} in {precision.name}, with micro-batches of {size}"
    yield from format_summary(lines)
    yield from (f"  {needed / 1e9:15.2f} GB  {name}" for name, needed in memory.items())


def _plan_without_data(
    config: Config, start: Start, precision: Precision, card: Card | None
) -> tuple[Config, Costs, Length]:
    """Make as much of a plan as can be known before the data has been downloaded."""
    budget = budget_of(config, precision, World(), card)
    if config.model.size:
        config = with_vocabulary(config, budget)
    vocab_size = start.base.vocab_size if start.base else config.tokenizer.vocab_size
    config, costs, _, size = choose_model(config, start, None, vocab_size, budget, precision)
    length = choose_length(config, None, planned_tokens(config, None, size, budget, costs.flops_per_token))
    return with_recipe(config, length.steps, epochs=0), costs, length


def _parse_card(text: str) -> tuple[int, Card]:
    """Return the number of cards, and a card that has the speed of them all."""
    count, name = re.fullmatch(r"(?:([1-9]\d*) ?x ?)?(.*)", text, re.DOTALL).groups("1")  # type: ignore[union-attr]
    card = find_card(name)
    if card is None:
        raise UserError(f"--card {name!r} is not known. The cards are: {', '.join(CARDS)}.")
    return int(count), card._replace(teraflops=int(count) * card.teraflops)


def _precision_on(card: Card, config: Config) -> Precision:
    name = config.runtime.precision
    if name == "bf16" and not card.has_bf16:
        raise UserError("That card has no bf16 units. Set runtime.precision to fp16.")
    if name == "auto":
        name = "bf16" if card.has_bf16 else "fp16"
    return Precision(torch.device("cuda"), name)
