"""Whether this machine can do a run, and how: the precision, compiling and the micro-batch. A resume chooses anew."""

import math
import os
import shutil
import subprocess
from dataclasses import dataclass
from typing import Any

import torch

from config import Config, UserError
from launch.memory import HEADROOM, SMALLER_MODEL, STATE, best_size_up_to, expected_memory, free_memory, total_memory
from launch.speed import GPU_UTILISATION, Card, describe_seconds, matmul_flops, typical_flops_per_second
from launch.world import World, local_rank
from model import Precision, choose_precision, has_bf16_units
from model.costs import Costs

LEAST_BF16_GAIN = 1.3  # in the rate of matrix products. Below that, the casts would cost what bf16 gains.
WORTH_COMPILING = {"cpu": 8e12, "cuda": 5e15}  # FLOPs, which is a run of 4 to 5 minutes


@dataclass(frozen=True)
class Machine:
    """The devices that a run is planned for."""

    precision: Precision
    ranks: int
    memory: int  # bytes, on the device that has the least
    free_memory: int
    flops_per_second: float  # of all together, in typical training


@dataclass(frozen=True)
class Execution:
    """Whether a run is compiled, and its micro-batch size. On CUDA, the first step may still lower that."""

    compiles: bool
    compile_reason: str
    micro_batch_size: int


def choose_run_precision(config: Config, stored: Config | None, world: World) -> tuple[Config, Precision, str]:
    """Return a copy of the settings with `cpu_precision` chosen, the precision, and why. `stored` is a checkpoint's."""
    config = config.model_copy(deep=True)
    runtime = config.runtime
    device = choose_precision(runtime, local_rank()).device
    reason = f"runtime.cpu_precision is {runtime.cpu_precision}"
    if runtime.cpu_precision == "auto":
        runtime.cpu_precision = stored.runtime.cpu_precision if stored else "auto"
        if device.type == "cpu":
            runtime.cpu_precision, reason = _cpu_precision(runtime.cpu_precision, device, world)
    if device.type != "cpu":
        reason = f"runtime.precision is {runtime.precision}"
    return config, choose_precision(runtime, local_rank()), reason


def _cpu_precision(before: str, cpu: torch.device, world: World) -> tuple[Any, str]:
    has_units = world.all_reduce_min(has_bf16_units(cpu))
    if before == "fp32" or (before == "bf16" and has_units):
        return before, "auto: as the run began"
    if before != "auto":
        return "fp32", f"auto: this CPU would only emulate {before}"
    if not has_units:
        return "fp32", "auto: this CPU has no bf16 units"
    gain = world.on_main(lambda: matmul_flops(Precision(cpu, "bf16")) / matmul_flops(Precision(cpu)))
    return "bf16" if gain >= LEAST_BF16_GAIN else "fp32", f"auto: on this CPU, bf16 is {gain:.1f} times as fast"


def find_machine(config: Config, precision: Precision, world: World, card: Card | None) -> Machine:
    """Describe this machine, or else one with a `card` that is not here."""
    if card is None:
        speed = world.size * world.on_main(lambda: typical_flops_per_second(precision))
        memory = world.all_reduce_min(total_memory(precision.device))
        return Machine(precision, world.size, memory, world.all_reduce_min(free_memory(precision.device)), speed)
    name = config.runtime.precision
    if name == "bf16" and not card.has_bf16:
        raise UserError("That card has no bf16 units. Set runtime.precision to fp16.")
    if name == "auto":
        name = "bf16" if card.has_bf16 else "fp16"
    memory = card.gigabytes * 10**9
    speed = card.number * card.teraflops * 1e12 * GPU_UTILISATION
    return Machine(Precision(torch.device("cuda"), name), card.number, memory, memory, speed)


def plan_execution(config: Config, costs: Costs, tokens: int, machine: Machine) -> Execution:
    """Choose whether to compile a run of so many tokens, and its micro-batch size."""
    device = machine.precision.device.type
    minutes = config.training.max_minutes
    compiles = config.runtime.compile is True
    reason = f"runtime.compile is {str(compiles).lower()}"
    if device not in WORTH_COMPILING:
        compiles = False
        reason = f"not supported on {device}"
    elif config.runtime.compile == "auto":  # never by a measured speed, so that a resume chooses alike
        compiles = minutes > 4 if minutes else tokens * costs.flops_per_token >= WORTH_COMPILING[device]
        reason = f"auto: the run is {'long enough' if compiles else 'too short'} to repay compiling"

    sequences = math.ceil(config.batch_sequences / machine.ranks)
    most_tokens = 131_072 if device == "cuda" else 4096  # more would be no faster
    most = config.training.micro_batch_size or max(1, most_tokens // config.model.seq_len)
    if config.training.micro_batch_size or device != "cuda":
        return Execution(compiles, reason, math.ceil(sequences / math.ceil(sequences / most)))
    for size in range(min(sequences, most), 0, -1):
        needed = sum(expected_memory(config, costs, machine.precision, size, machine.ranks, compiles).values())
        if needed <= (1 - HEADROOM) * machine.free_memory:
            break
    return Execution(compiles, reason, best_size_up_to(size, sequences))


def check_machine(config: Config, costs: Costs, precision: Precision, ranks: int, total_steps: int) -> None:
    """Refuse a run that would not fit or not end. Before there is a tokenizer, the sizes may be lower bounds."""
    seq_len = config.model.seq_len
    room = total_memory(precision.device)
    needs = expected_memory(config, costs, precision, 1, ranks, compiled=True)
    if needs[STATE] + needs["activations"] > room:
        remedy = "Lower model.seq_len, or set runtime.activation_checkpointing."
        raise UserError(
            f"A step on one sequence needs about {sum(needs.values()) / 1e9:,.1f} GB, and {precision.device} has "
            f"{room / 1e9:,.1f} GB. No batch size changes that. {SMALLER_MODEL if needs[STATE] > room else remedy}"
        )
    largest = max([config.training.batch_size, *(stage.batch_size or 0 for stage in config.training.stages or [])])
    if 48 * largest * seq_len > total_memory(torch.device("cpu")):  # three batches of inputs and targets, as int64
        raise UserError(f"training.batch_size counts sequences, and {largest:,} do not fit into memory. Lower it.")

    seconds = seq_len * costs.flops_per_token / typical_flops_per_second(precision)
    if seq_len > 2**16 and seconds > 600:  # a mistyped context may fit in memory, and seem to hang
        raise UserError(f"One sequence would take roughly {describe_seconds(seconds)}. Lower model.seq_len.")
    is_long = seconds * config.batch_sequences * total_steps / ranks > 3600
    if is_long and precision.device.type == "cpu" and config.runtime.device == "auto" and _has_nvidia_card():
        raise UserError(
            f"torch {torch.__version__} cannot use this machine's NVIDIA card. Install the build that "
            "https://pytorch.org/get-started/locally/ names for your driver, or set runtime.device to cpu."
        )


def _has_nvidia_card() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return False
    return subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True).returncode == 0
