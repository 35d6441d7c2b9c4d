"""Writes a LoRA run's adapters alone, as a folder that peft loads."""

from pathlib import Path
from typing import Any

from checkpoint.stored_model import StoredModel
from config import UserError
from interop.adapters import is_transposed, read_adapters
from interop.loading import open_model
from interop.model_card import hub_name
from interop.names import is_stock, transformers_name
from interop.to_transformers import save_weights
from interop.tokenizer_files import write_json, write_tokenizer
from interop.transformers_model import TransformersModel

MERGE = "Use --format transformers, which merges the adapters."


def write_adapter(merged: Any, stored: StoredModel, folder: Path, dtype: str) -> None:
    """Write the adapters under the names that their layers have in the base model."""
    config = stored.checkpoint.config if stored.checkpoint else None
    if config is None or config.lora is None:
        raise UserError("This model has no LoRA adapters. Use --format transformers.")
    _check_base(stored)
    stock = is_stock(merged)

    def their_name(name: str) -> str:
        if isinstance(merged, TransformersModel):
            return name.removeprefix("network.")
        return transformers_name(name) if stock else f"model.{name}"

    adapters = read_adapters(stored.checkpoint)
    layers = [name.removesuffix(".lora_A.weight") for name in adapters if name.endswith(".lora_A.weight")]
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": hub_name(config.training.init_from),  # and never a local path
        "r": config.lora.rank,
        "lora_alpha": config.lora.alpha,
        "lora_dropout": config.lora.dropout,
        "target_modules": sorted({their_name(f"{layer}.weight").split(".")[-2] for layer in layers}),
        "fan_in_fan_out": any(is_transposed(merged.get_submodule(layer)) for layer in layers),
    }
    weights = {name: value for name, value in adapters.items() if name.endswith(".weight")}
    for table in [name.removesuffix(".lora_ids") for name in adapters if name.endswith(".lora_ids")]:
        ids = adapters[f"{table}.lora_ids"].long().tolist()
        settings["trainable_token_indices"] = ids
        # Despite its name, peft's tensor holds the whole new rows.
        weights[f"{table}.token_adapter.trainable_tokens_delta"] = merged.state_dict()[f"{table}.weight"][ids]
    if stock and "head" in layers:  # whose vocabulary is not padded
        weights["head.lora_B.weight"] = weights["head.lora_B.weight"][: stored.vocab_size]
    folder.mkdir()
    weights = {f"base_model.model.{their_name(name)}": value for name, value in weights.items()}
    save_weights(weights, folder / "adapter_model.safetensors", dtype)
    write_json(folder / "adapter_config.json", settings)
    write_tokenizer(stored.tokenizer, stored.trained_context, folder)


def _check_base(stored: StoredModel) -> None:
    """Refuse adapters that peft would put on another model than the one that they were trained on."""
    training = stored.checkpoint.config.training
    name = training.init_from
    if not (name and (hub_name(name) or Path(name).expanduser().exists())):
        raise UserError(f"The base model {name} is not here, so the adapters cannot be checked against it. {MERGE}")
    base = open_model(name)
    if base.checkpoint:
        raise UserError(
            f"peft cannot load the base model {name}, which is a run of Firstlight. {MERGE} For adapters alone, "
            "export the base model first, and name that export in training.init_from."
        )
    if base.shape.rotary_base != stored.shape.rotary_base:
        change = f"from {base.shape.rotary_base:g} to {stored.shape.rotary_base:g}"
        raise UserError(f"This run raised model.rope_theta {change}, which an adapter cannot hold. {MERGE}")
