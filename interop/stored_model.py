"""A model on disk, in whatever format, whose weights have not been read yet."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from checkpoint import Checkpoint
from config import GenerationConfig, ModelConfig, UserError
from model import GPT
from tokenizer import Tokenizer


@dataclass(frozen=True)
class StoredModel:
    shape: ModelConfig
    vocab_size: int  # an imported model may have more rows than its tokenizer has entries
    tokenizer: Tokenizer
    generation: GenerationConfig
    load_weights: Callable[[Mapping[str, Tensor]], None]  # fills tensors that are named as in `GPT`
    checkpoint: Checkpoint | None = None

    def build(self, device: torch.device | str = "cpu") -> GPT:
        """The model, in evaluation mode."""
        if self.checkpoint and (custom := self.checkpoint.manifest.get("custom_model")):
            raise UserError(
                f"{self.checkpoint.path} was trained with {custom}, which is not the stock decoder. "
                "Build that model in Python, and fill it with open_model(...).load_weights(model.state_dict())."
            )
        with torch.device("meta"):
            model = GPT(self.shape, self.vocab_size)
        self.load_weights(model.to_empty(device=device).state_dict())
        return model.eval()
