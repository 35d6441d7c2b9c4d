"""Any causal language model of transformers, as a `LanguageModel`."""

import copy
import inspect
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from config import ModelConfig, UserError, import_extra
from model import LanguageModel

ARCHITECTURE_FILE = "transformers.json"  # in a checkpoint


class TransformersModel(LanguageModel):
    """A model that our decoder cannot compute. It has random weights until a `StoredModel` fills it.

    `architecture` is the content of its `config.json`. Of `config`, only `seq_len` and `rope_theta` take effect.
    """

    def __init__(self, config: ModelConfig, architecture: dict[str, Any]) -> None:
        super().__init__()
        transformers = import_extra("transformers", f"A {architecture['model_type']} model")
        theirs = transformers.CONFIG_MAPPING[architecture["model_type"]].from_dict(copy.deepcopy(architecture))
        self.config, self.architecture, self.vocab_size = config, architecture, theirs.get_text_config().vocab_size
        self.max_length = _apply_context(config, theirs.get_text_config())
        self._check_length(config.seq_len)
        self.network = transformers.AutoModelForCausalLM.from_config(
            theirs, dtype=torch.float32, trust_remote_code=False
        )
        self.has_plain_head = self.network.device.type == "meta" or _inspect(self.network)
        # transformers has renamed this argument during version 5.
        arguments = inspect.signature(self.network.forward).parameters
        self._cache_name = "cache" if "cache" in arguments else "past_key_values"
        self._recomputes = False
        self.register_state_dict_post_hook(_drop_tied_tensors)

    @property  # type: ignore[override]
    def recompute_blocks(self) -> bool:
        """Whether activation checkpointing is on."""
        return self._recomputes

    @recompute_blocks.setter
    def recompute_blocks(self, enabled: bool) -> None:
        if enabled and not self.network.supports_gradient_checkpointing:
            raise UserError("This model does not support runtime.activation_checkpointing. Turn it off.")
        if enabled:
            enable = getattr(self.network, "activation_checkpointing_enable", None)  # the newer of its two names
            (enable or self.network.gradient_checkpointing_enable)({"use_reentrant": False})
            self._recomputes = True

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
        """An empty cache. `decode` gives it an entry for each sequence: its tokens, and transformers' own cache."""
        return []

    def select_cache(self, cache: list[Any], rows: list[int]) -> list[Any]:
        """The entries of these sequences. transformers changes an entry in place, so no two may share one."""
        repeats = len(set(rows)) < len(rows)
        return [copy.deepcopy(cache[row]) if repeats else cache[row] for row in rows]

    def _decode_with_cache(self, tokens: Tensor, positions: Tensor | None, cache: list[Any]) -> Tensor:
        """One sequence at a time, without the padding on its left."""
        if not cache:
            cache += [(tokens[:1, :0], None)] * len(tokens)
        outputs = []
        for row, (before, past) in enumerate(cache):
            count = tokens.size(1) if positions is None else min(tokens.size(1), int(positions[row, -1]) + 1)
            new = tokens[row : row + 1, -count:]
            whole = torch.cat((before, new), dim=1)
            # A model that returns no cache reads the whole text again.
            output, past = self._run(whole if past is None else new, past, use_cache=True)
            cache[row] = (whole, past)
            outputs.append(nn.functional.pad(output[:, -count:], (0, 0, tokens.size(1) - count, 0)))
        return torch.cat(outputs)

    def _run(self, tokens: Tensor, past: Any = None, use_cache: bool = False) -> tuple[Tensor, Any]:
        self._check_length(tokens.size(1))
        arguments = {"input_ids": tokens, "use_cache": use_cache} | ({} if past is None else {self._cache_name: past})
        if past is None:  # without a mask, transformers takes an end-of-text token for padding, and warns
            arguments["attention_mask"] = torch.ones_like(tokens)
        result = (self.network.base_model if self.has_plain_head else self.network)(**arguments)
        return result.last_hidden_state if self.has_plain_head else result.logits, result.get(self._cache_name)

    def _check_length(self, length: int) -> None:
        if self.max_length and length > self.max_length:
            raise UserError(f"This model has only {self.max_length:,} positions. Lower model.seq_len to that.")


def rotary_settings(theirs: Any) -> dict[str, Any] | None:
    """The rotary settings in a transformers config, if the whole model has one `rope_theta`."""
    settings = getattr(theirs, "rope_parameters", None)
    return settings if settings and "rope_theta" in settings else None


def _apply_context(config: ModelConfig, theirs: Any) -> int | None:
    """Give a rotary model our context and base. Returns the most positions that any other model has."""
    limit = getattr(theirs, "max_position_embeddings", None)
    if rotary := rotary_settings(theirs):
        rotary["rope_theta"] = config.rotary_base
        theirs.max_position_embeddings = max(limit or 0, config.seq_len)
        return None
    return limit


@torch.no_grad()
def _inspect(network: Any) -> bool:
    """Refuse a model that sees later tokens. Returns whether its logits are just its head's output, with no cap."""
    tokens = torch.tensor([[5, 6, 7, 8], [5, 6, 7, 9]])
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "use_cache": False}
    logits = network.eval()(**inputs).logits  # (2, 4, vocab_size)
    if (logits[0, :3] - logits[1, :3]).abs().max() > 1e-5 * logits.abs().max():
        raise UserError(f"This {network.config.model_type} model is not causal: each token sees those after it.")
    hidden, head = network.base_model(**inputs).get("last_hidden_state"), network.get_output_embeddings()
    fits = hidden is not None and isinstance(head, nn.Linear) and hidden.size(-1) == head.in_features
    return fits and torch.equal(head(hidden), logits)


def _drop_tied_tensors(model: nn.Module, state: dict[str, Tensor], prefix: str, metadata: Any) -> None:
    """A tensor with two names, as a tied head has, is stored under the first."""
    for named in (model.named_parameters, model.named_buffers):
        for name in dict(named(remove_duplicate=False)).keys() - dict(named()).keys():
            state.pop(prefix + name, None)
