"""One contestant of the speed benchmark. It trains for as many steps as it is told on standard input, and reports."""

import json
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import cycle, islice
from statistics import harmonic_mean
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.peers import Nanochat, NanochatRecipe, qwen3
from benchmarks.setting import peak_memory
from config import Config, get_config
from data import Batch
from launch import Plan, World, make_plan
from launch.data import open_batches
from launch.memory import keep_freed_memory
from model import GPT
from training import Trainer

Steps = Iterator[Any]  # each step's loss, read only at the end of a round


class Stage(NamedTuple):
    """A part of a run whose steps all cost the same."""

    share: float  # of the run's tokens
    batch_tokens: int
    steps: Steps


def firstlight(trainer: Trainer) -> list[Stage]:
    """The real trainer's steps with their data path, in each stage of its run."""
    length = trainer.plan.length
    trainer.train_step.warm_up()

    def steps_from(first_step: int) -> Steps:
        with closing(trainer.method.batches(trainer.plan.cursors, first_step - 1)) as batches:
            for step, (batch, _) in enumerate(batches, start=first_step):
                losses = trainer.method.forward_backward(batch, step)
                trainer.method.update(0.1, 1.0)
                yield losses["train/loss"]

    return [
        Stage(tokens / length.tokens, stage.batch_size * length.sequence_tokens, steps_from(stage.first_step))
        for stage, tokens in zip(length.stages, length.stage_tokens(length.steps), strict=True)
    ]


def ready_batches(plan: Plan) -> list[Batch]:
    """A few batches on the device, so that data costs a baseline nothing."""
    with closing(open_batches(plan, World(), plan.cursors, 0)) as stream:
        return [batch.to(plan.precision.device) for batch, _ in islice(stream, 8)]


def nanochat(plan: Plan, checkout: str) -> Steps:
    """nanochat's compiled model and its optimizer, with our allocator settings."""
    batches = ready_batches(plan)
    keep_freed_memory()
    peer = Nanochat(plan.config, plan.description.vocab_size, checkout, NanochatRecipe())
    return (peer.train_step(batch.tokens, batch.targets, step) for step, batch in enumerate(cycle(batches)))


def baseline(name: str, plan: Plan) -> Steps:
    """transformers' model or ours, in a plain loop with AdamW."""
    training = plan.config.training
    precision = plan.precision
    batches = ready_batches(plan)
    model, loss_of = (plain_model if name == "plain loop" else stock_model)(plan.config, plan.description.vocab_size)
    model.to(precision.device).train()
    if "compiled" in name:
        model.compile()
    if "allocator" in name:
        keep_freed_memory()
    optimizer = torch.optim.AdamW(
        model.parameters(), 1e-3, (0.9, 0.95), weight_decay=0.1, fused=name != "plain loop" or None
    )
    scaler = torch.amp.GradScaler(precision.device.type, enabled=precision.name == "fp16")
    rows = training.micro_batch_size or training.batch_size
    while True:
        for batch in batches:
            for tokens, targets in zip(batch.tokens.split(rows), batch.targets.split(rows), strict=True):
                with precision.autocast():
                    loss = loss_of(tokens, targets)
                scaler.scale(loss * (rows / training.batch_size)).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            yield loss.detach()


def stock_model(config: Config, vocab_size: int) -> tuple[nn.Module, Callable[[Tensor, Tensor], Tensor]]:
    """transformers' Qwen3 in the run's shape, and its loss function."""
    model = qwen3(config, vocab_size)
    return model, lambda tokens, _: model(input_ids=tokens, labels=tokens).loss


def plain_model(config: Config, vocab_size: int) -> tuple[nn.Module, Callable[[Tensor, Tensor], Tensor]]:
    """Our model, and a loss function that uses its full logits."""
    model = GPT(config.model, vocab_size)
    return model, lambda tokens, targets: F.cross_entropy(
        model(tokens).flatten(0, 1), targets.flatten(), label_smoothing=0.05
    )


def measure(stages: list[Stage], count: int) -> dict[str, Any]:
    """Take about `count` steps, some in each stage. The speed is that of a whole run."""
    speeds = []
    for stage in stages:
        steps = math.ceil(count * stage.share)
        start = time.perf_counter()
        *_, last_loss = islice(stage.steps, steps)
        loss = float(last_loss)  # which waits for the device
        speeds.append(steps * stage.batch_tokens / (time.perf_counter() - start))
    shares = [stage.share for stage in stages]
    return {"speed": harmonic_mean(speeds, shares), "stage_speeds": speeds, "stage_shares": shares, "loss": loss}


def main() -> None:
    """Train for as many steps as each line of standard input says, and report."""
    name = sys.argv[1]
    config = get_config(json.loads(sys.argv[2]))
    start = time.perf_counter()
    if name.startswith("Firstlight"):
        trainer = Trainer(config)
        plan = trainer.plan
        stages = firstlight(trainer)
        flops = plan.flops_per_token()
    else:
        plan = make_plan(config, World())
        steps = nanochat(plan, checkout=sys.argv[3]) if name == "nanochat" else baseline(name, plan)
        stages = [Stage(1.0, config.batch_tokens, steps)]
        flops = plan.costs.flops_per_token
    for line in sys.stdin:
        report = measure(stages, int(line))
        report |= {"flops": report["speed"] * flops, "memory": peak_memory(plan.precision.device)}
        print(json.dumps(report | {"seconds": time.perf_counter() - start}), flush=True)


if __name__ == "__main__":
    main()
