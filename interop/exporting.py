"""Exports appear whole or not at all, and never replace anything."""

import copy
import tempfile
from pathlib import Path

import torch
from safetensors import SafetensorError

from checkpoint.probe import custom_class
from checkpoint.stored_model import StoredModel
from checkpoint.tensors import follow_umask
from config import GenerationConfig, RunError, UserError
from interop.loading import open_model
from interop.to_gguf import write_gguf
from interop.to_peft import write_peft
from interop.to_transformers import FLOAT_TYPES, write_transformers
from interop.transformers_model import TransformersModel
from model import LanguageModel
from tokenizer import Tokenizer

WRITERS = {"transformers": write_transformers, "gguf": write_gguf, "peft": write_peft}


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
