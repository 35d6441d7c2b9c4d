"""Named tensors on disk: one safetensors file, or a folder of them with one for each rank of a sharded run."""

import math
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor


def is_sharded(value: Any) -> bool:
    """Return whether FSDP has spread a tensor or a module over the ranks."""
    return hasattr(value, "device_mesh") or hasattr(value, "unshard")  # their classes take a second to import


def local_part(tensor: Any) -> Tensor:
    """Return what this rank holds of a tensor."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def write_tensors(stem: Path, tensors: dict[str, Tensor], group: Any = None) -> None:
    """Store named tensors. With a process `group`, each rank calls this and writes its own shards."""
    if group is None:
        save_file(tensors, stem.with_suffix(".safetensors"))
        follow_umask(stem.parent)
        return
    import torch.distributed.checkpoint as dcp

    # Not the default writer, whose metadata is a pickle.
    writer = dcp.HuggingFaceStorageWriter(str(stem), save_distributed=True)
    try:
        dcp.save(tensors, storage_writer=writer, process_group=group)
    except dcp.CheckpointException as error:
        raise OSError(str(next(iter(error.failures.values()))[0])) from error


def follow_umask(folder: Path) -> None:
    """Give the safetensors files of a new folder the usual mode, since that library lets only the owner read."""
    for file in folder.glob("*.safetensors"):
        with suppress(OSError):  # some file systems have no modes
            file.chmod(folder.stat().st_mode & 0o666)  # since reading the umask would change it for all threads


def stored_shapes(stem: Path) -> dict[str, tuple[int, ...]]:
    """Return the shape of each tensor that `write_tensors` stored."""
    if stem.is_dir():
        import torch.distributed.checkpoint as dcp

        stored: Any = dcp.HuggingFaceStorageReader(str(stem)).read_metadata().state_dict_metadata
        return {name: tuple(entry.size) for name, entry in stored.items()}
    with safe_open(stem.with_suffix(".safetensors"), "pt") as file:
        return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118 (no __iter__)


@torch.no_grad()
def read_tensors(stem: Path, targets: Mapping[str, Any]) -> None:
    """Fill the targets in place, a tensor at a time, whichever of the two sides is sharded."""
    if stem.is_dir():
        import torch.distributed.checkpoint as dcp

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")  # each rank reads on its own
            dcp.load(dict(targets), storage_reader=dcp.HuggingFaceStorageReader(str(stem)), no_dist=True)
        return
    for name, target in targets.items():
        with safe_open(stem.with_suffix(".safetensors"), "pt") as file:  # reopened, to unmap what has been read
            stored = file.get_tensor(name)
            if is_sharded(target):
                rows = math.ceil(len(stored) / target.device_mesh.size())
                stored = stored[rows * target.device_mesh.get_local_rank() :][:rows]
            local_part(target).copy_(stored)
