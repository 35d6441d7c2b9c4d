"""Opens a run folder, a checkpoint, a transformers folder or a Hub model. The code in a folder is never run."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from checkpoint import Checkpoint, find_checkpoint
from checkpoint.stock import stock_names
from checkpoint.stored_model import StoredModel
from config import GenerationConfig, ModelConfig, UserError, read_json
from config.migration import upgrade_model_settings
from interop.adapters import AdaptedModel
from interop.names import SETTINGS, TABLES, transformers_name
from interop.transformers_model import ARCHITECTURE_FILE, ForeignModel, read_architecture
from model import LanguageModel
from model.gpt import VOCABULARY_MULTIPLE
from tokenizer.bpe import Conventions, Tokenizer, mark_special, read_backend
from tokenizer.templates import PLAIN_TEMPLATE

# Our decoder computes a Qwen3, a Llama or a Mistral only if its config.json has the first of these settings, the
# second are off, and the third are off or have these values.
REQUIRED = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
OFF = ("attention_bias", "mlp_bias", "use_sliding_window", "rope_interleaved", "quantization_config", "auto_map")
EXACT = {"hidden_act": ("silu", "swish"), "rope_type": ("default",), "partial_rotary_factor": (1,)}
DEFAULTS: dict[Any, dict[str, Any]] = {  # what transformers assumes where config.json is silent
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen3": {"max_position_embeddings": 32_768, "num_key_value_heads": 32, "head_dim": 128},
}


def load_model(
    name: str | Path, device: torch.device | str = "cpu", allow_changed_model: bool = False
) -> tuple[LanguageModel, Tokenizer]:
    """Return a model in evaluation mode, and its tokenizer. It is refused if `model/` now computes something else."""
    stored = open_model(name)
    return stored.build(device, allow_changed_model), stored.tokenizer


def open_model(name: str | Path) -> StoredModel:
    """Find a model and read its settings and its tokenizer, but not yet its weights."""
    checkpoint = find_checkpoint(name)
    if checkpoint:
        return open_checkpoint(checkpoint)
    folder = Path(name).expanduser()
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(name)) and not folder.parent.exists():
        from huggingface_hub import snapshot_download

        try:
            folder = Path(snapshot_download(str(name), allow_patterns=["*.json", "model*.safetensors", "*.jinja"]))
        except Exception as error:  # the Hub's errors, and those of its HTTP client, share no base class
            raise UserError(f"{name} is not a folder here, and could not be downloaded from the Hub: {error}") from None
    if not (folder / "config.json").is_file():
        problem = "holds no model" if folder.exists() else "does not exist"
        raise UserError(f"{name} {problem}. Name a run folder, a checkpoint, a transformers folder or a Hub model.")
    try:
        return _open_folder(folder)
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"{folder}: cannot use its setting {first['loc'][0]}: {first['msg']}.") from None


def open_checkpoint(checkpoint: Checkpoint) -> StoredModel:
    """Describe the model of any checkpoint, which may have LoRA adapters or run through transformers."""
    kind = ForeignModel if ARCHITECTURE_FILE in checkpoint.manifest["files"] else AdaptedModel
    return kind.from_checkpoint(checkpoint)


def _open_folder(folder: Path) -> StoredModel:
    config = read_json(folder / "config.json")
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}  # versions of transformers differ here
    config = {"rope_theta": 10_000.0} | DEFAULTS.get(config.get("model_type"), {}) | config
    config |= {"rope_type": rope.get("type")} | {key: value for key, value in rope.items() if value is not None}
    kind: type[StoredModel] = ImportedModel
    if config.get("model_type") == "firstlight":
        shape = ModelConfig(**upgrade_model_settings(config["firstlight"], config.get("firstlight_format", 3)))
    elif _fits_our_decoder(config):
        shape = _our_settings(config)
    else:
        kind = ForeignModel
        theirs = read_architecture(folder).get_text_config()
        config |= theirs.to_dict() | {key: getattr(theirs, key, None) for key in SETTINGS.values()}
        shape = _our_settings(config | (config.get("rope_parameters") or {}))  # which only serve estimates

    generation = _read_optional(folder / "generation_config.json")
    tokenizer = _read_tokenizer(folder, config, generation)
    if tokenizer.vocab_size > config["vocab_size"]:
        raise UserError(f"{folder}: the tokenizer has {tokenizer.vocab_size} entries, which is more than vocab_size.")
    is_chat = tokenizer.conventions.chat_template != PLAIN_TEMPLATE
    if "firstlight_max_tokens" in generation:  # each of our exports has a template, and an older one has no flag
        generation.setdefault("max_new_tokens", generation["firstlight_max_tokens"])
        card = folder / "README.md"
        is_chat = generation.get("firstlight_is_chat", card.exists() and b'"role": "user"' in card.read_bytes())
    keys = ("temperature", "top_k", "top_p", "repetition_penalty", "max_new_tokens")
    sampling = {key: generation[key] for key in keys if generation.get(key)}
    if generation.get("do_sample") is False:
        sampling["temperature"] = 0.0
    settings = GenerationConfig(**sampling, stop=generation.get("stop_strings") or [])
    context = config.get("max_position_embeddings") or shape.seq_len
    probe = config.get("firstlight_probe", {})
    return kind(str(folder), shape, config["vocab_size"], tokenizer, settings, is_chat, context, probe)


def _fits_our_decoder(config: dict[str, Any]) -> bool:
    if config.get("model_type") not in DEFAULTS or not all(key in config for key in REQUIRED):
        return False
    has_window = config["model_type"] == "mistral" and config["sliding_window"]  # the others ignore theirs
    has_other_layers = set(config.get("layer_types") or []) - {"full_attention"}
    differs = any(config.get(key) and config[key] not in EXACT.get(key, ()) for key in (*OFF, *EXACT))
    return not (has_window or has_other_layers or differs)


def _our_settings(config: dict[str, Any]) -> ModelConfig:
    heads = config["num_attention_heads"] or 1
    settings = {"seq_len": 2048, "q_head": heads, "kv_head": heads, "qk_norm": config["model_type"] == "qwen3"}
    for ours, theirs in SETTINGS.items():
        if isinstance(config.get(theirs), int | float) and config[theirs] > 0:
            settings[ours] = config[theirs]
    return ModelConfig(**settings)


def _read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _read_tokenizer(folder: Path, config: dict[str, Any], generation: dict[str, Any]) -> Tokenizer:
    backend = read_backend(folder / "tokenizer.json")
    named = _read_optional(folder / "special_tokens_map.json") | _read_optional(folder / "tokenizer_config.json")

    def tokens_at(ids: int | list[int] | None) -> list[str]:
        return list(filter(None, map(backend.id_to_token, [ids] if isinstance(ids, int) else ids or [])))

    def special(role: str) -> str | None:
        # A stated null stands: Qwen3 has no BOS, although its config.json gives an id.
        token = named.get(f"{role}_token", next(iter(tokens_at(config.get(f"{role}_token_id"))), None))
        return token["content"] if isinstance(token, dict) else token

    eos = special("eos")
    if eos is None:
        raise UserError(f"{folder} names no eos_token, in tokenizer_config.json or in config.json.")
    bos = special("bos") or eos
    template = named.get("chat_template")
    if (folder / "chat_template.jinja").exists():
        template = (folder / "chat_template.jinja").read_text("utf-8")
    elif isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    template = template or PLAIN_TEMPLATE
    stops = set(tokens_at(generation.get("eos_token_id", config.get("eos_token_id"))))
    for token in ("<|im_end|>", "<|eot_id|>", "<|end|>"):  # ends of a turn that some files do not mark as special
        if token in template and backend.token_to_id(token) is not None:
            stops.add(token)
    mark_special(backend, [bos, eos, *stops])
    has_bos = backend.encode("a").ids[:1] == [backend.token_to_id(bos)]
    conventions = Conventions(template, bos, eos, special("pad") or eos, has_bos, sorted(stops - {eos}))
    return Tokenizer(backend.to_str(), conventions)


class ImportedModel(StoredModel):
    """Reads a folder in transformers' format into our decoder. It holds a stock model, or an export of ours."""

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of each stored tensor by our name, with the vocabulary padded as ours is."""
        shapes = {name: tuple(tensor.shape) for name, tensor in self._map_files().items()}
        padded = math.ceil(self.vocab_size / VOCABULARY_MULTIPLE) * VOCABULARY_MULTIPLE
        for name in TABLES & shapes.keys():
            shapes[name] = (padded if shapes[name][0] == self.vocab_size else shapes[name][0], shapes[name][1])
        return shapes

    def read(self, targets: Mapping[str, Tensor]) -> None:
        """Fill the targets. The rows that pad the vocabulary stay zero."""
        tensors = self._map_files()
        for name, target in targets.items():
            (target[: len(tensors[name])] if name in TABLES else target).copy_(tensors[name])

    def _map_files(self) -> dict[str, Tensor]:
        shards = _read_optional(Path(self.name, "model.safetensors.index.json")).get("weight_map", {}).values()
        our_names = {transformers_name(name): name for name in stock_names(self.shape) | TABLES}
        tensors: Any = {}
        try:
            for file in set(shards) or ["model.safetensors"]:
                for name, tensor in load_file(Path(self.name, Path(file).name)).items():
                    if not name.endswith("rotary_emb.inv_freq"):
                        tensors[our_names.get(name, name.removeprefix("model."))] = tensor
        except (OSError, SafetensorError) as error:
            raise UserError(f"Cannot read {self.name}: {error}. Only safetensors load, which run no code.") from None
        if self.shape.tie_embeddings and tensors.keys() >= TABLES and torch.equal(*map(tensors.get, TABLES)):
            del tensors["head.weight"]  # a tied model may store its table twice
        return tensors
