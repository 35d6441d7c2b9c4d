"""The summary that a run prints at its start. The dry run shares its lines."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING

from config import ModelConfig
from training.advice import advice
from training.plan import Plan
from training.sizing import most_tokens
from training.system import rough_seconds, unusable_gpu
from training.system.memory import training_attention_kernel
from training.system.speed import DAY, describe_seconds

if TYPE_CHECKING:
    from training.trainer import Trainer


def summarise(trainer: Trainer) -> str:
    """The table that a run prints at its start, and any warnings about its speed."""
    config, train_step, plan = trainer.config, trainer.train_step, trainer.plan
    total = sum(parameter.numel() for parameter in trainer.model.parameters())
    trainable = sum(parameter.numel() for parameter in train_step.parameters)
    ranks = f", {trainer.world.size} ranks under {config.runtime.strategy}" if trainer.world.size > 1 else ""
    kernel, _ = training_attention_kernel(config, trainer.precision)
    seconds = rough_seconds(plan.total_tokens * trainer.flops_per_token, trainer.precision, trainer.world.size)
    steps = f"about {plan.total_steps:,} steps" if plan.epochs else f"{plan.total_steps:,} steps"
    lines = {
        "parameters": f"{total:,} total, {trainable:,} trainable",
        "model": describe_shape(config.model),
        "vocabulary": f"{plan.tokenizer.vocab_size:,} entries",
        "device": f"{trainer.precision.device}{ranks}",
        "precision": trainer.precision.name,
        "attention": f"{kernel} kernel",
        "batch": f"{config.batch_tokens:,} tokens per step, in {config.training.batch_size} sequences",
        "micro-batch": f"{train_step.micro_batch_size} sequences, {train_step.grad_accum_steps} per step and rank",
        "corpus": describe_corpus(plan),
        "length": f"{steps}, {plan.total_tokens:,} tokens, {plan.total_tokens / total:,.1f} tokens per parameter",
        "time": describe_time(plan, seconds),
        "compile": f"{'yes' if train_step.compiler.enabled else 'no'} ({train_step.compiler.reason})",
        "tensorboard": tensorboard_command(trainer),
    }
    remarks = [*plan.reasons, *advice(plan), *_speed_warnings(trainer, kernel)]
    return "\n".join([*(f"{name:<12} {value}" for name, value in lines.items()), *remarks])


def describe_shape(model: ModelConfig) -> str:
    """The architecture in one line."""
    heads = f"{model.q_head} query and {model.kv_head} key-value heads"
    return (
        f"{model.n_layers} layers, width {model.d_model}, {heads}, feed-forward {model.d_ff}, context {model.seq_len}"
    )


def describe_corpus(plan: Plan) -> str:
    """The size of the corpus, and how often the run reads it."""
    if not plan.epoch_tokens:
        return "of unknown size"
    return f"about {plan.epoch_tokens:,} tokens, so {plan.epochs or plan.total_tokens / plan.epoch_tokens:,.2f} epochs"


def describe_time(plan: Plan | None, seconds: float) -> str:
    """The training time that `seconds` estimates, or that the settings ask for."""
    if plan and (minutes := plan.config.training.max_minutes):
        if plan.total_tokens + plan.config.batch_tokens > most_tokens(plan.config, plan.epoch_tokens):
            return f"under {minutes:g} minutes of training, since the data runs out first"
        return f"about {minutes:g} minutes of training, as training.max_minutes says"
    return f"roughly {describe_seconds(seconds)} of training (an estimate)"


def _speed_warnings(trainer: Trainer, kernel: str) -> Iterator[str]:
    config, device = trainer.config, trainer.precision.device
    if device.type == "cpu" and config.runtime.device == "auto" and (problem := unusable_gpu()):
        yield problem
    if kernel == "math":
        remedy = " A head_dim that is a multiple of 8, up to 256, usually gets one." if device.type == "cuda" else ""
        yield (
            "torch has no fused attention kernel for this model on this device, so attention is slow, and its memory "
            f"grows with the square of model.seq_len.{remedy}"
        )
    flops = (trainer.total_steps - trainer.step) * config.batch_tokens * trainer.flops_per_token
    if (seconds := rough_seconds(flops, trainer.precision, trainer.world.size)) > DAY:
        yield f"This run will take roughly {describe_seconds(seconds)} on {device}. It can be stopped and resumed."


def tensorboard_command(trainer: Trainer) -> str:
    """The command that shows this run's curves."""
    return shlex.join(["tensorboard", "--logdir", str(trainer.tensorboard_dir)])
