from typing import get_args

import pytest
import torch
from fixtures import lively_model

from config import ModelConfig, UserError, get_config
from config.model import Ingredient
from model import GPT, Block, build_gpt

INGREDIENTS = get_args(Ingredient)
TOKENS = torch.randint(300, (2, 12), generator=torch.Generator().manual_seed(0))


def speedrun(**options):
    model = lively_model(
        variant="speedrun", **{"N": 3, "bigram_rows_per_token": 4, "attention_convolution": True} | options
    )
    if model.bigram_table is not None:  # which has more rows than `lively_model` fills
        model.bigram_table.weight.data.normal_(0, 0.3)
    return model.double()


def reference_logits(model, tokens):
    """One token at a time, from the formulas in docs/recipe.md. Rotary pairs are complex numbers."""
    weights, times = model.state_dict(), range(len(tokens))
    turns = torch.tensor([[1j * time * 128 ** (-pair / 4) for pair in range(4)] for time in times]).exp()

    def norm(x, name):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * weights[f"{name}.weight"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    def convolve(x, name):
        taps = weights[f"{name}.weight"]
        return torch.stack([x[t] + sum(taps[k] * x[t - 1 - k] for k in range(min(3, t))) for t in times])

    def rotary_heads(x, name):
        heads = norm(linear(x, f"{name}_proj").view(len(x), -1, 8), f"{name}_norm")
        return torch.complex(heads[..., :4], heads[..., 4:]) * turns[:, None]

    ids = [0] + [token + 1 for token in tokens]
    rows = [(ids[t + 1] * 1_327_217_885 + ids[t] * 889_516_853) % (2**31 - 1) % 1200 for t in times]
    x = weights["embedding.weight"][tokens]
    for block, columns in (("blocks.0", slice(16, 32)), ("blocks.1", None), ("blocks.2", slice(0, 16))):
        x = x + weights[f"{block}.bigram_weight"] * weights["bigram_table.weight"][rows]
        normed = convolve(norm(x, f"{block}.attention_norm"), f"{block}.attention_convolution")
        queries, keys = (rotary_heads(normed, f"{block}.attention.{kind}") for kind in "qk")
        values = linear(normed, f"{block}.attention.v_proj")
        if columns:
            values = values + weights["value_embeddings.weight"][tokens, columns]
        gates, heads = 2 * linear(normed, f"{block}.attention.gate.linear").sigmoid(), []
        for t in times:
            for head in range(4):
                scores = (keys[: t + 1, head // 2].conj() @ queries[t, head]).real / 8**0.5
                heads.append(gates[t, head] * scores.softmax(0) @ values.view(-1, 2, 8)[: t + 1, head // 2])
        x = x + linear(torch.stack(heads).view(len(x), 32), f"{block}.attention.o_proj")
        normed = convolve(norm(x, f"{block}.feed_forward_norm"), f"{block}.feed_forward_convolution")
        gate, up = (linear(normed, f"{block}.feed_forward.{kind}_proj") for kind in ("gate", "up"))
        x = x + linear(gate * gate.sigmoid() * up, f"{block}.feed_forward.down_proj")
    return linear(norm(x, "norm"), "head")[:, :300]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)  # rotary angles are in fp32


def test_the_model_that_releases_stored_matches_its_formulas():
    model = speedrun(leave_out=["pointer", "bigram_signs"], bigram_rows_per_token=4, attention_convolution=True)
    assert_close(model(TOKENS)[1], reference_logits(model, TOKENS[1].tolist()))


@pytest.mark.parametrize("pieces", [[1] * 12, [2, 1, 5, 4], [9, 3]])
def test_the_cache_changes_nothing(pieces):
    model = speedrun()
    cache = model.new_cache(12)
    with torch.no_grad():
        hidden = [model.project(model.decode(piece, None, cache)) for piece in TOKENS.split(pieces, dim=1)]
    assert_close(torch.cat(hidden, dim=1), model(TOKENS))


@pytest.mark.parametrize("cached", [False, True])
def test_nothing_reaches_across_documents(cached):
    model, lengths = speedrun(), ([4, 1, 2, 5], [1, 1, 1, 9])  # the second is how a prompt is padded on the left
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in lengths])
    cache, pieces = (model.new_cache(12), [5, 1, 1, 5]) if cached else (None, [12])
    with torch.no_grad():
        inputs = zip(TOKENS.split(pieces, dim=1), positions.split(pieces, dim=1), strict=True)
        packed = torch.cat([model.project(model.decode(*piece, cache)) for piece in inputs], dim=1)
    for row, tokens in enumerate(TOKENS):
        alone = [model(document[None])[0] for document in tokens.split(lengths[row])]
        assert_close(packed[row], torch.cat(alone))


def test_without_its_additions_it_is_the_standard_model():
    standard, bare = lively_model(N=3).double(), speedrun(leave_out=INGREDIENTS)
    bare.load_state_dict(standard.state_dict())
    assert torch.equal(bare(TOKENS), standard(TOKENS))


@pytest.mark.parametrize("ingredient", INGREDIENTS)
def test_each_addition_can_be_left_out_and_the_rest_still_train(ingredient):
    model = speedrun(leave_out=[ingredient])
    model.train().recompute_blocks = True
    model(TOKENS).square().mean().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())
    sizes = [sum(parameter.numel() for parameter in each.parameters()) for each in (speedrun(), model)]
    expected = {"convolutions": 3 * 2 * 3 * 32, "value_embeddings": 300 * 2 * 16}
    expected |= {"bigram_table": 4 * 300 * 32 + 3, "attention_gate": 3 * 4 * 32}
    expected |= {"bigram_signs": 0, "pointer": 2 * 64 * 32 + 2 * 64 + 32}
    assert sizes[0] - sizes[1] == expected[ingredient]


def test_it_compiles_without_a_break():
    model = speedrun().train()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    positions = torch.arange(12).expand(2, 12) % 5
    assert_close(compiled(TOKENS, positions), model(TOKENS, positions))


def test_settings_that_would_be_ignored_are_refused():
    with pytest.raises(UserError, match="only to model.variant=speedrun"):
        build_gpt(300, 32, leave_out=["bigram_table"])
    with pytest.raises(ValueError, match="build_model"):
        GPT(ModelConfig(variant="speedrun"), 300)


def test_the_preset_is_the_reference_run_but_for_the_variant():
    assert get_config("speedrun") == get_config("openweb", ["model.variant=speedrun", "run_dir=runs/speedrun"])


def test_a_forks_other_kind_of_layer_stays_in_the_block(monkeypatch):
    class Mean(torch.nn.Module):
        def forward(self, x, rotation, mask, cache):
            return x.cumsum(dim=1) / torch.arange(1, 13)[:, None]

    def construct(self, config, index=0, original=Block.__init__):
        original(self, config, index)
        self.attention = Mean() if index == 0 else self.attention

    monkeypatch.setattr(Block, "__init__", construct)
    model = speedrun()
    assert [type(block.attention).__name__ for block in model.blocks] == ["Mean"] + ["SpeedrunAttention"] * 2
    assert model(TOKENS).isfinite().all()
