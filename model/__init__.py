"""The decoder and its loss. Nothing here knows of files, ranks or optimizers."""

from model.block import Block
from model.gpt import GPT, build_gpt
from model.loss import IGNORED, fused_loss, token_losses
from model.objective import Objective
from model.precision import Precision, choose_device, choose_precision, has_bf16_units

__all__ = [
    "GPT",
    "IGNORED",
    "Block",
    "Objective",
    "Precision",
    "build_gpt",
    "choose_device",
    "choose_precision",
    "fused_loss",
    "has_bf16_units",
    "token_losses",
]
