"""How fast a device computes: at best, and in a typical run."""

import time
from functools import cache

import torch
import torch.nn.functional as F

from model import Precision

CPU_UTILISATION, GPU_UTILISATION = 0.6, 0.4
MOST_BF16_GAIN = 2  # for a whole step on a CPU


def typical_flops_per_second(precision: Precision) -> float:
    """Return what training usually gets out of one such device. It may well be off by a factor of two."""
    if precision.device.type != "cpu":
        return GPU_UTILISATION * (published_peak_flops(precision) or product_flops(precision))
    # bf16 units make products up to ten times as fast, but the rest of a step keeps its time.
    fp32_rate = product_flops(Precision(precision.device))
    return CPU_UTILISATION * min(product_flops(precision), MOST_BF16_GAIN * fp32_rate)


def rough_seconds(flops: float, precision: Precision, ranks: int) -> float:
    """Return how long this much training takes at the typical speed."""
    return flops / (typical_flops_per_second(precision) * ranks)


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
    from launch.cards import find_card  # only a GPU needs the table

    card = find_card(torch.cuda.get_device_name(precision.device))
    return card.teraflops * 1e12 if card else None


@cache
def measured_peak_flops(precision: Precision) -> float:
    """Measure the best rate of matrix products in this precision. On some CPUs, oneDNN's is twice torch's default."""
    if precision.device.type == "cpu" and precision.name == "fp32" and torch.backends.mkldnn.is_available():
        return max(product_flops(precision), product_flops(precision, onednn=True))
    return product_flops(precision)


@cache
def product_flops(precision: Precision, onednn: bool = False) -> float:
    """Measure the rate of matrix products, on matrices that grow until one product takes 10 ms."""
    best = 0.0
    for size in (256, 512, 1024, 2048, 4096, 8192):
        # Not constant, since a GPU draws less power and runs faster on such matrices.
        matrix = torch.arange(size * size, device=precision.device).view(size, size).float().sin_().to(precision.dtype)
        seconds = _fastest_product(matrix.to_mkldnn() if onednn else matrix, precision)
        best = max(best, 2 * size**3 / seconds)
        if seconds > 0.01:
            break
    return best


def _fastest_product(matrix: torch.Tensor, precision: Precision) -> float:
    """Return the least seconds, over enough tries to outlast a cold clock or a busy moment."""
    times: list[float] = []
    while len(times) < 3 or sum(times) < 0.1:
        precision.synchronize()
        start = time.perf_counter()
        F.linear(matrix, matrix)
        precision.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)
