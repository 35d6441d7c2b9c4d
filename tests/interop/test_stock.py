"""The logits by which the stock architecture is known are those of transformers."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from checkpoint import probe, stock
from config import ModelConfig
from interop.names import SETTINGS, transformers_name
from model import Block, build_model


def logits_in_transformers(qk_norm, tied):
    config = ModelConfig(**stock.STOCK_SETTINGS, seq_len=4096, qk_norm=qk_norm, tie_embeddings=tied)
    noise = build_model(config, stock.STOCK_VOCABULARY)
    probe.fill_with_noise(noise, stock.stock_names(config))
    settings = {theirs: getattr(config, ours) for ours, theirs in SETTINGS.items()}
    kind = "qwen3" if qk_norm else "llama"
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings, vocab_size=stock.STOCK_VOCABULARY))
    weights = {transformers_name(name): weight for name, weight in noise.state_dict().items()}
    model.load_state_dict({"lm_head.weight": noise.embedding.weight} | weights)
    with torch.no_grad():
        return 20 * model.eval()(probe.probe_tokens(4096, stock.STOCK_VOCABULARY)).logits[0, stock.STOCK_POSITIONS, 0]


@pytest.mark.parametrize(("qk_norm", "tied"), stock.STOCK_LOGITS)
def test_transformers_gives_the_stock_logits_and_so_do_we(qk_norm, tied, monkeypatch):
    monkeypatch.setattr(probe, "TOLERANCE", probe.TOLERANCE / 10)
    expected = logits_in_transformers(qk_norm, tied)
    assert probe.logits_agree(torch.tensor(stock.STOCK_LOGITS[qk_norm, tied]), expected)
    config = ModelConfig(seq_len=4096 if tied and qk_norm else 100, qk_norm=qk_norm, tie_embeddings=tied)
    assert stock.computes_stock(config, True)


@pytest.mark.parametrize("layer", [None, 8, 19])
def test_an_edit_of_one_deep_layer_is_seen(layer, monkeypatch):
    forward = Block.forward
    monkeypatch.setattr(
        Block, "forward", lambda self, x, *rest: forward(self, x, *rest) + 0.1 * x * (self.index == layer)
    )
    assert stock.computes_stock(ModelConfig(seq_len=64, n_layers=20), True) == (layer is None)
