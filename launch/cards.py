"""NVIDIA's published figures for its cards, which MFU and `--dry-run --card` go by."""

import re
from typing import NamedTuple


class Card(NamedTuple):
    """A card's dense peak, for half-precision products that accumulate in fp32, and its memory."""

    teraflops: float
    gigabytes: int
    has_bf16: bool = True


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
