"""Which class `model.variant` names, and the functions that build it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from config.model import ModelConfig
from model.gpt import GPT

ModelArgument = nn.Module | Callable[[ModelConfig, int], nn.Module] | None  # what a `Trainer` may be given


def build_model(config: ModelConfig, vocab_size: int) -> GPT:
    """The model that the settings describe. Training, loading and exports all build theirs here."""
    if config.variant == "speedrun":
        from model.speedrun.gpt import SpeedrunGPT

        return SpeedrunGPT(config, vocab_size)
    return GPT(config, vocab_size)


def build_skeleton(config: ModelConfig, vocab_size: int) -> GPT:
    """The same model on the meta device, where it takes no memory. Its costs can be counted, but it cannot run."""
    with torch.device("meta"):
        return build_model(config, vocab_size)


def count_size(model: nn.Module) -> int:
    """Count parameters as `model.size` does: without the speedrun's additions, mostly lookup tables."""
    if isinstance(model, GPT) and model.variant == "speedrun":
        standard = model.config.model_copy(update={"variant": "standard", "leave_out": []})
        model = build_skeleton(standard, model.vocab_size)
    return sum(parameter.numel() for parameter in model.parameters())


def build_gpt(
    vocab_size: int,
    seq_len: int,
    d_model: int = 256,
    N: int = 4,
    q_head: int = 4,
    kv_head: int = 2,
    d_ff: int | None = None,
    dropout: float = 0.0,
    **options: Any,
) -> GPT:
    """A freshly initialised decoder of N blocks. `options` are further `model` settings, such as `qk_norm`."""
    shape = {"seq_len": seq_len, "d_model": d_model, "n_layers": N, "q_head": q_head, "kv_head": kv_head}
    return build_model(ModelConfig.model_validate({**shape, "d_ff": d_ff, "dropout": dropout, **options}), vocab_size)


def construct_model(config: ModelConfig, vocab_size: int, given: ModelArgument) -> nn.Module:
    """Return the model that was given to the `Trainer`, or else ours with its initial values."""
    return given if isinstance(given, nn.Module) else (given or build_model)(config, vocab_size)
