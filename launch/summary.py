"""The table that a run prints at its start, and that a dry run prints."""

import math
import shutil
from pathlib import Path

from checkpoint import Length
from config import Config
from launch.memory import stored_bytes
from launch.plan import Plan
from launch.recipe import most_tokens
from launch.speed import describe_seconds, rough_seconds
from model.costs import Costs


def describe_settings(config: Config, costs: Costs, length: Length) -> dict[str, str]:
    """Describe what can be known of a run without its data."""
    model = config.model
    optimizer = config.optimizer
    heads = f"{model.q_head} query and {model.kv_head} key-value heads"
    lines = {
        "parameters": f"{costs.parameters:,}",
        "model": f"{model.n_layers} layers, width {model.d_model}, {heads}, feed-forward {model.d_ff}, "
        f"context {model.seq_len}",
        "vocabulary": f"{costs.vocab_size:,} entries",
        "batch": f"{config.batch_tokens:,} tokens per step, in {config.training.batch_size} sequences",
        "length": f"{'about ' if length.epochs else ''}{length.steps:,} steps, {length.tokens:,} tokens",
        "optimizer": f"{config.optimizer_name}, peak learning rate {optimizer.lr:.2g}, {optimizer.warmup_steps} "
        f"warm-up steps, weight decay {optimizer.weight_decay}",
        "disk": _describe_disk(config, costs, length.steps),
    }
    for number, stage in enumerate(length.stages if len(length.stages) > 1 else (), start=1):
        line = f"from step {stage.first_step:,}: context {stage.seq_len}, {stage.batch_size} sequences"
        line += f", a softmax over {stage.softmax_sample:,} entries" if stage.softmax_sample else ""
        lines[f"stage {number}"] = line + (f", weights {stage.weights}" if stage.weights else "")
    return lines


def describe_plan(plan: Plan, ranks: int = 1) -> dict[str, str]:
    """Describe a run, with its data and its time."""
    config = plan.config
    training = config.training
    tokens = plan.length.tokens
    lines = describe_settings(config, plan.costs, plan.length)
    lines["length"] += f", {tokens / plan.size:,.1f} tokens per parameter"
    lines["corpus"] = "of unknown size"
    if plan.epoch_tokens:
        epochs = plan.length.epochs or tokens / plan.epoch_tokens
        lines["corpus"] = f"about {plan.epoch_tokens:,} tokens, so {epochs:,.2f} epochs"
    lines |= plan.splits.summary(plan.tokenizer, config.model.seq_len)
    if training.input_noise or training.average_share:
        lines["regularised"] = (
            f"input noise {training.input_noise}, table decay multiple {config.optimizer.table_decay_multiple}, "
            f"the mean of the weights over the last {training.average_share:.0%}"
        )
    flops = tokens * plan.flops_per_token()
    lines["FLOPs"] = f"{flops:.3g} ({plan.flops_per_token():.3g} per token)"
    if not plan.costs.is_counted:
        lines["FLOPs"] += ", taken as six for each parameter, since the model does not run on a CPU"
    if not training.max_minutes:
        lines["time"] = f"roughly {describe_seconds(rough_seconds(flops, plan.precision, ranks))} of training"
    elif tokens + config.batch_tokens > most_tokens(config, plan.epoch_tokens):
        lines["time"] = f"under {training.max_minutes:g} minutes, since more epochs would not help. More text would."
    else:
        lines["time"] = f"about {training.max_minutes:g} minutes of training"
    return lines


def format_summary(lines: dict[str, str]) -> list[str]:
    """Lay the lines out in two columns."""
    return [f"{name:<12} {value}" for name, value in lines.items()]


def expected_disk(config: Config, costs: Costs, steps: int) -> tuple[int, int]:
    """Return the most bytes that the checkpoints, and the exports, take at one time."""
    training = config.training
    milestones = min(math.ceil(100 / (training.checkpoint_percent or 100)), steps)  # the last is the end
    before_decay = config.optimizer.schedule in ("wsd", "step")
    # While the last one is written, the newest and the best are still there.
    checkpoints = min(training.keep_last + 1 + before_decay + milestones, steps)
    exports = milestones * len(training.export_milestones)
    return checkpoints * stored_bytes(config, costs), exports * 4 * costs.parameters


def _describe_disk(config: Config, costs: Costs, steps: int) -> str:
    folder = Path(config.run_dir).expanduser().absolute()
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    needed = sum(expected_disk(config, costs, steps))
    return f"up to {needed / 1e6:,.1f} MB for checkpoints and exports, and {free / 1e6:,.1f} MB are free"
