"""The arithmetic that a model needs, and the most that a device can do."""

import re
import time
from functools import cache

import torch

from config import ModelConfig
from model import Precision

# NVIDIA's dense peaks in TFLOP/s, for fp16 or bf16 products that accumulate in fp32. The first match counts.
PUBLISHED_PEAKS = {
    "GB200": 2500,
    "B200": 2250,
    "GH200": 989,
    "H200 NVL": 835,
    "H200": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "A100": 312,
    "L40S": 362,
    "A40": 149.7,
    "L4": 121,
    "V100-PCIE": 112,
    "V100": 125,
    "T4": 65,
    "RTX 5090": 209.5,
    "RTX 4090": 165.2,
    "RTX 3090": 71,
}
TYPICAL_UTILISATION = {"cpu": 0.6, "other": 0.4}
DAY = 24 * 3600


def matrix_parameters(model_config: ModelConfig) -> int:
    """The number of weights in the standard model's blocks."""
    attention = 2 * (model_config.q_head + model_config.kv_head) * model_config.head_width
    return model_config.n_layers * model_config.d_model * (attention + 3 * model_config.feed_forward_width)


def flops_per_token(model_config: ModelConfig, vocab_size: int) -> int:
    """Forward and backward, counted as in the PaLM paper: attention in full, and nothing for recomputation."""
    attention = 12 * model_config.n_layers * model_config.q_head * model_config.head_width * model_config.seq_len
    return 6 * (matrix_parameters(model_config) + vocab_size * model_config.d_model) + attention


def typical_flops_per_second(precision: Precision) -> float:
    """What training usually gets out of one such device. It may well be off by a factor of two."""
    peak = published_peak_flops(precision) or measured_peak_flops(precision)
    return peak * TYPICAL_UTILISATION.get(precision.device.type, TYPICAL_UTILISATION["other"])


def rough_seconds(flops: float, precision: Precision, ranks: int) -> float:
    """How long this much training takes at the typical speed."""
    return flops / (typical_flops_per_second(precision) * ranks)


def describe_seconds(seconds: float) -> str:
    """A duration in the unit that suits it."""
    for unit, length in (("days", DAY), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.0f} seconds"


def peak_flops_of_card(name: str) -> float | None:
    """The published dense half-precision peak of the card with this name, if it is known."""
    for card, teraflops in PUBLISHED_PEAKS.items():
        if re.search(rf"\b{card}\b(?! (Laptop|Ti|D)\b)", name, re.IGNORECASE):  # those are other chips
            return teraflops * 1e12
    return None


@cache
def published_peak_flops(precision: Precision) -> float | None:
    """The card's dense half-precision peak, which is what MFU is reported against. None where it is not known."""
    if precision.device.type != "cuda" or precision.name == "fp32":
        return None
    return peak_flops_of_card(torch.cuda.get_device_name(precision.device))


@cache
def measured_peak_flops(precision: Precision) -> float:
    """The device's best measured rate of matrix products, on matrices that grow until one product takes 10 ms."""
    best = 0.0
    for size in (256, 512, 1024, 2048, 4096, 8192):
        # Not constant, since a GPU draws less power and runs faster on such matrices.
        matrix = torch.arange(size * size, device=precision.device).view(size, size).float().sin_().to(precision.dtype)
        seconds = _fastest_product(matrix, precision)
        best = max(best, 2 * size**3 / seconds)
        if seconds > 0.01:
            break
    return best


def _fastest_product(matrix: torch.Tensor, precision: Precision) -> float:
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
