"""The table that a run prints at its start, and that a dry run prints."""

import math
import shutil
from pathlib import Path

from config import Config
from launch.memory import stored_bytes
from launch.plan import Outline, Plan
from launch.recipe import most_tokens
from launch.speed import describe_seconds
from model.costs import Costs


def describe_plan(plan: Outline) -> dict[str, str]:
    """Describe a run, with a line for each of its parts."""
    config = plan.config
    model = config.model
    training = config.training
    optimizer = config.optimizer
    tokens = plan.length.tokens
    flops = tokens * plan.flops_per_token()
    lines = {
        "parameters": f"{plan.costs.parameters:,}",
        "model": f"{model.n_layers} layers, width {model.d_model}, {model.q_head} query and {model.kv_head} "
        f"key-value heads, feed-forward {model.d_ff}, context {model.seq_len}",
        "vocabulary": f"{plan.costs.vocab_size:,} entries",
        "batch": f"{config.batch_tokens:,} tokens per step, in {training.batch_size} sequences",
        "length": f"{'about ' if plan.length.epochs else ''}{plan.length.steps:,} steps, {tokens:,} tokens, "
        f"{tokens / plan.size:,.1f} tokens per parameter",
        "optimizer": f"{config.optimizer_name}, peak learning rate {optimizer.lr:.2g}, {optimizer.warmup_steps} "
        f"warm-up steps, weight decay {optimizer.weight_decay}",
        "disk": _describe_disk(plan),
        "FLOPs": f"{flops:.3g} ({plan.flops_per_token():.3g} per token)",
        "time": f"roughly {describe_seconds(flops / plan.machine.flops_per_second)} of training",
    }
    if not plan.costs.is_counted:
        lines["FLOPs"] += ", taken as six for each parameter"
    if training.max_minutes:
        lines["time"] = f"about {training.max_minutes:g} minutes of training"
    if tokens + config.batch_tokens > most_tokens(config, plan.epoch_tokens):
        lines["time"] = f"under {training.max_minutes:g} minutes, since more epochs would not help"
    if training.input_noise or training.average_share:
        lines["regularised"] = f"input noise {training.input_noise}, averaging the last {training.average_share:.0%}"
    for number, stage in enumerate(plan.length.stages if len(plan.length.stages) > 1 else (), start=1):
        line = f"from step {stage.first_step:,}: context {stage.seq_len}, {stage.batch_size} sequences"
        line += f", a softmax over {stage.softmax_sample:,} entries" if stage.softmax_sample else ""
        lines[f"stage {number}"] = line + (f", weights {stage.weights}" if stage.weights else "")
    if plan.epoch_tokens:
        epochs = plan.length.epochs or tokens / plan.epoch_tokens
        lines["corpus"] = f"about {plan.epoch_tokens:,} tokens, so {epochs:,.2f} epochs"
    if isinstance(plan, Plan):
        lines |= plan.splits.summary(plan.tokenizer, model.seq_len)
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


def _describe_disk(plan: Outline) -> str:
    folder = Path(plan.config.run_dir).expanduser().absolute()
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    needed = sum(expected_disk(plan.config, plan.costs, plan.length.steps))
    return f"up to {needed / 1e6:,.1f} MB for checkpoints and exports, and {free / 1e6:,.1f} MB are free"
