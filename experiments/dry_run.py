"""`train.py --dry-run`: what a run would cost."""

import re
from collections.abc import Iterator

import torch

from config import Config, UserError
from data.origin import missing_downloads, without_unused_origin
from launch import Plan, World, addons, make_plan
from launch.execution import choose_run_precision, find_machine
from launch.memory import HEADROOM, expected_memory
from launch.plan import Outline, make_outline
from launch.sizing import choose_size
from launch.speed import CARDS, GPU_UTILISATION, Card, describe_seconds, find_card
from launch.start import find_start
from launch.summary import describe_plan, format_summary
from training.optimizer import check_optimizer_name


def dry_run(config: Config, card: str | None = None) -> Iterator[str]:
    """Check the settings and the data, write nothing, and yield the report. A `card` is a name such as `8xH100`."""
    check_optimizer_name(config)
    hardware = _parse_card(card) if card else None
    missing = missing_downloads(without_unused_origin(config.data))
    plan = _outline(config, hardware) if missing else make_plan(config, World(), write=False, card=hardware)
    config = plan.config
    with torch.device("meta"):
        model = plan.start.construct(config.model, plan.costs.vocab_size)
    addons.check_exports(config, model, plan.tokenizer if isinstance(plan, Plan) else None)

    lines = describe_plan(plan)
    machine = plan.machine
    size = plan.execution.micro_batch_size
    memory = expected_memory(config, plan.costs, machine.precision, size, machine.ranks, plan.execution.compiles)
    place = f"on {machine.precision.device}"
    if hardware:
        duration = describe_seconds(plan.flops_per_token() * plan.length.tokens / machine.flops_per_second)
        lines["time"] = f"roughly {duration} on {card}: an estimate, at an assumed MFU of {GPU_UTILISATION:.0%}"
        verdict = "fits" if sum(memory.values()) <= (1 - HEADROOM) * machine.memory else "does not fit"
        place = f"which {verdict} the {hardware.gigabytes} GB of each card,"
    elif machine.precision.device.type == "cpu":
        memory["Python, torch and text"] = 500_000_000

    if isinstance(plan, Plan):
        if config.grpo:
            from finetuning.grpo.questions import Questions

            lines |= Questions(plan).summary()
        for callback in addons.callbacks(plan, is_main=False):
            lines |= callback.summary()
    else:
        lines["corpus"] = f"not checked, since {' and '.join(map(str, missing))} would be downloaded first"
        if plan.length.epochs:
            lines |= dict.fromkeys(("length", "FLOPs", "time"), "depends on the corpus")
    total = sum(memory.values()) / 1e9
    lines["memory"] = f"{total:.2f} GB {place} in {machine.precision.name}, with micro-batches of {size}"
    yield from format_summary(lines)
    yield from (f"  {needed / 1e9:15.2f} GB  {name}" for name, needed in memory.items())


def _outline(config: Config, card: Card | None) -> Outline:
    """Plan a run whose data has not been downloaded yet."""
    config, start = find_start(config, World())
    config, precision, _ = choose_run_precision(addons.prepare_settings(config), None, World())
    machine = find_machine(config, precision, World(), card)
    if config.model.size and not start.base and "vocab_size" not in config.tokenizer.model_fields_set:
        _, config.tokenizer.vocab_size = choose_size(config, machine.flops_per_second, None)
    return make_outline(config, start, machine, (start.base or config.tokenizer).vocab_size, None, None)


def _parse_card(text: str) -> Card:
    prefix = re.match(r"([1-9]\d*) ?x ?", text)
    card = find_card(text[prefix.end() :] if prefix else text)
    if card is None:
        raise UserError(f"--card {text!r} is not known. The cards are: {', '.join(CARDS)}.")
    return card._replace(number=int(prefix[1]) if prefix else 1)
