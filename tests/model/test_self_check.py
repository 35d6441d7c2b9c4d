"""Faults that are planted in a model must be refused by name, and sound models must pass."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from config import UserError, get_config
from model import GPT, build_model
from model import block as block_file
from model.self_check import cache_is_exact, check_model
from training import Trainer

SHAPE = {"seq_len": 96, "d_model": 32, "n_layers": 2, "q_head": 4, "kv_head": 2, "d_ff": 64}


def settings(*overrides):
    return get_config({"model": SHAPE, "data": {"train": "text.jsonl"}}, list(overrides))


class Mixer(nn.Module):
    """A feed-forward layer that mixes positions by `mix`, behind a gate that starts at zero."""

    def __init__(self, mix, config):
        super().__init__()
        self.mix, self.gate, self.out = mix, nn.Parameter(torch.zeros(())), nn.Linear(config.d_model, config.d_model)

    def forward(self, x):
        return self.out(x + self.gate * self.mix(self, x))


def from_index(x, index):
    return x[:, index.clamp(max=x.size(1) - 1)]


def times(x):
    return torch.arange(x.size(1))


def past_mean(_, x):
    return x.cumsum(1) / (times(x)[:, None] + 1)


LOOKS_AHEAD = {
    "the next token": lambda _, x: x.roll(-1, 1),
    "faintly": lambda _, x: 2e-3 * x.mean(1, keepdim=True),
    "without a gradient": lambda _, x: x.roll(-1, 1).detach().sign(),
    "within a pair": lambda _, x: from_index(x, times(x) | 1),
    "from the end of a chunk": lambda _, x: from_index(x, times(x) + (times(x) % 64 == 63)),
    "beyond a window": lambda _, x: x.roll(-1, 1) * (times(x) >= 80)[:, None],
    "only in long rows": lambda _, x: x.flip(1) if x.size(1) > 64 else x,
    "only in whole chunks": lambda _, x: x.unflatten(1, (-1, 32)).mean(2).repeat_interleave(32, 1),
    "from the first token": lambda _, x: from_index(x, times(x).clamp(min=1)),
    "by choosing tokens": lambda _, x: x * (x[..., :1] >= x[..., :1].median(1, keepdim=True).values),
    "in training": lambda layer, x: x.roll(-1, 1) if layer.training else x,
    "in evaluation": lambda layer, x: x if layer.training else x.roll(-1, 1),
}


@pytest.mark.parametrize("how", LOOKS_AHEAD)
def test_a_look_ahead_is_refused_with_its_module(how):
    config = settings("model.dropout=0.1")
    model = build_model(config.model, 300)
    model.blocks[1].feed_forward = Mixer(LOOKS_AHEAD[how], config.model)
    with pytest.raises(UserError, match=r"looks ahead.* in blocks\.1\.feed_forward \(Mixer\)"):
        check_model(model, config)
    model.causal = False
    assert "not meant to be causal" in check_model(model, config)


def test_a_large_model_is_checked_at_its_whole_context(monkeypatch):
    monkeypatch.setattr(block_file, "SwiGLU", partial(Mixer, lambda _, x: x.roll(-1, 1) * (times(x) > 900)[:, None]))
    config = settings("model.seq_len=1024", "model.d_model=2048", "model.n_layers=8")
    with torch.device("meta"):
        model = build_model(config.model, 4096)
    with pytest.raises(UserError, match=r"blocks\.0\.feed_forward \(Mixer\), at a length of 1024"):
        check_model(model, config)


def test_state_must_not_cross_documents_that_are_masked(monkeypatch):
    monkeypatch.setattr(block_file, "SwiGLU", partial(Mixer, past_mean))
    model = build_model(settings().model, 300)
    assert check_model(model, settings()) == "causal over 96 tokens"
    for setting in ("data.document_mask=true", "data.format=chat"):
        with pytest.raises(UserError, match=r"packed document.* in blocks\.0\.feed_forward"):
            check_model(model, settings(setting))
    assert not model.cache_is_exact and not cache_is_exact(model)  # the layer keeps nothing in the cache


class Experts(nn.Module):
    """Its shapes, and so its rounding and its dropout, depend on all tokens, and each pass moves its bias."""

    def __init__(self, config):
        super().__init__()
        self.router = nn.Linear(32, 4)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(32, 32), nn.Dropout(0.3)) for _ in range(4))
        self.register_buffer("bias", torch.zeros(4))

    def forward(self, x):
        choice = (self.router(x) + self.bias).argmax(-1)
        if self.training:
            self.bias -= 0.01 * torch.bincount(choice.flatten(), minlength=4)
        output = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            output[choice == index] = expert(x[choice == index])
        return output


@pytest.mark.parametrize("edit", ["standard", "speedrun", "experts"])
def test_a_sound_model_passes_and_is_left_as_it_was(edit, monkeypatch):
    if edit == "experts":
        monkeypatch.setattr(block_file, "SwiGLU", Experts)
    variant = "speedrun" if edit == "speedrun" else "standard"
    config = settings(f"model.variant={variant}", "model.dropout=0.2", "data.document_mask=true")
    model = build_model(config.model, 300).eval()
    before, random = {name: each.clone() for name, each in model.state_dict().items()}, torch.get_rng_state()
    assert check_model(model, config) == "causal over 96 tokens"
    assert model.cache_is_exact and not model.training
    torch.testing.assert_close((dict(model.state_dict()), torch.get_rng_state()), (before, random), rtol=0, atol=0)


class Logits(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, tokens):
        return self.network(tokens).logits


@pytest.mark.parametrize("kind", ["gpt2", "mixtral", "bert"])
def test_models_of_transformers_pass_unless_they_are_encoders(kind):
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 8, "intermediate_size": 32}
    theirs = transformers.AutoConfig.for_model(kind, vocab_size=300, **shape)
    model = Logits(transformers.AutoModelForCausalLM.from_config(theirs))
    if kind == "bert":
        with pytest.raises(UserError, match=r"layer\.0\.attention\.self"):
            check_model(model, settings())
    else:
        assert check_model(model, settings()) == "causal over 96 tokens"


def test_a_trainer_refuses_any_module_that_looks_ahead(configure):
    model = nn.Sequential(nn.Embedding(320, 8), Mixer(LOOKS_AHEAD["in training"], settings("model.d_model=8").model))
    with pytest.raises(UserError, match=r"in 1 \(Mixer\).*training mode"):
        Trainer(configure(), model=model.append(nn.Linear(8, 320)))


def test_an_edit_that_training_would_never_run_is_refused():
    class Capped(GPT):
        def forward(self, tokens, positions=None):
            return F.tanh(super().forward(tokens, positions))

    with pytest.raises(UserError, match="Move your edit to `decode` or `project`"):
        check_model(Capped(settings().model, 300), settings())
