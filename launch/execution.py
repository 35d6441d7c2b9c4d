"""Whether this machine can do a run, and how: the precision, compiling and the micro-batch. A resume chooses anew."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from typing import Any

import torch

from config import Config, UserError
from launch.memory import SMALLER_MODEL, STATE, expected_memory, first_micro_batch_size, free_memory, total_memory
from launch.speed import describe_seconds, matmul_flops, rough_seconds
from launch.world import World, local_rank
from model import Precision, choose_precision, has_bf16_units
from model.costs import Costs

LEAST_BF16_GAIN = 1.3  # in the rate of matrix products. Below that, the casts would cost what bf16 gains.
# The FLOPs of a run at which compiling saves about the time that it takes. Not a time, so a resume chooses alike.
WORTH_COMPILING = {"cpu": 8e12, "cuda": 5e15}
NOMINAL_FLOPS_PER_SECOND = {"cpu": 3e10, "cuda": 2e13}  # which makes that between 4 and 5 minutes


@dataclass(frozen=True)
class Execution:
    """Whether a run is compiled, and its micro-batch size. On CUDA, the first step may still lower that."""

    compiles: bool
    compile_reason: str
    micro_batch_size: int


def choose_run_precision(config: Config, stored: Config | None, world: World) -> tuple[Config, Precision, str]:
    """Return the settings with `cpu_precision` written out, the precision, and why. `stored` is a checkpoint's."""
    config = config.model_copy(deep=True)
    runtime = config.runtime
    device = choose_precision(runtime, local_rank()).device
    before = stored.runtime.cpu_precision if stored else "auto"
    if device.type != "cpu":
        reason = f"runtime.precision is {runtime.precision}"
        if runtime.cpu_precision == "auto":
            runtime.cpu_precision = before
    elif runtime.cpu_precision != "auto":
        reason = f"runtime.cpu_precision is {runtime.cpu_precision}"
    else:
        runtime.cpu_precision, reason = _choose_cpu_precision(before, device, world)
    return config, choose_precision(runtime, local_rank()), reason


def _choose_cpu_precision(before: str, cpu: torch.device, world: World) -> tuple[Any, str]:
    """Keep the precision that a run had `before` if this CPU has units for it, and give a new run the faster one."""
    has_units = world.all_reduce_min(has_bf16_units(cpu))
    if before == "fp32" or (before == "bf16" and has_units):
        return before, "auto: as the run began"
    if before != "auto":
        return "fp32", f"auto: the run began in {before}, which this CPU would only emulate"
    if not has_units:
        return "fp32", "auto: this CPU has no bf16 units"
    gain = world.on_main(lambda: matmul_flops(Precision(cpu, "bf16")) / matmul_flops(Precision(cpu)))
    reason = f"auto: on this CPU, products in bf16 run at {gain:.1f} times the rate of fp32"
    return "bf16" if gain >= LEAST_BF16_GAIN else "fp32", reason


def plan_execution(config: Config, costs: Costs, tokens: int, precision: Precision, world: World) -> Execution:
    """Choose whether to compile a run of so many tokens, and its micro-batch size."""
    device = precision.device
    setting = config.runtime.compile
    flops = tokens * costs.flops_per_token
    if config.training.max_minutes:  # then the tokens depend on this very choice
        flops = round(60 * config.training.max_minutes * NOMINAL_FLOPS_PER_SECOND.get(device.type, 0))
    if device.type not in WORTH_COMPILING:
        compiles = False
        reason = f"compiling is not supported on {device.type}"
    elif setting == "auto":
        compiles = flops >= WORTH_COMPILING[device.type]
        reason = f"auto: the run is {'long enough' if compiles else 'too short'} to repay compiling"
    else:
        compiles = setting
        reason = f"runtime.compile is {str(setting).lower()}"
    estimate = first_micro_batch_size(config, costs, precision, world.size, compiles, free_memory(device))
    return Execution(compiles, reason, world.all_reduce_min(estimate))


def check_machine(config: Config, costs: Costs, precision: Precision, ranks: int, total_steps: int) -> None:
    """Refuse a run that would not fit or not end. Before there is a tokenizer, the sizes may be lower bounds."""
    seq_len = config.model.seq_len
    room = total_memory(precision.device)
    needs = expected_memory(config, costs, precision, micro_batch_size=1, ranks=ranks, compiled=True)
    if needs[STATE] + needs["activations"] > room:
        remedy = (
            SMALLER_MODEL if needs[STATE] > room else "Lower model.seq_len, or set runtime.activation_checkpointing."
        )
        raise UserError(
            f"A step on one sequence needs about {sum(needs.values()) / 1e9:,.1f} GB, and {precision.device} has "
            f"{room / 1e9:,.1f} GB. No batch size changes that. {remedy}"
        )
    largest = max([config.training.batch_size, *(stage.batch_size or 0 for stage in config.training.stages or [])])
    if 48 * largest * seq_len > total_memory(torch.device("cpu")):  # three batches of inputs and targets, as int64
        raise UserError(f"training.batch_size counts sequences, and {largest:,} do not fit into memory. Lower it.")

    # Attention's time grows with the square of the context, so a mistyped one may fit in memory and seem to hang.
    seconds = rough_seconds(seq_len * costs.flops_per_token, precision, ranks=1)
    if seq_len > 2**16 and seconds > 600:
        raise UserError(f"One sequence would take roughly {describe_seconds(seconds)}. Lower model.seq_len.")
    seconds *= config.batch_sequences * total_steps / ranks
    if seconds > 3600 and precision.device.type == "cpu" and config.runtime.device == "auto" and _has_nvidia_card():
        raise UserError(
            f"torch {torch.__version__} cannot use this machine's NVIDIA card. Install the build that "
            "https://pytorch.org/get-started/locally/ names for your driver, or set runtime.device to cpu."
        )


def _has_nvidia_card() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return False
    return subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True).returncode == 0
