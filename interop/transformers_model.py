"""Any causal language model that transformers has built in, as a `LanguageModel` and as a `StoredModel`."""

import copy
import inspect
import json
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from config import ModelConfig, UserError, import_extra, read_json
from interop.adapters import AdaptedModel
from model import LanguageModel
from model.variants import ModelArgument

ARCHITECTURE_FILE = "transformers.json"  # in a checkpoint
ATTENTION_CACHES = {"DynamicLayer", "DynamicSlidingWindowLayer"}
# These keys could name code or a kernel to download, a pickle to load, or a path on the author's machine.
IGNORED_KEYS = ("auto_map", "_implementation", "_implementation_internal", "transformers_weights", "_name_or_path")


class TransformersModel(LanguageModel):
    """Runs a model that our decoder cannot compute. Of `config`, only `seq_len` and `rope_theta` take effect."""

    lengths_vary = True
    needs_probe = False  # no edit of model/ changes what it computes

    def __init__(self, config: ModelConfig, architecture: dict[str, Any]) -> None:
        super().__init__()
        transformers = import_extra("transformers", f"This {architecture['model_type']} model")
        self.architecture = _without_ignored_keys(architecture)
        theirs = transformers.CONFIG_MAPPING[architecture["model_type"]].from_dict(copy.deepcopy(self.architecture))
        text = theirs.get_text_config()
        self.config = config
        self.vocab_size = text.vocab_size
        self.max_length = getattr(text, "max_position_embeddings", None)
        if "rope_theta" in (getattr(text, "rope_parameters", None) or {}):
            text.rope_parameters["rope_theta"] = config.rotary_base
            text.max_position_embeddings = max(self.max_length or 0, config.seq_len)
            self.max_length = None
        self._check_length(config.seq_len)
        build = transformers.AutoModelForCausalLM.from_config
        self.network = build(theirs, dtype=torch.float32, trust_remote_code=False)
        self.has_plain_head = self.network.device.type == "meta" or _has_plain_head(self.network)
        if not config.tie_embeddings:
            self.network.get_output_embeddings().optimizer_role = "head"
        arguments = inspect.signature(self.network.forward).parameters
        self._cache_name = "cache" if "cache" in arguments else "past_key_values"  # renamed during version 5
        self._blocks_not_recomputed: list[nn.Module] = []
        for module in self.modules():
            if isinstance(module, nn.ModuleList) and len(module) == config.n_layers:
                self._blocks_not_recomputed += module
        self.register_state_dict_post_hook(_drop_tied_tensors)

    def checkpoint_files(self) -> dict[str, str]:
        """Store the settings of transformers, so that a checkpoint does not need its base model."""
        return {ARCHITECTURE_FILE: json.dumps(self.architecture, indent=2)}

    def decode(self, tokens: Tensor, positions: Tensor | None = None, cache: list[Any] | None = None) -> Tensor:
        """tokens (batch, time) -> (batch, time, width): hidden states, or logits if the head is not a plain product.

        Each document runs as a sequence of its own, because not every architecture obeys a mask between documents.
        """
        if cache is not None:
            return self._decode_with_cache(tokens, positions, cache)
        if positions is None:
            return self._run(tokens)[0]
        starts = (positions.flatten() == 0).nonzero()[:, 0]
        documents = tokens.flatten().tensor_split(starts[1:].tolist())
        by_length = defaultdict(list)  # within a factor of two, which bounds the padding
        for index, document in enumerate(documents):
            by_length[len(document).bit_length()].append(index)
        outputs = {}
        for indices in by_length.values():
            padded = pad_sequence([documents[index] for index in indices], batch_first=True)  # after the text: unseen
            for index, output in zip(indices, self._run(padded)[0], strict=True):
                outputs[index] = output[: len(documents[index])]
        return torch.cat([outputs[index] for index in range(len(documents))]).unflatten(0, tokens.shape)

    def project(self, hidden: Tensor) -> Tensor:
        """The output of `decode` (..., width) -> logits (..., vocab_size)"""
        return self.network.get_output_embeddings()(hidden) if self.has_plain_head else hidden

    def new_cache(self, capacity: int) -> list[Any]:
        """Return an empty cache. It gets an entry for each sequence: its tokens, and transformers' own cache."""
        return []

    def select_cache(self, cache: list[Any], rows: list[int]) -> list[Any]:
        """Return the entries of these sequences. transformers changes an entry in place, so no two may share one."""
        return [copy.deepcopy(cache[row]) if rows.count(row) > 1 else cache[row] for row in rows]

    def _decode_with_cache(self, tokens: Tensor, positions: Tensor | None, cache: list[Any]) -> Tensor:
        """Run one sequence at a time, without the padding on its left."""
        if not cache:
            cache += [(tokens[:1, :0], None)] * len(tokens)
        outputs = []
        for row, (before, past) in enumerate(cache):
            count = tokens.size(1) if positions is None else min(tokens.size(1), int(positions[row, -1]) + 1)
            whole = torch.cat((before, tokens[row : row + 1, -count:]), dim=1)
            kinds = {type(layer).__name__ for layer in getattr(past, "layers", [None])}
            if count > 1 and kinds - ATTENTION_CACHES:
                past = None  # the text is read again, since a recurrent layer's cache takes one token at a time
            output, past = self._run(whole if past is None else whole[:, -count:], past, use_cache=True)
            cache[row] = (whole, past)
            outputs.append(nn.functional.pad(output[:, -count:], (0, 0, tokens.size(1) - count, 0)))
        return torch.cat(outputs)

    def _run(self, tokens: Tensor, past: Any = None, use_cache: bool = False) -> tuple[Tensor, Any]:
        self._check_length(tokens.size(1))
        # transformers' own activation checkpointing would be off in evaluation mode, in which GRPO learns.
        while self.recompute_blocks and self._blocks_not_recomputed:
            block = self._blocks_not_recomputed.pop()
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        # Without a mask, transformers takes an end-of-text token for padding, and warns.
        arguments = {"attention_mask": torch.ones_like(tokens)} if past is None else {self._cache_name: past}
        network = self.network.base_model if self.has_plain_head else self.network
        result = network(input_ids=tokens, use_cache=use_cache, **arguments)
        return result.last_hidden_state if self.has_plain_head else result.logits, result.get(self._cache_name)

    def _check_length(self, length: int) -> None:
        if self.max_length and length > self.max_length:
            raise UserError(f"This model has only {self.max_length:,} positions. Lower model.seq_len to that.")


@torch.no_grad()
def _has_plain_head(network: Any) -> bool:
    """Return whether the logits are just the head's output, with no cap. A model that sees later tokens is refused."""
    tokens = torch.tensor([[5, 6, 7, 8], [5, 6, 7, 9]])
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "use_cache": False}
    logits = network.eval()(**inputs).logits  # (2, 4, vocab_size)
    if (logits[0, :3] - logits[1, :3]).abs().max() > 1e-5 * logits.abs().max():
        raise UserError(f"This {network.config.model_type} model is not causal: each token sees those after it.")
    hidden = network.base_model(**inputs).get("last_hidden_state")
    head = network.get_output_embeddings()
    fits = hidden is not None and isinstance(head, nn.Linear) and hidden.size(-1) == head.in_features
    return fits and torch.equal(head(hidden), logits)


def _drop_tied_tensors(model: nn.Module, state: dict[str, Tensor], prefix: str, metadata: Any) -> None:
    """Store a tensor that has two names, as a tied head does, under the first."""
    for named in (model.named_parameters, model.named_buffers):
        for name in dict(named(remove_duplicate=False)).keys() - dict(named()).keys():
            state.pop(prefix + name, None)


class ForeignModel(AdaptedModel):
    """Builds a `TransformersModel`, from a checkpoint or from a folder in transformers' format."""

    def construct(self, model_config: ModelConfig, given: ModelArgument = None) -> nn.Module:
        """Return a `TransformersModel` with random weights. Settings that it would ignore are refused."""
        if isinstance(given, TransformersModel):
            return given
        if given is not None or model_config.dropout:
            raise UserError(f"{self.name} runs through transformers, so it takes no other model, and no model.dropout.")
        if self.checkpoint:
            architecture = read_json(self.checkpoint.path / ARCHITECTURE_FILE)
        else:  # with every default, so that another version of transformers computes the same
            architecture = read_architecture(Path(self.name)).to_dict()
        model = TransformersModel(model_config, architecture)
        if model.max_length and model_config.rotary_base != self.shape.rotary_base:
            raise UserError(f"{self.name} has no single rotary base to raise. Leave model.rope_theta out.")
        return model

    def load_into(self, model: Any, strict: bool = True) -> None:
        """Fill the model. Only transformers knows how the files of each architecture name its tensors."""
        if self.checkpoint:
            super().load_into(model, strict)
            return
        options = {"use_safetensors": True, "ignore_mismatched_sizes": True, "output_loading_info": True}
        try:
            config = read_architecture(Path(self.name))
            network, report = type(model.network).from_pretrained(self.name, config=config, **options)
        except (OSError, SafetensorError) as error:
            raise UserError(f"Cannot read {self.name}: {error} Only safetensors load, which run no code.") from None
        unfilled = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
        if unfilled:
            raise UserError(f"{self.name} does not fit its config.json: {min(unfilled)} is missing, or misshapen.")
        weights = network.state_dict(prefix="network.")
        for name, target in model.state_dict().items():
            if ".lora_" not in name:
                target.copy_(weights[name])


def read_architecture(folder: Path) -> Any:
    """Return the config of a causal model that transformers has built in, and refuse any other."""
    source = folder / "config.json"
    config = _without_ignored_keys(read_json(source))
    kind = config.get("model_type")
    transformers = import_extra("transformers", f"This {kind} model")
    if kind not in transformers.CONFIG_MAPPING:
        raise UserError(f"{source}: transformers does not know the model_type {kind}, and a folder's code is not run.")
    if config.get("quantization_config"):
        raise UserError(f"{source} has a quantization_config. Use the model's unquantised weights.")
    try:
        theirs = transformers.CONFIG_MAPPING[kind].from_dict(config)
    except Exception as error:  # its validators raise errors of many kinds
        raise UserError(f"{source}: {error}") from None
    if type(theirs) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or theirs.is_encoder_decoder:
        raise UserError(f"{source}: a {kind} model is not a causal language model.")
    return theirs


def _without_ignored_keys(config: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if not str(key).endswith(IGNORED_KEYS)}
    return {key: _without_ignored_keys(value) if isinstance(value, dict) else value for key, value in kept.items()}
