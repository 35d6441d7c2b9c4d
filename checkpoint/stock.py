"""Tells whether the code in `model/` computes a stock Qwen3 or Llama, without needing transformers."""

import torch

from checkpoint.probe import fill_with_noise, logits_agree, probe_logits
from config import ModelConfig
from model import build_model

# The probe of a small stock model, as transformers computes it in tests/interop/test_stock.py.
STOCK_SHAPE = {"d_model": 32, "n_layers": 8, "q_head": 4, "kv_head": 2, "head_dim": 8, "d_ff": 48}
STOCK_SETTINGS = STOCK_SHAPE | {"rope_theta": 500.0, "norm_eps": 0.01}
STOCK_VOCABULARY = 64
STOCK_POSITIONS = [2**power - 1 for power in range(2, 13)]
STOCK_LOGITS = {  # the first one at each position, by (qk_norm, tie_embeddings)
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


@torch.no_grad()
def computes_stock(config: ModelConfig, are_additions_trained: bool) -> bool:
    """Compare narrow models with the stock one, eight layers at a time, and the first eight over the whole context."""
    for depth in [*range(8, config.n_layers, 8), max(config.n_layers, 8)]:
        small = config.model_copy(update=STOCK_SETTINGS | {"n_layers": depth})
        length = max(config.seq_len, 4) if depth == 8 else 128
        positions = [position for position in STOCK_POSITIONS if position + 1 < 2 * length]
        try:
            with torch.random.fork_rng(devices=[]):
                model = build_model(small, STOCK_VOCABULARY)
            blocks = model.blocks
            for parameter in blocks[:-8].parameters():
                parameter.zero_()  # which makes a stock block the identity
            model.blocks = blocks[-8:]  # the noise is seeded by name, so number them from 0
            fill_with_noise(model, model.state_dict() if are_additions_trained else stock_names(small))
            model.blocks = blocks
            logits = probe_logits(model, positions[-1] + 1, STOCK_VOCABULARY, positions)[:, 0]
        except Exception:  # an edited model may fail in any way, and the stock one does not
            return False
        expected = STOCK_LOGITS[config.qk_norm, config.tie_embeddings][: len(positions)]
        if not logits_agree(logits, torch.tensor(expected)):
            return False
    return True
