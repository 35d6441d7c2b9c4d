"""Opens a folder in transformers' format. Our own decoder computes the models that it can compute exactly."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from checkpoint import check_shapes
from checkpoint.changed_code import stock_names
from checkpoint.stored_model import StoredModel
from checkpoint.tensors import read_tensors, stored_shapes
from config import GenerationConfig, ModelConfig, UserError, read_json
from config.migration import upgrade_settings
from interop.any_architecture import ONLY_SAFETENSORS, ForeignFolder, read_foreign_config
from interop.names import PADDED_TABLES, SETTINGS, transformers_name
from interop.tokenizer_files import read_optional, read_tokenizer
from interop.transformers_model import rotary_base
from model.variants import build_skeleton
from tokenizer.templates import PLAIN_TEMPLATE

# Our decoder computes a Qwen3, a Llama or a Mistral only if its config.json has the first of these settings, the
# second are off, and the third are off or have these values.
REQUIRED = {"vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"}
REQUIRED |= {"intermediate_size", "max_position_embeddings"}
OFF = ("attention_bias", "mlp_bias", "use_sliding_window", "rope_interleaved", "quantization_config", "auto_map")
EXACT = {"hidden_act": ("silu", "swish"), "rope_type": ("default",), "partial_rotary_factor": (1,)}


def open_transformers(folder: Path) -> StoredModel:
    """Open a stock model, one of our own exports with its source, which is not run, or any other causal model."""
    config = read_json(folder / "config.json")
    generation = read_optional(folder / "generation_config.json")
    try:
        kind, shape, config = _read_shape(folder, config)
        sampling = _read_sampling(generation)
    except ValidationError as error:
        problem = error.errors()[0]
        key = str(problem["loc"][0])
        raise UserError(f"{folder}: this checkout cannot use its {SETTINGS.get(key, key)}: {problem['msg']}.") from None
    tokenizer = read_tokenizer(folder, config, generation)
    if tokenizer.vocab_size > config["vocab_size"]:
        raise UserError(f"{folder}: the tokenizer has {tokenizer.vocab_size} entries, which is more than vocab_size.")
    is_chat = tokenizer.conventions.chat_template != PLAIN_TEMPLATE
    if "firstlight_max_tokens" in generation:  # each of our exports has a template, and an older one has no flag
        card = folder / "README.md"
        is_chat = generation.get("firstlight_is_chat", card.exists() and b'"role": "user"' in card.read_bytes())
    context = max(config.get("max_position_embeddings") or 0, shape.seq_len)
    custom_model = "TransformersModel" if kind is ForeignFolder else None
    probe = config.get("firstlight_probe", {})
    return kind(str(folder), shape, config["vocab_size"], tokenizer, sampling, is_chat, context, probe, custom_model)


def _read_shape(folder: Path, config: dict[str, Any]) -> tuple[type[StoredModel], ModelConfig, dict[str, Any]]:
    """Return the class that reads the folder, our settings for it, and its config with the defaults filled in."""
    kind = config.get("model_type")
    if kind == "firstlight":
        settings = {"model": config["firstlight"], "training": {}, "optimizer": {}}
        return OwnExport, ModelConfig(**upgrade_settings(settings, config.get("firstlight_format", 3))["model"]), config
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}  # versions of transformers differ here
    config = {"rope_theta": 10_000.0, "head_dim": 128 if kind == "qwen3" else None} | config
    config |= {"rope_type": rope.get("type")} | {key: value for key, value in rope.items() if value is not None}
    has_window = kind == "mistral" and config.get("sliding_window", 4096)  # the others store one that they may not use
    has_other_layers = set(config.get("layer_types") or []) - {"full_attention"}
    differs = any(config.get(key) and config[key] not in EXACT.get(key, ()) for key in (*OFF, *EXACT))
    is_known = kind in ("qwen3", "llama", "mistral") and config.keys() >= REQUIRED
    if is_known and not (has_window or has_other_layers or differs):
        return StockFolder, _our_settings(config, qk_norm=kind == "qwen3"), config
    theirs = read_foreign_config(folder).get_text_config()
    nearest = {key: getattr(theirs, key, None) for key in SETTINGS.values()} | {"rope_theta": rotary_base(theirs)}
    return ForeignFolder, _our_settings(nearest, qk_norm=False), config | theirs.to_dict()


def _our_settings(config: dict[str, Any], qk_norm: bool) -> ModelConfig:
    """Translate the settings that have a name in ours. For a `TransformersModel`, they only serve estimates."""
    settings = {ours: config.get(theirs) for ours, theirs in SETTINGS.items()}
    settings = {key: value for key, value in settings.items() if isinstance(value, int | float) and value > 0}
    heads = settings.get("q_head", 1)
    return ModelConfig.model_validate(
        {"seq_len": 2048, "q_head": heads, "kv_head": heads, "qk_norm": qk_norm} | settings
    )


def _read_sampling(generation: dict[str, Any]) -> GenerationConfig:
    keys = ("temperature", "top_k", "top_p", "repetition_penalty", "max_new_tokens")
    given = {"max_new_tokens": generation.get("firstlight_max_tokens")} | generation
    settings = {key: given[key] for key in keys if given.get(key)}
    if generation.get("do_sample") is False:
        settings["temperature"] = 0.0
    return GenerationConfig.model_validate(settings | {"stop": generation.get("stop_strings") or []})


class OwnExport(StoredModel):
    """An export of ours that is not stock. Its tensors have our names, after `model.`."""

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of each stored tensor, by our name."""
        return {name.removeprefix("model."): shape for name, (_, shape) in _list_tensors(Path(self.name)).items()}

    def read(self, targets: Mapping[str, Tensor]) -> None:
        """Fill the targets with the stored tensors."""
        read_tensors(Path(self.name, "model"), {f"model.{name}": target for name, target in targets.items()})


class StockFolder(StoredModel):
    """A Qwen3, a Llama or a Mistral that our decoder computes."""

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shapes that `config.json` implies. `read` compares them with the files."""
        tensors = build_skeleton(self.shape, self.vocab_size).state_dict()
        return {name: tuple(tensors[name].shape) for name in stock_names(self.shape) & tensors.keys()}

    def read(self, targets: Mapping[str, Tensor]) -> None:
        """Fill the targets, and refuse files that do not fit `config.json`."""
        listing = _list_tensors(Path(self.name))

        def read_one(name: str) -> Tensor:
            with safe_open(listing[name][0], "pt") as file:
                return file.get_tensor(name)

        # A tied model may store its table twice. If the two differ, `check_shapes` refuses the second.
        tables = ("lm_head.weight", "model.embed_tokens.weight")
        if self.shape.tie_embeddings and listing.keys() >= set(tables) and torch.equal(*map(read_one, tables)):
            del listing["lm_head.weight"]
        unused = {transformers_name(name) for name in stock_names(self.shape) - targets.keys()}
        wanted = {
            transformers_name(name): (self.vocab_size, target.size(1)) if name in PADDED_TABLES else tuple(target.shape)
            for name, target in targets.items()
        }
        check_shapes(self.name, {name: listing[name][1] for name in listing.keys() - unused}, wanted)
        for name, target in targets.items():
            weight = read_one(transformers_name(name))
            target[: len(weight)] = weight  # the rows that pad the vocabulary stay zero


def _list_tensors(folder: Path) -> dict[str, tuple[Path, tuple[int, ...]]]:
    """Return each tensor's file and shape."""
    files = read_optional(folder / "model.safetensors.index.json").get("weight_map", {}).values()
    listing: dict[str, tuple[Path, tuple[int, ...]]] = {}
    for path in sorted({folder / Path(name).name for name in files or ["model.safetensors"]}):
        try:
            listing |= {name: (path, shape) for name, shape in stored_shapes(path).items()}
        except (OSError, SafetensorError) as error:
            raise UserError(f"Cannot read {path}: {error}. {ONLY_SAFETENSORS}") from None
    return {name: entry for name, entry in listing.items() if not name.endswith("rotary_emb.inv_freq")}
