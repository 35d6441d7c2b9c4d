"""Refusing, within seconds, a run that this machine cannot do or that is about to miss its GPU."""

import os
import shutil
import subprocess

import torch

from config import Config, UserError
from launch.memory import SMALLER_MODEL, STATE, expected_memory, total_memory
from launch.speed import describe_seconds, rough_seconds
from model import Precision
from model.costs import Costs

LONG_CPU_RUN_SECONDS = 3600
LONG_CONTEXT, LONGEST_SEQUENCE_SECONDS = 2**16, 600
BATCH_BYTES_PER_TOKEN = 48  # inputs and targets as int64, for the batch in use and two that are ready


def check_machine(config: Config, costs: Costs, precision: Precision, ranks: int, total_steps: int) -> None:
    """Refuse a run that would not fit or not end. Before there is a tokenizer, the sizes may be lower bounds."""
    _check_memory(config, costs, precision, ranks)
    # Attention's time grows with the square of the context, so a mistyped one may fit in memory and seem to hang.
    seq_len = config.model.seq_len
    sequence_seconds = rough_seconds(seq_len * costs.flops_per_token, precision, ranks=1)
    if seq_len > LONG_CONTEXT and sequence_seconds > LONGEST_SEQUENCE_SECONDS:
        duration = describe_seconds(sequence_seconds)
        raise UserError(f"model.seq_len is {seq_len:,}, so one sequence alone would take roughly {duration}. Lower it.")
    seconds = sequence_seconds * config.batch_sequences * total_steps / ranks
    fell_back_to_cpu = precision.device.type == "cpu" and config.runtime.device == "auto"
    if fell_back_to_cpu and seconds > LONG_CPU_RUN_SECONDS and _has_nvidia_card():
        raise UserError(
            f"This machine has an NVIDIA card, but torch {torch.__version__} cannot use it. Install the build that "
            "https://pytorch.org/get-started/locally/ names for your driver. On the CPU, this run would take roughly "
            f"{describe_seconds(seconds)}. To run it there anyway, set runtime.device to cpu."
        )


def _has_nvidia_card() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return False
    return subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True).returncode == 0


def _check_memory(config: Config, costs: Costs, precision: Precision, ranks: int) -> None:
    room = total_memory(precision.device)
    available = f"{precision.device} has {room / 1e9:,.1f} GB"
    needs = expected_memory(config, costs, precision, micro_batch_size=1, ranks=ranks, compiled=True)
    if needs[STATE] > room:
        raise UserError(
            f"The {STATE} need at least {needs[STATE] / 1e9:,.1f} GB, and {available}. "
            f"No batch size changes that. {SMALLER_MODEL}"
        )
    if needs[STATE] + needs["activations"] > room:
        recompute = "" if config.runtime.activation_checkpointing else ", or set runtime.activation_checkpointing"
        raise UserError(
            f"A step on one sequence of {config.model.seq_len:,} tokens needs about {sum(needs.values()) / 1e9:,.1f} "
            f"GB, and {available}. Lower model.seq_len or model.n_layers{recompute}."
        )
    largest = max([config.training.batch_size, *(stage.batch_size or 0 for stage in config.training.stages or [])])
    if BATCH_BYTES_PER_TOKEN * largest * config.model.seq_len > total_memory(torch.device("cpu")):
        raise UserError(
            f"A batch of {largest:,} does not fit into the host's memory. "
            "training.batch_size counts sequences, not tokens. Lower it."
        )
