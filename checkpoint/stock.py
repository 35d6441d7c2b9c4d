"""Tells whether the code in `model/` still computes a stock Qwen3 or Llama, even where transformers is not installed.

It compares a small model with logits that transformers has computed. tests/interop/test_stock.py computes them again.
"""

import math

import torch

from checkpoint.probe import fill_with_noise, probe_logits, relative_difference
from config import ModelConfig
from model import build_model

SMALL_SHAPE = {"d_model": 32, "n_layers": 8, "q_head": 4, "kv_head": 2, "head_dim": 8, "d_ff": 48}
SMALL_SETTINGS = SMALL_SHAPE | {"rope_theta": 500.0, "norm_eps": 0.01}
SMALL_VOCABULARY = 64
POSITIONS = [2**power - 1 for power in range(2, 13)]
LOGITS = {  # the first one at each position, by (qk_norm, tie_embeddings)
    (True, True): [-5.279, -0.494, 12.981, -40.266, 31.892, 19.091, -31.281, 21.693, -6.76, 11.716, 9.087],
    (True, False): [-12.145, 24.009, 0.07, -9.704, 37.166, 48.127, -2.649, 62.13, 40.948, 68.498, 33.938],
    (False, True): [24.01, 30.745, 22.233, -31.944, 38.391, 18.974, -16.699, 15.451, -13.735, 3.869, 23.209],
    (False, False): [0.924, 23.371, 31.254, -36.549, 59.505, 29.207, 1.807, 54.188, 43.454, 65.8, 37.322],
}


def stock_names(config: ModelConfig) -> set[str]:
    """Return our names for the tensors of the stock model that has these settings."""
    parts = ["attention_norm", "feed_forward_norm"]
    parts += [f"attention.{kind}_proj" for kind in "qkvo"]
    parts += [f"feed_forward.{kind}_proj" for kind in ("gate", "up", "down")]
    if config.qk_norm:
        parts += ["attention.q_norm", "attention.k_norm"]
    modules = ["embedding", "norm"] if config.tie_embeddings else ["embedding", "norm", "head"]
    modules += [f"blocks.{index}.{part}" for index in range(config.n_layers) for part in parts]
    return {f"{module}.weight" for module in modules}


def difference_from_stock(config: ModelConfig) -> float:
    """Return how far the logits are from stock under these settings. Tensors beyond the stock ones keep their start."""
    small = config.model_copy(update=SMALL_SETTINGS)
    positions = [position for position in POSITIONS if position < 2 * max(config.seq_len, 4) - 1]  # the whole context
    try:
        with torch.random.fork_rng(devices=[]):
            model = build_model(small, SMALL_VOCABULARY)
        fill_with_noise(model, stock_names(small))
        logits = probe_logits(model, positions, SMALL_VOCABULARY)[:, 0]
    except Exception:  # an edited model may fail in any way, and the stock one does not
        return math.inf
    expected = LOGITS[config.qk_norm, config.tie_embeddings][: len(positions)]
    return relative_difference(logits, torch.tensor(expected))
