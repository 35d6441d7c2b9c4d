"""How our decoder maps to the stock Qwen3 and Llama of transformers."""

from typing import Any

from torch import Tensor

from checkpoint.stock import computes_stock, stock_names
from model import GPT
from model.interface import training_only_names

SETTINGS = {
    "seq_len": "max_position_embeddings",
    "d_model": "hidden_size",
    "n_layers": "num_hidden_layers",
    "q_head": "num_attention_heads",
    "kv_head": "num_key_value_heads",
    "head_dim": "head_dim",
    "d_ff": "intermediate_size",
    "tie_embeddings": "tie_word_embeddings",
    "rope_theta": "rope_theta",
    "norm_eps": "rms_norm_eps",
}
MODULES = {
    "embedding": "embed_tokens",
    "blocks": "layers",
    "attention_norm": "input_layernorm",
    "attention": "self_attn",
    "feed_forward_norm": "post_attention_layernorm",
    "feed_forward": "mlp",
}
TABLES = {"embedding.weight", "head.weight"}  # whose rows we pad


def transformers_name(name: str) -> str:
    """Return what Qwen3 and Llama call one of our tensors."""
    if name.startswith("head."):
        return f"lm_{name}"
    return "model." + ".".join(MODULES.get(part, part) for part in name.split("."))


def is_stock(model: Any) -> bool:
    """Return whether a model is exactly a Qwen3 or a Llama, apart from what only its training uses."""
    used = model.state_dict().keys() - training_only_names(model)
    has_stock_tensors = isinstance(model, GPT) and used == stock_names(model.config)
    return has_stock_tensors and computes_stock(model.config, are_additions_trained=True)


def stock_weights(model: GPT) -> dict[str, Tensor]:
    """Return a stock model's tensors under transformers' names, without the rows that pad the vocabulary."""
    weights = model.state_dict()
    weights |= {name: weights[name][: model.vocab_size] for name in TABLES & weights.keys()}
    return {transformers_name(name): weights[name] for name in sorted(stock_names(model.config))}
