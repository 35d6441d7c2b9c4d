"""Stored models that only transformers can compute. Their settings and safetensors are read, but none of their code."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import nn

from checkpoint.stored_model import ModelArgument
from config import ModelConfig, UserError, read_json
from interop.adapters import AdaptedModel
from interop.transformers_model import ARCHITECTURE_FILE, TransformersModel, transformers_config

# These keys could name code or a kernel to download, a pickle to load, or a path on the author's machine.
IGNORED_KEYS = ("auto_map", "_implementation", "_implementation_internal", "transformers_weights", "_name_or_path")
ONLY_SAFETENSORS = "Only safetensors load, since a .bin file can run code."


class ForeignCheckpoint(AdaptedModel):
    """A checkpoint of a `TransformersModel`."""

    def architecture(self) -> dict[str, Any]:
        """Return its settings in transformers."""
        return read_json(self.checkpoint.path / ARCHITECTURE_FILE)

    def construct(self, model_config: ModelConfig, given: ModelArgument = None) -> nn.Module:
        """Return a `TransformersModel` with random weights. Settings that it would ignore are refused."""
        if isinstance(given, TransformersModel):
            return given
        if given is not None or model_config.dropout:
            raise UserError(f"{self.name} runs through transformers, so it takes no other model, and no model.dropout.")
        model = TransformersModel(model_config, self.architecture())
        if model.max_length and model_config.rotary_base != self.shape.rotary_base:
            raise UserError(f"{self.name} has no single rotary base to raise. Leave model.rope_theta out.")
        return model


class ForeignFolder(ForeignCheckpoint):
    """A folder in transformers' format that becomes a `TransformersModel`."""

    def architecture(self) -> dict[str, Any]:
        """Return its settings with every default, so that another version of transformers computes the same."""
        return _without_ignored_keys(json.loads(json.dumps(read_foreign_config(Path(self.name)).to_dict())))

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return no shapes, since only transformers knows how each architecture's files name its tensors."""
        return {}

    def load_into(self, model: Any, strict: bool = True) -> None:
        """Let transformers load the folder, and copy its weights."""
        options = {"use_safetensors": True, "ignore_mismatched_sizes": True, "output_loading_info": True}
        try:
            config = transformers_config(model.architecture)
            network, report = type(model.network).from_pretrained(self.name, config=config, **options)
        except (OSError, SafetensorError) as error:
            raise UserError(f"Cannot read {self.name}: {error} {ONLY_SAFETENSORS}") from None
        unfilled = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
        if unfilled:
            raise UserError(f"{self.name} does not fit its config.json: {min(unfilled)} is missing, or misshapen.")
        weights = network.state_dict(prefix="network.")
        for name, target in model.state_dict().items():
            if ".lora_" not in name:
                target.copy_(weights[name])


def read_foreign_config(folder: Path) -> Any:
    """Return the config of a causal model that transformers has built in, and refuse any other."""
    source = folder / "config.json"
    config = _without_ignored_keys(read_json(source))
    if config.get("quantization_config"):
        raise UserError(f"{source} has a quantization_config. Use the model's unquantised weights.")
    try:
        theirs = transformers_config(config)
    except KeyError as kind:
        raise UserError(f"{source}: transformers has no model_type {kind}, and a folder's code is never run.") from None
    except Exception as error:  # its validators raise errors of many kinds
        raise UserError(f"{source}: {error}") from None
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    if type(theirs) not in MODEL_FOR_CAUSAL_LM_MAPPING or theirs.is_encoder_decoder:
        raise UserError(f"{source}: a {theirs.model_type} model is not a causal language model.")
    return theirs


def _without_ignored_keys(config: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if not key.endswith(IGNORED_KEYS)}
    return {key: _without_ignored_keys(value) if isinstance(value, dict) else value for key, value in kept.items()}
