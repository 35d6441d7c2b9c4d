"""Memory while a run is under way: what is in use, what fits, and what to say when it runs out."""

import copy
import ctypes
import gc
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil
import torch
from torch import nn

from config import Config, RunError
from launch.memory import HEADROOM, SMALLER_MODEL, best_size_up_to, total_memory


def memory_in_use(device: torch.device) -> int:
    """Return the peak of allocated bytes on CUDA, and elsewhere what the process holds now."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return torch.mps.driver_allocated_memory() if device.type == "mps" else psutil.Process().memory_info().rss


@contextmanager
def explaining_out_of_memory(advice: str) -> Iterator[None]:
    """Word a failure for lack of memory as one message that ends with `advice`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # The allocators of the CPU and of MPS have no error class.
        says_so = any(words in str(error) for words in ("can't allocate memory", "not enough memory", "out of memory"))
        if says_so or isinstance(error, MemoryError | torch.OutOfMemoryError):
            raise RunError(f"Out of memory. {advice}") from error
        raise


def advice_for_a_step(config: Config, micro_batch_size: int) -> str:
    """Name the next setting that would lower the memory of a step."""
    if micro_batch_size > 1:
        return f"Set training.micro_batch_size below {micro_batch_size}. The results stay the same."
    if not config.runtime.activation_checkpointing:
        return "Set runtime.activation_checkpointing. The results stay the same."
    return f"Even one sequence at a time does not fit. Lower model.seq_len. {SMALLER_MODEL}"


def keep_freed_memory(sharded: bool = False) -> None:
    """Stop glibc from handing large blocks back to the system, for which each step would pay page faults.

    A sharded run pays them: its gathered weights would leave holes in the heap that undo what sharding saves.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(-3, 2**17 if sharded else 2**25)  # M_MMAP_THRESHOLD


def find_micro_batch_size(sequences: int, size: int, attempt: Callable[[int], None], device: torch.device) -> int:
    """Try `size`, and then smaller ones, until `attempt` no longer runs out of memory with `HEADROOM` held back."""
    while True:
        try:
            held_back = int(HEADROOM * total_memory(device)) if size > 1 else 0
            reserve = torch.empty(held_back, dtype=torch.uint8, device=device)
            attempt(size)
            return size
        except torch.OutOfMemoryError:
            if size == 1:
                raise
            size = best_size_up_to(size * 3 // 4, sequences)
        finally:
            reserve = None  # noqa: F841
            gc.collect()  # a failed attempt's activations
            torch.cuda.empty_cache()  # NCCL allocates outside torch's cache


@contextmanager
def undoing_changes(model: nn.Module, optimizer: torch.optim.Optimizer | None) -> Iterator[None]:
    """Afterwards, drop the gradients and restore the buffers. With an optimizer, also restore it and the weights."""
    tensors = [*model.buffers(), *(model.parameters() if optimizer else [])]
    copies = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
    state = copy.deepcopy(optimizer.state_dict()) if optimizer else {}
    try:
        yield
    finally:
        model.zero_grad()
        # Fetched again, since a forward pass may have replaced a buffer.
        for tensor, saved in zip([*model.buffers(), *model.parameters()], copies, strict=False):
            tensor.detach().copy_(saved)
        if optimizer:
            optimizer.load_state_dict(state)
