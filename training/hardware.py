"""What a run costs, and what the device has: arithmetic, memory, and a compiler."""

import ctypes
import importlib.util
import os
import platform
import shutil
import sysconfig
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import psutil
import torch

from config import Config, ModelConfig, RunError, UserError
from model import Precision
from model.loss import CHUNK_ROWS

# The work of a run at which compiling saves about the time that it takes. Not a time, so a resume chooses alike.
WORTH_COMPILING = {"cpu": 8e12, "cuda": 5e15}


def matrix_parameters(shape: ModelConfig) -> int:
    """Of all blocks."""
    attention = 2 * (shape.q_head + shape.kv_head) * shape.head_width
    return shape.n_layers * shape.d_model * (attention + 3 * shape.feed_forward_width)


def flops_per_token(shape: ModelConfig, vocab_size: int) -> int:
    """Forward and backward, counted as in the PaLM paper: attention in full, and nothing for recomputation."""
    attention = 12 * shape.n_layers * shape.q_head * shape.head_width * shape.seq_len
    return 6 * (matrix_parameters(shape) + vocab_size * shape.d_model) + attention


@cache
def peak_flops(precision: Precision) -> float:
    """The device's best measured rate of matrix products, on matrices that grow until one takes 10 ms."""
    best = 0.0
    for size in (256, 512, 1024, 2048, 4096, 8192):
        # Not constant, since a GPU draws less power and runs faster on such matrices.
        matrix = torch.arange(size * size, device=precision.device).view(size, size).float().sin_().to(precision.dtype)
        seconds = fastest_product(matrix, precision)
        best = max(best, 2 * size**3 / seconds)
        if seconds > 0.01:
            break
    return best


def fastest_product(matrix: torch.Tensor, precision: Precision) -> float:
    """Seconds, over enough tries to outlast a cold clock or a busy moment."""
    product = torch.empty_like(matrix)
    times: list[float] = []
    while len(times) < 3 or sum(times) < 0.1:
        precision.synchronize()
        start = time.perf_counter()
        torch.mm(matrix, matrix, out=product)
        precision.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def memory_in_use(device: torch.device) -> int:
    """On CUDA, the peak of allocated bytes. Elsewhere, what the process holds now."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return torch.mps.driver_allocated_memory() if device.type == "mps" else psutil.Process().memory_info().rss


def expected_memory(config: Config, vocab_size: int, precision: Precision, rows: int, ranks: int = 1) -> dict[str, int]:
    """Bytes of tensors on one device, for passes of `rows` rows. Compiling lowers the activations."""
    shape, number = config.model, precision.dtype.itemsize
    matrices, tables = matrix_parameters(shape), vocab_size * shape.d_model * (1 if shape.tie_embeddings else 2)
    moments = matrices * (1 if config.optimizer.name == "muon" else 2) + 2 * tables
    state = 4 * (matrices + tables + (0 if config.lora else matrices + tables + moments))
    queries, keys = shape.q_head * shape.head_width, shape.kv_head * shape.head_width
    # What one block keeps for each token until the backward pass. The residual stream and the norms are in fp32.
    block = 16 * shape.d_model + 8 * (queries + keys) * shape.qk_norm
    block += number * (2 * shape.d_model + 2 * (queries + keys) + 4 * shape.feed_forward_width)
    kept = (
        block + 4 * shape.d_model * shape.n_layers
        if config.runtime.activation_checkpointing
        else block * shape.n_layers
    )
    chunk = min(rows * shape.seq_len, CHUNK_ROWS["cpu" if precision.device.type == "cpu" else "other"])
    return {
        "weights, gradients and optimizer": state // (ranks if config.runtime.strategy == "fsdp" else 1),
        "activations": kept * rows * shape.seq_len + (0 if number == 4 else number * matrices),
        "loss": 12 * chunk * vocab_size + 8 * vocab_size * shape.d_model,
    }


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        phrase in str(error) for phrase in ("can't allocate memory", "out of memory")
    )


@contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(
            "Out of memory. Lower training.micro_batch_size, which leaves the results as they are, or set "
            "runtime.activation_checkpointing. The same command then resumes from the last checkpoint."
        ) from error


def largest_that_fits(rows: int, attempt: Callable[[int], object]) -> int:
    """Halve the rows until `attempt` no longer runs out of memory."""
    while True:
        try:
            attempt(rows)
            return rows
        except RuntimeError as error:
            if rows == 1 or not is_out_of_memory(error):
                raise
        rows //= 2
        torch.cuda.empty_cache()


def keep_freed_memory(sharded: bool = False) -> None:
    """glibc hands large blocks back to the system, and each step then pays page faults to get them again.

    A sharded run pays them: its gathered weights would leave holes in the heap that undo what sharding saves.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**17 if sharded else 2**25)


def missing_for_compiling(device: torch.device) -> str | None:
    if device.type not in WORTH_COMPILING:
        return f"compiling is not supported on {device.type}"
    if not shutil.which(os.environ.get("CXX") or {"Darwin": "clang++", "Windows": "cl"}.get(platform.system(), "g++")):
        return "there is no C++ compiler"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's headers are not installed"
    if device.type == "cuda" and not (
        importlib.util.find_spec("triton") and torch.cuda.get_device_capability(device)[0] >= 7
    ):
        return "Triton is missing, or the card is too old for it"
    return None


def choose_compilation(setting: bool | str, device: torch.device, run_flops: float) -> tuple[bool, str]:
    """Whether to compile, and why."""
    if setting is False:
        return False, "runtime.compile is false"
    missing = missing_for_compiling(device)
    if setting is True:
        if missing:
            raise UserError(f"runtime.compile is true, but {missing}. Set it to auto or false.")
        return True, "runtime.compile is true"
    if missing:
        return False, f"auto: {missing}"
    worth = run_flops >= WORTH_COMPILING[device.type]
    return worth, f"auto: the run is {'long enough' if worth else 'too short'} to repay compiling"
