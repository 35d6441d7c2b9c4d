"""How fast a device computes, by NVIDIA's published figures or by a measurement."""

import re
import time
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F

from model import Precision

CPU_UTILISATION = 0.6
GPU_UTILISATION = 0.4
MOST_BF16_GAIN = 2  # for a whole step on a CPU


class Card(NamedTuple):
    """A card's dense peak, for half-precision products that accumulate in fp32, and its memory."""

    teraflops: float
    gigabytes: int
    has_bf16: bool = True
    number: int = 1  # of such cards in a dry run


CARDS = {  # the first match counts
    "GB200": Card(2500, 186),
    "B200": Card(2250, 180),
    "GH200": Card(989, 96),
    "H200 NVL": Card(835, 141),
    "H200": Card(989, 141),
    "H100 NVL": Card(835, 94),
    "H100 PCIe": Card(756, 80),
    "H100": Card(989, 80),
    "A100-80GB": Card(312, 80),
    "A100": Card(312, 40),
    "L40S": Card(362, 48),
    "A40": Card(149.7, 48),
    "L4": Card(121, 24),
    "V100-PCIE": Card(112, 16, has_bf16=False),
    "V100": Card(125, 16, has_bf16=False),
    "T4": Card(65, 16, has_bf16=False),
    "RTX 5090": Card(209.5, 32),
    "RTX 4090": Card(165.2, 24),
    "RTX 3090": Card(71, 24),
}


def find_card(name: str) -> Card | None:
    """Return the card that a name such as "NVIDIA H100 80GB HBM3" stands for, if it is known."""
    for key, card in CARDS.items():
        if re.search(rf"\b{key}\b(?! (Laptop|Ti|D)\b)", name, re.IGNORECASE):  # those are other chips
            return card
    return None


def typical_flops_per_second(precision: Precision) -> float:
    """Return what training usually gets out of one such device. It may well be off by a factor of two."""
    if precision.device.type != "cpu":
        return GPU_UTILISATION * (published_peak_flops(precision) or matmul_flops(precision))
    # bf16 units make products up to ten times as fast, but the rest of a step keeps its time.
    fp32_rate = matmul_flops(Precision(precision.device))
    return CPU_UTILISATION * min(matmul_flops(precision), MOST_BF16_GAIN * fp32_rate)


def describe_seconds(seconds: float) -> str:
    """Write a duration in the unit that suits it."""
    for unit, length in (("days", 24 * 3600), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.0f} seconds"


@cache
def published_peak_flops(precision: Precision) -> float | None:
    """Return the card's dense half-precision peak, which MFU is reported against, or None if it is not known."""
    if precision.device.type != "cuda" or precision.name == "fp32":
        return None
    card = find_card(torch.cuda.get_device_name(precision.device))
    return card.teraflops * 1e12 if card else None


@cache
def measured_peak_flops(precision: Precision) -> float:
    """Measure the best rate of matrix products in this precision. On some CPUs, oneDNN's is twice torch's default."""
    if precision.device.type == "cpu" and precision.name == "fp32" and torch.backends.mkldnn.is_available():
        return max(matmul_flops(precision), matmul_flops(precision, onednn=True))
    return matmul_flops(precision)


@cache
def matmul_flops(precision: Precision, onednn: bool = False) -> float:
    """Measure matmul FLOP/s, on matrices that grow until one product takes 10 ms."""
    best = 0.0
    for size in (256, 512, 1024, 2048, 4096, 8192):
        # Not constant, since a GPU draws less power and runs faster on such matrices.
        matrix = torch.arange(size * size, device=precision.device).view(size, size).float().sin_().to(precision.dtype)
        matrix = matrix.to_mkldnn() if onednn else matrix
        times: list[float] = []
        while len(times) < 3 or sum(times) < 0.1:  # to outlast a cold clock or a busy moment
            precision.synchronize()
            start = time.perf_counter()
            F.linear(matrix, matrix)
            precision.synchronize()
            times.append(time.perf_counter() - start)
        best = max(best, 2 * size**3 / min(times))
        if min(times) > 0.01:
            break
    return best
