"""LoRA adapters, through peft."""

import torch
from torch import Tensor, nn

from config import LoraConfig, import_extra


def add_adapters(model: nn.Module, config: LoraConfig) -> None:
    """In place. Everything but the adapters is frozen."""
    peft = import_extra("peft", "LoRA")
    settings = peft.LoraConfig(
        r=config.rank, lora_alpha=config.alpha, lora_dropout=config.dropout, target_modules=config.targets
    )
    peft.inject_adapter_in_model(settings, model)


def stored_name(name: str) -> str:
    """Without the levels that peft adds, so that a matrix has one name with and without an adapter."""
    return name.replace(".base_layer.", ".").replace(".default.", ".")


def initial_adapter(name: str, shape: torch.Size) -> Tensor:
    """As peft does it, but for a model that was built without storage. B is 0, so the model starts unchanged."""
    return torch.zeros(shape) if ".lora_B." in name else nn.init.kaiming_uniform_(torch.empty(shape), a=5**0.5)
