"""LoRA adapters (Hu et al. 2021), and trainable rows for the chat tokens. Every tensor keeps its name."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from config import LoraConfig, UserError, import_extra
from interop.adapters import is_transposed, read_adapters
from interop.to_transformers import VISIBLE_MARKERS
from interop.transformers_model import TransformersModel
from launch import Plan
from model import GPT
from tokenizer import Tokenizer


def add_adapters(model: Any, plan: Plan) -> None:
    """Freeze the model and add adapters: new ones, which start without effect, or those of the run that goes on."""
    settings = plan.config.lora
    assert settings is not None
    stored = read_adapters(plan.start.checkpoint) if plan.start.checkpoint else {}
    token_ids = _chat_token_ids(plan.tokenizer) if plan.config.data.format == "chat" and not stored else []
    for name, ids in stored.items():
        if name.endswith(".lora_ids"):
            token_ids = ids.long().tolist()

    model.requires_grad_(False)
    for layer in _target_layers(model, settings):
        _adapt(layer, settings)
    if token_ids and isinstance(model, GPT):
        _train_tokens(model.embedding, model.head, token_ids, settings)
    elif token_ids and isinstance(model, TransformersModel):
        _train_tokens(model.network.get_input_embeddings(), model.network.get_output_embeddings(), token_ids, settings)
    model.register_state_dict_post_hook(_restore_names)
    model.added_tensors = {name for name in model.state_dict() if ".lora_" in name}
    model.continues_adapters = bool(stored)
    model.load_state_dict(stored, strict=False)


class Adapted(nn.Module):
    """Adds a low-rank product to the output of the linear layer with which it is mixed."""

    def forward(self: Any, x: Tensor) -> Tensor:
        """(..., in) -> (..., out)"""
        return super().forward(x) + self.lora_B(self.lora_A(self.lora_dropout(x))) * self.lora_scale


@cache
def _adapted_class(kind: type) -> type:
    return type(f"Adapted{kind.__name__}", (Adapted, kind), {})


def _adapt(layer: Any, settings: LoraConfig) -> None:
    """Change the layer's class, since a wrapper would rename its weight."""
    outputs, inputs = layer.weight.T.shape if is_transposed(layer) else layer.weight.shape
    layer.__class__ = _adapted_class(layer.__class__)
    layer.lora_A = nn.Linear(inputs, settings.rank, bias=False)
    layer.lora_B = nn.Linear(settings.rank, outputs, bias=False)
    nn.init.zeros_(layer.lora_B.weight)
    layer.lora_dropout = nn.Dropout(settings.dropout)
    layer.lora_scale = settings.alpha / settings.rank


def _target_layers(model: nn.Module, settings: LoraConfig) -> list[nn.Module]:
    """Find the layers of `lora.targets`. A model that lacks the default ones gets those that peft would choose."""
    layers = [(name.rpartition(".")[2], layer) for name, layer in model.named_modules()]
    layers = [(name, layer) for name, layer in layers if isinstance(layer, nn.Linear) or is_transposed(layer)]
    present = {name for name, _ in layers}
    targets: list[str] = [*settings.targets]
    if isinstance(model, TransformersModel) and settings.targets == LoraConfig().targets and set(targets) - present:
        usual = import_extra("peft", "LoRA for this model").utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
        targets = [name for name in usual.get(model.network.config.model_type, []) if name in present] or targets
    missing = set(targets) - present
    if missing:
        raise UserError(f"lora.targets names {min(missing)}, but this model has only {', '.join(sorted(present))}.")
    return [layer for name, layer in layers if name in targets]


def _chat_token_ids(tokenizer: Tokenizer) -> list[int]:
    """List the template's tokens, which plain text never has, so that a base model has not learned them."""
    template = tokenizer.conventions.chat_template
    special = tokenizer.special_ids
    return sorted(special[token] for token in special if token in template or token in VISIBLE_MARKERS)


class TokenRows(nn.Module):
    """Adds a table's `lora_rows` to its frozen `weight`, wherever that is read."""

    def __init__(self, table: Any) -> None:
        super().__init__()
        self.tables = [table]  # in a list, so that the table does not become its own descendant

    def forward(self, weight: Tensor) -> Tensor:
        """(vocabulary, width) -> the same"""
        return weight.index_add(0, self.tables[0].lora_ids, self.tables[0].lora_rows)


def _train_tokens(table: Any, head: Any, token_ids: list[int], settings: LoraConfig) -> None:
    """Let the model learn to read these tokens through their rows, and to write them through an adapter on its head."""
    table.register_buffer("lora_ids", torch.tensor(token_ids))
    table.lora_rows = nn.Parameter(torch.zeros(len(token_ids), table.weight.size(1)))
    if head is not None and head.weight is table.weight:
        register_parametrization(head, "weight", TokenRows(table))
    elif head is not None:
        _adapt(head, settings)
    register_parametrization(table, "weight", TokenRows(table))


def _restore_names(model: nn.Module, state: dict[str, Tensor], prefix: str, metadata: Any) -> None:
    for name in [name for name in state if name.endswith(".parametrizations.weight.original")]:
        state[name.replace(".parametrizations.weight.original", ".weight")] = state.pop(name)
