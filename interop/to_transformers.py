"""Folders that stock transformers and stock peft load. Writing them needs neither library."""

import json
from pathlib import Path
from typing import Any

import tokenizers
from safetensors.torch import save_file

from config import GenerationConfig, UserError
from interop.names import SETTINGS, transformers_name, unpadded_weights
from interop.stored_model import StoredModel
from tokenizer import Tokenizer


def write_transformers(stored: StoredModel, folder: Path) -> None:
    shape, tokenizer = stored.shape.resolved(), stored.tokenizer
    if not shape.qk_norm and shape.d_model % shape.q_head:
        raise UserError(
            "transformers' Llama needs model.d_model to be a multiple of model.q_head, whatever model.head_dim is."
        )
    weights = {transformers_name(name): weight for name, weight in unpadded_weights(stored.build()).items()}
    folder.mkdir()
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    token_ids = {
        "bos_token_id": tokenizer.bos_id,
        "eos_token_id": sorted(tokenizer.stop_ids) if len(tokenizer.stop_ids) > 1 else tokenizer.eos_id,
        "pad_token_id": tokenizer.backend.token_to_id(tokenizer.conventions.pad_token),
    }
    # Every key is written out, since transformers' default for each is silently wrong.
    config = {
        "architectures": ["Qwen3ForCausalLM" if shape.qk_norm else "LlamaForCausalLM"],
        "model_type": "qwen3" if shape.qk_norm else "llama",
        **{theirs: getattr(shape, ours) for ours, theirs in SETTINGS.items()},
        "rope_parameters": {"rope_type": "default", "rope_theta": shape.rope_theta},
        "vocab_size": stored.vocab_size,
        "hidden_act": "silu",
        "attention_bias": False,
        "dtype": "float32",
    }
    write_json(folder / "config.json", config | token_ids)
    write_json(folder / "generation_config.json", generation_settings(stored.generation) | token_ids)
    write_tokenizer(tokenizer, shape.seq_len, folder)


def generation_settings(settings: GenerationConfig) -> dict[str, Any]:
    """Without stop strings, which would make `generate` demand a tokenizer argument."""
    sampling = {"temperature": settings.temperature, "top_k": settings.top_k or 0, "top_p": settings.top_p}
    return {
        "do_sample": settings.temperature > 0,
        **(sampling if settings.temperature > 0 else {}),
        "repetition_penalty": settings.repetition_penalty,
        "max_new_tokens": settings.max_new_tokens,
    }


def write_tokenizer(tokenizer: Tokenizer, seq_len: int, folder: Path) -> None:
    names = tokenizer.conventions
    backend = tokenizers.Tokenizer.from_str(tokenizer.definition)
    backend.no_padding()
    backend.no_truncation()
    backend.post_processor = None
    if names.prompt_has_bos:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=[names.bos_token, "$A"],
            pair=[names.bos_token, "$A", names.bos_token, "$B"],
            special_tokens=[(names.bos_token, tokenizer.bos_id)],
        )
    backend.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(names.chat_template, encoding="utf-8")
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": names.bos_token,
        "eos_token": names.eos_token,
        "pad_token": names.pad_token,
        "model_max_length": seq_len,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    write_json(folder / "tokenizer_config.json", settings)


def write_adapter(stored: StoredModel, folder: Path) -> None:
    checkpoint = stored.checkpoint
    if checkpoint is None or (lora := checkpoint.config.lora) is None:
        raise UserError("This model has no LoRA adapters. Use --format transformers.")
    adapters = {
        f"base_model.model.{transformers_name(name)}": value for name, value in checkpoint.read_adapters().items()
    }
    folder.mkdir()
    save_file(adapters, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": checkpoint.config.training.init_from,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "target_modules": lora.targets,
    }
    write_json(folder / "adapter_config.json", settings)
    write_tokenizer(stored.tokenizer, stored.shape.seq_len, folder)


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
