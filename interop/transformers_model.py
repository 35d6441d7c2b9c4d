"""Any causal language model of transformers, as a `LanguageModel`."""

import copy
import inspect
import json
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from config import ModelConfig, UserError, import_extra
from model import LanguageModel

ARCHITECTURE_FILE = "transformers.json"  # in a checkpoint
ATTENTION_CACHES = {"DynamicLayer", "DynamicSlidingWindowLayer"}


def transformers_config(architecture: dict[str, Any]) -> Any:
    """Turn the content of a `config.json` into the class that transformers has built in for it."""
    transformers = import_extra("transformers", f"This {architecture['model_type']} model")
    return transformers.CONFIG_MAPPING[architecture["model_type"]].from_dict(copy.deepcopy(architecture))


def rotary_base(theirs: Any) -> float | None:
    """Return the `rope_theta` in a config of transformers, if the whole model has one."""
    return (getattr(theirs, "rope_parameters", None) or {}).get("rope_theta")


class TransformersModel(LanguageModel):
    """A model that our decoder cannot compute. Of `config`, only `seq_len` and `rope_theta` take effect."""

    lengths_vary = True
    needs_probe = False  # no edit of model/ changes what it computes

    def __init__(self, config: ModelConfig, architecture: dict[str, Any]) -> None:
        super().__init__()
        theirs = transformers_config(architecture)
        text = theirs.get_text_config()
        self.config = config
        self.architecture = architecture
        self.vocab_size = text.vocab_size
        self.max_length = getattr(text, "max_position_embeddings", None)
        if rotary_base(text):
            text.rope_parameters["rope_theta"] = config.rotary_base
            text.max_position_embeddings = max(self.max_length or 0, config.seq_len)
            self.max_length = None
        self._check_length(config.seq_len)
        from transformers import AutoModelForCausalLM

        self.network = AutoModelForCausalLM.from_config(theirs, dtype=torch.float32, trust_remote_code=False)
        self.has_plain_head = self.network.device.type == "meta" or _has_plain_head(self.network)
        if not config.tie_embeddings:
            self.network.get_output_embeddings().optimizer_role = "head"
        arguments = inspect.signature(self.network.forward).parameters
        self._cache_name = "cache" if "cache" in arguments else "past_key_values"  # renamed during version 5
        self._recomputed: set[nn.Module] = set()
        self.register_state_dict_post_hook(_drop_tied_tensors)

    def checkpoint_files(self) -> dict[str, str]:
        """Store the settings of transformers, so that a checkpoint does not need its base model."""
        return {ARCHITECTURE_FILE: json.dumps(self.architecture, indent=2)}

    @property  # type: ignore[override]
    def recompute_blocks(self) -> bool:
        """Whether activation checkpointing is on. transformers' own would be off in evaluation mode, as under GRPO."""
        return bool(self._recomputed)

    @recompute_blocks.setter
    def recompute_blocks(self, enabled: bool) -> None:
        for layers in self.network.modules():
            if enabled and isinstance(layers, nn.ModuleList) and len(layers) == self.config.n_layers:
                for layer in set(layers) - self._recomputed:
                    layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
                    self._recomputed.add(layer)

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
            if count > 1 and {type(layer).__name__ for layer in getattr(past, "layers", [None])} - ATTENTION_CACHES:
                past = None  # the text is read again, since a recurrent layer's cache takes one token at a time
            output, past = self._run(whole if past is None else whole[:, -count:], past, use_cache=True)
            cache[row] = (whole, past)
            outputs.append(nn.functional.pad(output[:, -count:], (0, 0, tokens.size(1) - count, 0)))
        return torch.cat(outputs)

    def _run(self, tokens: Tensor, past: Any = None, use_cache: bool = False) -> tuple[Tensor, Any]:
        self._check_length(tokens.size(1))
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
