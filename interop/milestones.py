"""Refusing, at the start, a run whose milestones could not be exported."""

from torch import nn

from config import TrainingConfig, UserError, import_extra
from interop.probe import custom_class, is_stock
from interop.to_gguf import split_name
from interop.to_transformers import stock_config
from interop.transformers_model import TransformersModel
from model import GPT
from tokenizer import Tokenizer


def check_exports(training: TrainingConfig, model: nn.Module, tokenizer: Tokenizer | None = None) -> None:
    """The model is without adapters. On the meta device, only the names of its tensors are checked."""
    if not (formats := training.export_milestones):
        return
    if not isinstance(model, TransformersModel) and (name := custom_class(model)):
        if training.allow_changed_model:
            return
        raise UserError(f"training.export_milestones cannot export {name}, which is not part of model/. Move it there.")
    if "gguf" in formats:
        import_extra("gguf", "gguf in training.export_milestones")
        if not (isinstance(model, GPT) and is_stock(model)):
            raise UserError(
                "training.export_milestones has gguf, but this model is not a stock Qwen3 or Llama in our own "
                "decoder, so it cannot go into GGUF. Put transformers there instead."
            )
        if tokenizer:
            split_name(tokenizer)
    if "transformers" in formats and isinstance(model, GPT) and not model.config.qk_norm and is_stock(model):
        stock_config(model.config.resolved())  # which refuses a Llama that transformers does not take
