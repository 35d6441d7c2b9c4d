"""The memory that a run needs, and the memory that there is."""

import ctypes
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from config import Config, RunError
from model import Precision
from model.costs import Costs
from model.kernels.attention import BLOCK_QUERIES, attention_kernel, suits_blocks
from model.kernels.loss import chunk_tokens

STATE = "weights, gradients and optimizer"
SMALLER_MODEL = "Lower model.d_model or model.n_layers, or shard the model with torchrun and runtime.strategy=fsdp."
SMALLER_STEP = "Lower training.micro_batch_size, or set runtime.activation_checkpointing."
HEADROOM = 0.08  # of a card's memory, for fragmentation and for NCCL's buffers


def stored_bytes(config: Config, costs: Costs) -> int:
    """Return the size of a checkpoint: the weights and the optimizer's state."""
    weights = 4 * costs.parameters
    if config.lora:
        return weights
    moments = 2 * (weights - _bigram_bytes(config, costs))
    if config.optimizer_name == "muon":  # which keeps only one
        moments -= 4 * costs.matrix_parameters
    return weights + moments + (weights if config.training.average_share else 0)


def expected_memory(
    config: Config, costs: Costs, precision: Precision, micro_batch_size: int, ranks: int = 1, compiled: bool = False
) -> dict[str, int]:
    """Return the bytes of the run's tensors on one device, by purpose."""
    seq_len = config.model.seq_len
    itemsize = precision.dtype.itemsize
    bigrams = _bigram_bytes(config, costs)
    gradients = 0 if config.lora else 4 * costs.parameters - bigrams
    state = stored_bytes(config, costs) + gradients
    if config.runtime.strategy == "fsdp" and ranks > 1:
        state = (state - bigrams) // ranks + 4 * (costs.parameters - costs.matrix_parameters)  # tables are gathered
        if micro_batch_size * ranks < config.batch_sequences:  # whole gradients accumulate
            state += gradients
    state += min(bigrams, 4 * config.batch_tokens * config.model.d_model)  # the gradient of a step's rows

    kept = costs.compiled_bytes if compiled else costs.eager_bytes  # for each token, until the backward pass
    if config.data.isolates_documents:  # the mask, and each layer's copy of it as numbers
        kept += seq_len * (1 + itemsize * costs.layers)
    kernel = training_attention_kernel(config, costs, precision)
    if kernel == "math":  # every attention weight, and its inputs, in fp32
        kept += 4 * costs.heads * (seq_len + 3 * costs.head_dim)
    elif kernel == "blocked":  # the weights up to the end of each block
        kept += itemsize * costs.heads * min(seq_len, (seq_len + BLOCK_QUERIES) // 2)
    if config.runtime.activation_checkpointing:
        kept = kept // costs.layers + 4 * costs.width * costs.layers
    backward = costs.eager_bytes // costs.layers  # one layer's gradients
    half_weights = 0 if itemsize == 4 else itemsize * costs.matrix_parameters
    tokens = micro_batch_size * seq_len
    logits = min(tokens, chunk_tokens(precision.device, costs.vocab_size, compiled)) * costs.vocab_size
    return {
        STATE: state,
        "activations": tokens * (kept + backward) + half_weights,
        "loss": logits * (2 * itemsize if compiled else 18) + 10 * costs.vocab_size * costs.width,
    }


def _bigram_bytes(config: Config, costs: Costs) -> int:
    rows = (config.model.bigram_rows_per_token or 0) * costs.vocab_size if config.model.has("bigram_table") else 0
    return 4 * rows * config.model.d_model


def training_attention_kernel(config: Config, costs: Costs, precision: Precision) -> str:
    """Return the name of the attention kernel that training will get."""
    if precision.device.type == "cuda" and not torch.cuda.is_available():  # a dry run for another machine
        return "memory-efficient"
    head_dim = min(costs.head_dim or config.model.head_width, 4096)  # so that an absurd setting takes no memory
    is_masked = config.data.isolates_documents
    if not is_masked and suits_blocks(precision.device, precision.dtype, config.model.seq_len, head_dim):
        return "blocked"
    call = (precision.device, precision.dtype, head_dim, is_masked)
    with torch.enable_grad():
        kernel = attention_kernel(*call, grouped=True)
        return attention_kernel(*call, grouped=False) if kernel == "math" else kernel


def total_memory(device: torch.device) -> int:
    """Return the bytes that this process may use on the device, swap included."""
    if device.type == "cuda":
        fraction = torch.cuda.get_per_process_memory_fraction(device)
        return int(torch.cuda.get_device_properties(device).total_memory * fraction)
    limits = [psutil.virtual_memory().total + psutil.swap_memory().total]
    if sys.platform == "linux":
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])  # -1 without a limit
        cgroup = Path("/sys/fs/cgroup/memory.max")
        if cgroup.exists() and cgroup.read_text().strip().isdigit():
            limits.append(int(cgroup.read_text()))
    return min(limit for limit in limits if limit > 0)


def free_memory(device: torch.device) -> int:
    """Return the bytes that this process can still allocate on the device."""
    if device.type == "cuda":
        room = min(torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device), total_memory(device))
        return room - torch.cuda.memory_allocated(device)
    return min(psutil.virtual_memory().available, total_memory(device) - psutil.Process().memory_info().rss)


def best_size_up_to(limit: int, sequences: int) -> int:
    """Return a large micro-batch size of at most `limit`, into which `sequences` divide with little padding."""
    sizes = [size for size in range(limit, 0, -1) if -sequences % size <= sequences / 16]
    large = [size for size in sizes if size > sizes[0] / 2]
    return min(large, key=lambda size: -sequences % size)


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


def keep_freed_memory(sharded: bool = False) -> None:
    """Stop glibc from handing large blocks back to the system, for which each step would pay page faults.

    A sharded run pays them: its gathered weights would leave holes in the heap that undo what sharding saves.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(-3, 2**17 if sharded else 2**25)  # M_MMAP_THRESHOLD
