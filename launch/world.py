"""The processes of a run under `torchrun`, and the messages between them. One process is a world of size 1."""

import atexit
import os
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from config import RunError, RuntimeConfig, UserError
from model import choose_precision

Result = TypeVar("Result")
LONG_WAIT = timedelta(hours=12)  # while the first rank downloads data or trains the tokenizer


@dataclass(frozen=True)
class World:
    """This process's place among the ranks, and the collectives that the trainer needs."""

    rank: int = 0
    size: int = 1
    # Each thread that communicates has a gloo group of its own, or their messages would cross.
    control_group: Any = None
    save_group: Any = None
    long_wait_group: Any = None

    @property
    def is_main(self) -> bool:
        """Whether this is the first rank, which writes the logs."""
        return self.rank == 0

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Sum over all ranks, in place. On a GPU, the host does not wait for it."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.control_group if tensor.is_cpu else None)
        return tensor

    def all_reduce_min(self, value: int) -> int:
        """Return the smallest value of any rank."""
        return min(self.all_gather(value))

    def any(self, *flags: bool) -> list[bool]:
        """Return for each flag whether any rank has set it."""
        return self.all_reduce_sum(torch.tensor(flags).int()).bool().tolist()

    def all_gather(self, mine: Any) -> list[Any]:
        """Return every rank's value."""
        values = [mine] * self.size
        if self.size > 1:
            dist.all_gather_object(values, mine, group=self.control_group)
        return values

    def on_main(self, function: Callable[[], Result], long_wait: bool = False) -> Result:
        """Run on the first rank, and give every rank its result or its error. With `long_wait`, it may take hours."""
        if self.size == 1:
            return function()
        outcome: list[Any] = [None]
        if self.is_main:
            try:
                outcome[0] = function()
            except (UserError, RunError, OSError) as error:
                outcome[0] = error
        dist.broadcast_object_list(outcome, 0, group=self.long_wait_group if long_wait else self.control_group)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]


def local_rank() -> int:
    """Return this process's number on its own node."""
    return int(os.environ.get("LOCAL_RANK", "0"))


def join_world(runtime: RuntimeConfig) -> World:
    """Connect to the other ranks, if there are any."""
    return _join(choose_precision(runtime, local_rank()).device, runtime.rank_timeout_seconds)


@cache
def _join(device: torch.device, timeout_seconds: float) -> World:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return World()
    if device.type == "mps":
        raise UserError("MPS cannot run under torchrun. Start one process, or set runtime.device to cpu.")
    timeout = timedelta(seconds=timeout_seconds)
    if not dist.is_initialized():
        store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
        # torchrun's store outlives a restart, and still holds the addresses of the dead ranks.
        store = dist.PrefixStore(_agree_on_prefix(store, rank, size, timeout_seconds), store)
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        atexit.register(dist.destroy_process_group)
        sys.excepthook = _exit_at_once
    groups = [dist.new_group(backend="gloo", timeout=limit) for limit in (timeout, timeout, LONG_WAIT)]
    return World(dist.get_rank(), dist.get_world_size(), *groups)


def _exit_at_once(*error: Any) -> None:
    """Print an uncaught error and exit. Python would wait for threads and groups that wait for the other ranks."""
    sys.__excepthook__(*error)
    sys.stdout.flush()
    os._exit(1)


def _agree_on_prefix(store: Any, rank: int, size: int, timeout_seconds: float) -> str:
    """Return a new random name that all ranks share. torchrun's restart count would not do: it differs by node.

    Each rank asks under a random name of its own, so it cannot pick up an answer that was meant for a dead rank.
    """
    own_name = uuid.uuid4().hex
    if rank > 0:
        store.set(f"question/{rank}", own_name)
        prefix = store.get(f"answer/{own_name}").decode()
        store.set(f"{prefix}/joined/{rank}", "")
        return prefix
    deadline = time.monotonic() + timeout_seconds
    for other in range(1, size):
        while not store.check([f"{own_name}/joined/{other}"]):
            if time.monotonic() > deadline:
                raise RunError(f"Rank {other} did not join within runtime.rank_timeout_seconds.")
            store.set(f"answer/{store.get(f'question/{other}').decode()}", own_name)
            time.sleep(0.002)
    return own_name


@contextmanager
def explaining_lost_ranks(world: World) -> Iterator[None]:
    """Word a failed collective as one message. After any error, leave the process group alone at exit."""
    try:
        yield
    except Exception as error:
        atexit.unregister(dist.destroy_process_group)  # under NCCL it hangs while other ranks are in a collective
        if isinstance(error, dist.DistError) or "gloo/transport" in str(error):  # gloo has no error class
            raise RunError(
                f"Rank {world.rank} is stopping, because another rank has died, or has not answered within "
                f"runtime.rank_timeout_seconds. With --max-restarts, torchrun resumes the run. The cause: {error}"
            ) from error
        raise
