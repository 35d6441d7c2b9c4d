"""Writes a folder that transformers loads. Our own decoder does not need that library, except to check the result."""

import copy
import json
import re
from pathlib import Path
from typing import Any

import tokenizers
import torch
from safetensors.torch import save_file
from torch import Tensor

from checkpoint import FORMAT_VERSION
from checkpoint.probe import logits_agree, probe_tokens, record_probe
from checkpoint.stored_model import StoredModel
from config import ModelConfig, TrainingConfig, UserError, notice
from interop.model_card import write_model_card
from interop.names import SETTINGS, is_stock, stock_weights
from interop.transformers_model import TransformersModel
from tokenizer import Tokenizer
from tokenizer.chat import ChatEncoder

FLOAT_TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# Other programs hide special tokens, which would run a thought into its answer. So exports store these as ordinary
# added tokens. Our own tokenizer marks them as special again when it reads an export.
VISIBLE_MARKERS = ("<think>", "</think>", "<search_start>", "<search_end>")
WRAPPER = "modeling_firstlight"
AUTO_MAP = {"AutoConfig": f"{WRAPPER}.FirstlightConfig", "AutoModelForCausalLM": f"{WRAPPER}.FirstlightForCausalLM"}
IMPORT = re.compile(r"^([ \t]*from )(?:firstlight\.)?([\w.]+)( import )", re.MULTILINE)


def save_weights(weights: dict[str, Tensor], path: Path, dtype: str) -> None:
    """Write a safetensors file in one of `FLOAT_TYPES`."""
    floats = {name: weight.to(FLOAT_TYPES[dtype]) for name, weight in weights.items() if weight.is_floating_point()}
    save_file(weights | floats, path, {"format": "pt"})


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Write an indented JSON file."""
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def write_transformers(model: Any, stored: StoredModel, folder: Path, dtype: str) -> None:
    """Write the weights, the settings, the tokenizer and a model card."""
    for weight in model.state_dict().values():  # rounded as stored, so that the check can be as strict as in fp32
        if weight.is_floating_point():
            weight.copy_(weight.to(FLOAT_TYPES[dtype]))
    folder.mkdir()
    tokenizer = stored.tokenizer
    stop_ids = sorted(ChatEncoder(tokenizer).stop_ids)
    token_ids = {
        "bos_token_id": tokenizer.bos_id,
        "eos_token_id": stop_ids if len(stop_ids) > 1 else tokenizer.eos_id,
        "pad_token_id": tokenizer.backend.token_to_id(tokenizer.conventions.pad_token),
    }
    if isinstance(model, TransformersModel):
        network = model.network if dtype == "fp32" else copy.deepcopy(model.network).to(FLOAT_TYPES[dtype])
        text = network.config.get_text_config()
        if model.max_length is None and hasattr(text, "max_position_embeddings"):
            text.max_position_embeddings = max(text.max_position_embeddings, stored.trained_context)
        network.save_pretrained(folder)
    else:
        _write_decoder(model, stored, folder, dtype, token_ids)
    settings = stored.generation
    sampling = {"temperature": settings.temperature, "top_k": settings.top_k or 0, "top_p": settings.top_p}
    generation = {  # without stop strings, which would make `generate` demand a tokenizer argument
        "do_sample": settings.temperature > 0,
        **(sampling if settings.temperature > 0 else {}),
        "repetition_penalty": settings.repetition_penalty,
        "firstlight_max_tokens": settings.max_new_tokens,  # as `max_new_tokens`, it would cap lm-eval and vLLM
        "firstlight_is_chat": stored.is_chat,
    }
    write_json(folder / "generation_config.json", generation | token_ids)
    write_tokenizer(tokenizer, stored.trained_context, folder)
    has_source = (folder / f"{WRAPPER}.py").exists()
    write_model_card(stored, has_source, folder)
    _check_in_transformers(model, folder, has_source)


def _write_decoder(model: Any, stored: StoredModel, folder: Path, dtype: str, token_ids: dict[str, Any]) -> None:
    """Write our decoder as a Qwen3 or a Llama, or else with its own source."""
    settings = model.config.resolved()
    if is_stock(model):
        config = stock_config(settings)
        weights = stock_weights(model)
    else:
        _write_source(folder)
        config = {
            "architectures": ["FirstlightForCausalLM"],
            "model_type": "firstlight",
            "auto_map": AUTO_MAP,
            "hidden_size": settings.d_model,
            "num_hidden_layers": settings.n_layers,
            "use_cache": False,
            "firstlight": settings.model_dump(mode="json"),
            "firstlight_format": FORMAT_VERSION,
            # With the probe, Firstlight can load the export into its own code, without running the export's.
            "firstlight_probe": record_probe(model, settings.seq_len, model.vocab_size, TrainingConfig()),
        }
        weights = {name: weight.clone().contiguous() for name, weight in model.state_dict(prefix="model.").items()}
    save_weights(weights, folder / "model.safetensors", dtype)
    config["vocab_size"] = model.vocab_size
    config["max_position_embeddings"] = stored.trained_context
    config["dtype"] = str(FLOAT_TYPES[dtype]).removeprefix("torch.")
    write_json(folder / "config.json", config | token_ids)


def stock_config(settings: ModelConfig) -> dict[str, Any]:
    """Return a stock model's `config.json`. It has every key, since transformers' defaults are silently wrong."""
    if not settings.qk_norm and settings.d_model % settings.q_head:
        raise UserError("transformers' Llama needs model.d_model to be a multiple of model.q_head.")
    return {
        "architectures": ["Qwen3ForCausalLM" if settings.qk_norm else "LlamaForCausalLM"],
        "model_type": "qwen3" if settings.qk_norm else "llama",
        **{theirs: getattr(settings, ours) for ours, theirs in SETTINGS.items()},
        "rope_parameters": {"rope_type": "default", "rope_theta": settings.rope_theta},
        "hidden_act": "silu",
        "attention_bias": False,
    }


def _write_source(folder: Path) -> None:
    """Copy remote_code.py and all of our files that it imports. `model/gpt.py` becomes `model_gpt.py`, and so on."""
    sources: dict[str, str] = {}

    def copy_imported(match: re.Match[str]) -> str:
        path = Path(__file__).parents[1].joinpath(*match[2].split("."))
        file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
        if not file.is_file():  # a library
            return match[0]
        name = match[2].replace(".", "_")
        if name not in sources:
            sources[name] = ""  # so that an import cycle ends here
            sources[name] = IMPORT.sub(copy_imported, file.read_text("utf-8"))
        return f"{match[1]}.{name}{match[3]}"

    wrapper = IMPORT.sub(copy_imported, Path(__file__).with_name("remote_code.py").read_text("utf-8"))
    wrapper += "\n\nif False:  # transformers 4.57 and 5.0 copy only those files that this one names\n"
    wrapper += "".join(f"    from .{name} import *\n" for name in sorted(sources))
    for name, source in (sources | {WRAPPER: wrapper}).items():
        (folder / f"{name}.py").write_text(source, encoding="utf-8")


def write_tokenizer(tokenizer: Tokenizer, context: int, folder: Path) -> None:
    """Write the tokenizer, its settings and its chat template."""
    names = tokenizer.conventions
    content = json.loads(tokenizer.definition) | dict.fromkeys(("padding", "truncation", "post_processor"))
    for token in content["added_tokens"]:
        token["special"] = token["special"] and token["content"] not in VISIBLE_MARKERS
    backend = tokenizers.Tokenizer.from_str(json.dumps(content))
    if names.prompt_has_bos:
        bos = names.bos_token
        processor = tokenizers.processors.TemplateProcessing
        backend.post_processor = processor([bos, "$A"], [bos, "$A", bos, "$B"], [(bos, tokenizer.bos_id)])
    (folder / "tokenizer.json").write_text(backend.to_str(pretty=True), encoding="utf-8")
    (folder / "chat_template.jinja").write_text(names.chat_template, encoding="utf-8")
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": names.bos_token,
        "eos_token": names.eos_token,
        "pad_token": names.pad_token,
        "model_max_length": context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    write_json(folder / "tokenizer_config.json", settings)


@torch.no_grad()
def _check_in_transformers(model: Any, folder: Path, has_source: bool) -> None:
    """Refuse an export that gives other logits. The only code that this runs from the folder is our own."""
    try:
        from transformers import AutoModelForCausalLM
    except ImportError:
        return
    tokens = probe_tokens(min(256, model.config.seq_len), model.vocab_size)
    try:
        with torch.random.fork_rng(devices=[]):
            theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, trust_remote_code=has_source)
            logits = theirs(tokens).logits
    except Exception as error:  # a fork's source may fail in any way
        raise UserError(f"Nothing was exported, because transformers cannot run the result: {error!r}") from error
    if not logits_agree(logits, model(tokens)):
        raise UserError("Nothing was exported: in transformers the logits differ from ours.")
    notice("Checked: transformers gives our logits for this export.")
