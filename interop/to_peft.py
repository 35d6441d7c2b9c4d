"""Writes the adapters of a LoRA run for peft, under the names that their layers have in the base model."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from checkpoint.stored_model import StoredModel
from config import UserError
from interop.adapters import is_transposed, read_adapters
from interop.loading import open_model
from interop.names import is_stock, transformers_name
from interop.to_transformers import save_weights, write_json, write_tokenizer
from interop.transformers_model import TransformersModel

MERGE = "Use --format transformers, which merges the adapters."


def write_peft(merged: Any, stored: StoredModel, folder: Path, dtype: str) -> None:
    """Write the adapters, their settings and the tokenizer."""
    lora = stored.checkpoint.config.lora if stored.checkpoint else None
    if lora is None:
        raise UserError("This model has no LoRA adapters. Use --format transformers.")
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
        "base_model_name_or_path": _check_base(stored),
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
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


def _check_base(stored: StoredModel) -> str | None:
    """Refuse adapters that peft would put on another model than their base. Return its name if it is on the Hub."""
    from huggingface_hub import try_to_load_from_cache

    name = stored.checkpoint.config.training.init_from
    is_local = Path(name).expanduser().exists()
    is_on_hub = False
    with suppress(ValueError):  # a relative path looks like a Hub name, but was never downloaded
        is_on_hub = not is_local and isinstance(try_to_load_from_cache(name, "config.json"), str)
    if not (is_local or is_on_hub):
        raise UserError(f"The base model {name} is not here. {MERGE}")
    base = open_model(name)
    if base.checkpoint:
        raise UserError(f"peft cannot load the run {name}. {MERGE} Or export the base model first, and tune that.")
    if base.shape.rotary_base != stored.shape.rotary_base:
        change = f"from {base.shape.rotary_base:g} to {stored.shape.rotary_base:g}"
        raise UserError(f"This run raised model.rope_theta {change}, which an adapter cannot hold. {MERGE}")
    return name if is_on_hub else None
