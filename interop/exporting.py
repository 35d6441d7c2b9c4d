"""Exports appear whole or not at all, and never replace anything."""

import copy
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from checkpoint.probe import custom_class
from checkpoint.stored_model import StoredModel
from checkpoint.tensors import follow_umask
from config import GenerationConfig, RunError, UserError
from interop.adapters import is_transposed, read_adapters
from interop.loading import open_model
from interop.names import is_stock, transformers_name
from interop.to_gguf import write_gguf
from interop.to_transformers import FLOAT_TYPES, save_weights, write_json, write_tokenizer, write_transformers
from interop.transformers_model import TransformersModel
from model import LanguageModel
from tokenizer import Tokenizer

MERGE = "Use --format transformers, which merges the adapters."


def export_model(
    name: str | Path, format: str, out: str | Path, allow_changed_model: bool = False, dtype: str = "fp32"
) -> Path:
    """Write the model `name` for transformers, gguf or peft, and return the path of the new file or folder."""
    if format not in WRITERS or (dtype not in FLOAT_TYPES and (format, dtype) != ("gguf", "q8_0")):
        raise UserError(f"Choose among {[*WRITERS]} and {[*FLOAT_TYPES]}. The dtype q8_0 is for --format gguf.")
    stored = open_model(name)
    return write_export(stored.build("cpu", allow_changed_model), stored, format, out, dtype)


def save_model(model: LanguageModel, tokenizer: Tokenizer, folder: str | Path) -> Path:
    """Write a model and its tokenizer to a new folder in transformers' format, and return its path."""
    if any(".lora_" in name for name in model.state_dict()):
        raise UserError("This model has LoRA adapters. Load its run with load_model, which merges them, and save that.")
    if custom_class(model) and not isinstance(model, TransformersModel):
        raise UserError(f"{custom_class(model)} is not part of model/, so no command could load it. Move it there.")
    if tokenizer.vocab_size > model.vocab_size:
        raise UserError(f"The model has {model.vocab_size} entries, but the tokenizer {tokenizer.vocab_size}.")
    is_chat = getattr(model, "is_chat", False)
    context = getattr(model, "trained_context", model.config.seq_len)
    stored = StoredModel("This model", model.config, model.vocab_size, tokenizer, GenerationConfig(), is_chat, context)
    return write_export(copy.deepcopy(model).to("cpu", torch.float32).eval(), stored, "transformers", folder, "fp32")


def write_export(model: LanguageModel, stored: StoredModel, format: str, out: str | Path, dtype: str) -> Path:
    """Write the model that `stored` describes under another name, and then rename it. This may round its weights."""
    out = Path(out).expanduser()
    if format == "gguf" and out.is_dir():
        out /= "model.gguf"
    if out.is_file() or (out.is_dir() and any(out.iterdir())):
        raise UserError(f"{out} exists already. Remove it, or choose another name.")
    for name, weight in model.state_dict().items():
        if not weight.isfinite().all():
            raise UserError(f"{stored.name} has NaN or infinite values in {name}. Use an earlier checkpoint.")
        if dtype in ("fp16", "q8_0") and weight.is_floating_point() and not weight.half().isfinite().all():
            raise UserError(f"The tensor {name} has values beyond the range of fp16. Use --dtype bf16 or fp32.")
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=out.parent) as scratch:
        partial = Path(scratch, "export")
        try:
            WRITERS[format](model, stored, partial, dtype)
        except (OSError, SafetensorError) as error:
            raise RunError(f"Cannot write {out}: {error}. If the disk is full, free some space.") from error
        follow_umask(partial)
        if out.is_dir():  # which Windows cannot replace, even if it is empty
            out.rmdir()
        return partial.replace(out)


def _write_adapter(merged: Any, stored: StoredModel, folder: Path, dtype: str) -> None:
    """Write the adapters under the names that their layers have in the base model."""
    config = stored.checkpoint.config if stored.checkpoint else None
    if config is None or config.lora is None:
        raise UserError("This model has no LoRA adapters. Use --format transformers.")
    base_on_hub = _check_base(stored)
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
        "base_model_name_or_path": base_on_hub,  # and never a local path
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


def _check_base(stored: StoredModel) -> str | None:
    """Refuse adapters that peft would put on another model than their base. Return its name if it is on the Hub."""
    from huggingface_hub import try_to_load_from_cache

    name = stored.checkpoint.config.training.init_from or ""
    is_local = name and Path(name).expanduser().exists()
    is_on_hub = False
    with suppress(ValueError):  # a relative path looks like a Hub name, but has not been downloaded
        is_on_hub = not is_local and isinstance(try_to_load_from_cache(name, "config.json"), str)
    if not (is_local or is_on_hub):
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
    return name if is_on_hub else None


WRITERS = {"transformers": write_transformers, "gguf": write_gguf, "peft": _write_adapter}
