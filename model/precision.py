"""The device, and the number type that matrix products run in."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from config import RuntimeConfig, UserError

TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


@dataclass(frozen=True)
class Precision:
    """A device, and the name of the type that its matrix products run in."""

    device: torch.device
    name: str = "fp32"

    @property
    def dtype(self) -> torch.dtype:
        """The type that `name` stands for."""
        return TYPES[self.name]

    @property
    def for_scoring(self) -> "Precision":
        """The precision of validation and tasks. On a CPU it is fp32, so that a score does not depend on bf16 units."""
        return Precision(self.device) if self.device.type == "cpu" else self

    @contextmanager
    def autocast(self, fixed_lengths: bool = False) -> Iterator[None]:
        """Run products in the chosen type. The weights stay in fp32. Every forward pass belongs in this context."""
        half = self.name != "fp32"
        with torch.autocast(self.device.type, self.dtype if half else None, enabled=half), attention_for(fixed_lengths):
            yield

    def synchronize(self) -> None:
        """Wait until the device has done all that is queued."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)


@contextmanager
def attention_for(fixed_lengths: bool) -> Iterator[None]:
    """Allow cuDNN's attention only for fixed lengths, since it takes long to build a plan for each new one."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(was_enabled and fixed_lengths)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def has_bf16_units(device: torch.device) -> bool:
    """Return whether the device computes bf16 in hardware. torch's `is_bf16_supported` also counts emulation."""
    if device.type == "cpu":
        features = torch.cpu.get_capabilities()
        return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))  # the last is Arm's
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def choose_device(name: str, local_rank: int = 0) -> torch.device:
    """Return the device that a `runtime.device` setting names. `auto` is CUDA, then MPS, then the CPU."""
    if name == "auto" and torch.cuda.is_available():
        name = "cuda"
    elif name == "auto":
        name = "mps" if torch.backends.mps.is_available() else "cpu"
    device = torch.device(f"cuda:{local_rank}" if name == "cuda" else name)
    missing_gpu = device.type == "cuda" and device.index >= torch.cuda.device_count()
    if missing_gpu or (device.type == "mps" and not torch.backends.mps.is_available()):
        raise UserError(f"The device {device} is not available here. Set runtime.device to auto or cpu.")
    return device


def choose_precision(config: RuntimeConfig, local_rank: int = 0) -> Precision:
    """Return the device and the precision that the settings ask for. A CUDA device becomes the current one.

    On a CPU, `auto` is fp32 here. A training run measures which is faster, in launch/execution.py.
    """
    device = choose_device(config.device, local_rank)
    if device.type == "cpu":
        return Precision(device, "fp32" if config.cpu_precision == "auto" else config.cpu_precision)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        # These two flags, because the newer `fp32_precision` makes torch 2.11's compiler raise.
        torch.backends.cuda.matmul.allow_tf32 = True
        torch.backends.cudnn.allow_tf32 = True
        if config.precision == "bf16" and not has_bf16_units(device):
            raise UserError(f"{torch.cuda.get_device_name(device)} has no bf16 units. Set runtime.precision to fp16.")
    if config.precision == "auto":
        return Precision(device, "bf16" if has_bf16_units(device) else "fp16")
    return Precision(device, config.precision)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor from the host. To a GPU it goes through pinned memory, so that the host need not wait."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
