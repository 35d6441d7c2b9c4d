"""LoRA adapters, through peft, and trainable rows for the chat tokens."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from config import LoraConfig, UserError, import_extra, notice
from interop.transformers_model import TransformersModel
from model import GPT
from tokenizer import Tokenizer

CHAT_TOKENS = ("<user>", "<ai>", "<search_start>", "<search_end>", "<think>", "</think>")
WRAPPERS = re.compile(r"\.base_layer(?=\.)|\.default(?=\.)|\.parametrizations\.weight\.0(?=\.)")


def add_adapters(model: nn.Module, config: LoraConfig, token_ids: Sequence[int] = ()) -> None:
    """Add adapters in place, and freeze everything else. They start at zero, so the model starts unchanged.

    With `token_ids`, their rows in the embedding table train too, and the head gets an adapter, so that the model
    can read and write tokens that pretraining never showed it.
    """
    peft = import_extra("peft", "LoRA")
    is_theirs = isinstance(model, TransformersModel)
    network: Any = model.network if is_theirs else model
    targets: list[str] = _their_targets(network, config, peft) if is_theirs else [*config.targets]
    learns_tokens = bool(token_ids) and isinstance(model, GPT)
    if learns_tokens and network.head is not None:
        targets.append("head")
    layers = [layer for name, layer in network.named_modules() if name.rpartition(".")[2] in targets]
    transposed = [layer for layer in layers if type(layer).__name__ == "Conv1D"]  # GPT-2's weights are (in, out)
    settings = peft.LoraConfig(
        r=config.rank,
        lora_alpha=config.alpha,
        lora_dropout=config.dropout,
        target_modules=targets,
        fan_in_fan_out=bool(transposed),
    )
    peft.inject_adapter_in_model(settings, network)
    for layer in transposed:  # a mark in the checkpoint, since a square weight's shape does not tell
        layer.register_buffer("lora_transposed", torch.ones(1))
    if learns_tokens:
        register_parametrization(network.embedding, "weight", TokenRows(token_ids, network.embedding.weight))


def chat_token_ids(tokenizer: Tokenizer) -> list[int]:
    """Our own chat tokens. Plain text never has them, so pretraining has only taught a model to avoid them."""
    if "<ai>" not in tokenizer.conventions.chat_template:  # an imported model, with tokens of its own
        return []
    return [index for token in CHAT_TOKENS if (index := tokenizer.special_ids.get(token)) is not None]


def stored_name(name: str) -> str:
    """Without the levels that adapters add, so that a matrix has one name with and without an adapter."""
    return WRAPPERS.sub("", name).replace(".parametrizations.weight.original", ".weight")


class TokenRows(nn.Module):
    """Adds a trainable vector to a few rows of a frozen table, wherever the table's `weight` is read."""

    lora_ids: Tensor

    def __init__(self, ids: Sequence[int], table: Tensor) -> None:
        super().__init__()
        self.register_buffer("lora_ids", torch.tensor(ids, device=table.device))
        self.lora_rows = nn.Parameter(table.new_zeros(len(ids), table.size(1)))

    def forward(self, table: Tensor) -> Tensor:
        """(vocabulary, width) -> the same"""
        return table.index_add(0, self.lora_ids, self.lora_rows)


def _their_targets(network: Any, config: LoraConfig, peft: Any) -> list[str]:
    """An architecture that lacks the default projections gets those that peft chooses for it."""
    kind = network.config.model_type
    present = {name.rpartition(".")[2] for name, _ in network.named_modules()}
    missing = [target for target in config.targets if target not in present]
    if not missing:
        return list(config.targets)
    usual = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(kind)
    if config.targets != LoraConfig().targets or not usual:
        remedy = f"Leave lora.targets out, to adapt {', '.join(usual)}." if usual else "Fine-tune it without LoRA."
        raise UserError(f"lora.targets names {missing[0]}, which a {kind} model does not have. {remedy}")
    notice(f"A {kind} model has no {missing[0]}, so LoRA adapts {', '.join(usual)}.")
    return list(usual)
