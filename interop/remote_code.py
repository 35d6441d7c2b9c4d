"""Wraps a Firstlight decoder for transformers. An export of a model that is not stock holds a copy of this file."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from config.model import ModelConfig
from model.variants import build_model


class FirstlightConfig(PretrainedConfig):
    """In `config.json`, the key `firstlight` holds the `model` settings of the run."""

    model_type = "firstlight"


class FirstlightForCausalLM(PreTrainedModel, GenerationMixin):
    """Gives the decoder the interface of transformers, without a key-value cache."""

    config_class = FirstlightConfig
    base_model_prefix = "model"

    def __init__(self, config: FirstlightConfig) -> None:
        super().__init__(config)
        # Not on the meta device, as transformers would have it: only the constructor knows the unstored buffers.
        with torch.device("cpu"):
            self.model = build_model(ModelConfig.model_validate(config.firstlight), config.vocab_size)
        stored = self.model.state_dict().keys()
        self._unstored = {name: buffer.clone() for name, buffer in self.model.named_buffers() if name not in stored}
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """transformers calls this for each module after loading, which has emptied the buffers that are not stored."""
        for name, value in self._unstored.items():
            if self.model.get_submodule(name.rpartition(".")[0]) is module:
                self.model.get_buffer(name).copy_(value)

    def get_input_embeddings(self) -> nn.Module:
        """Return the embedding table."""
        return self.model.embedding

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None, **unused: Any
    ) -> CausalLMOutputWithPast:
        """input_ids (batch, time) -> logits (batch, time, vocab_size), and with `labels` the loss."""
        positions = None
        if attention_mask is not None and not attention_mask[:, 0].all():
            positions = (attention_mask.cumsum(dim=1) - 1).clamp(min=0)  # no token sees a pad at position 0
        logits = self.model.project(self.model.decode(input_ids, positions))
        loss = None
        if labels is not None:
            loss = nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())
        return CausalLMOutputWithPast(loss=loss, logits=logits)

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **unused: Any
    ) -> dict[str, Any]:
        """Give every step the whole text."""
        return {"input_ids": input_ids, "attention_mask": attention_mask}
