import copy

import torch
from fixtures import lively_model

from model import GPT, Block, build_gpt
from model.interface import training_only, training_only_names
from model.kernels import attention as sdpa
from model.rotary import rotation_at

TOKENS = torch.randint(300, (2, 9), generator=torch.Generator().manual_seed(0))


def test_the_interface_and_a_uniform_start():
    model = build_gpt(300, 16, 32, 2, 4, 2, 64, 0.0)
    logits = model(TOKENS)
    assert logits.shape == (2, 9, 300) and len(model.head_weight) == 320
    assert logits.abs().max() < 0.05


def test_later_tokens_change_nothing_before_them():
    model, changed = lively_model(), TOKENS.clone()
    changed[:, 5] += 1
    assert torch.equal(model(TOKENS)[:, :5], model(changed)[:, :5])
    assert not torch.allclose(model(TOKENS)[:, 6], model(changed)[:, 6])


def test_the_cache_gives_the_same_logits_and_is_sized_by_key_heads():
    model = lively_model()
    cache = model.new_cache(9)
    pieces = [model.project(model.decode(piece, cache=cache)) for piece in TOKENS.split([5, 3, 1], dim=1)]
    torch.testing.assert_close(torch.cat(pieces, dim=1), model(TOKENS), atol=1e-4, rtol=0)
    assert cache[0].keys.shape == (2, 2, 9, 8)


def test_packed_documents_equal_the_same_documents_alone():
    model = lively_model()
    packed = model(TOKENS, torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]] * 2))
    torch.testing.assert_close(packed, torch.cat([model(TOKENS[:, :4]), model(TOKENS[:, 4:])], 1), atol=1e-4, rtol=0)


def test_expanded_keys_equal_grouped_ones(monkeypatch):
    grouped = lively_model()(TOKENS)
    monkeypatch.setattr(sdpa, "kernel_takes_groups", lambda *_: False)
    torch.testing.assert_close(lively_model()(TOKENS), grouped)


def test_rotary_angles_survive_half_precision():
    positions, seen = torch.tensor([[256, 257, 4094, 4095]]), []
    model = lively_model(rope_theta=10_000.0).to(torch.bfloat16)
    model.blocks[0].register_forward_pre_hook(lambda _, arguments: seen.append(arguments[1]))
    with torch.autocast("cpu", torch.bfloat16):
        model(TOKENS[:1, :4], positions)
        seen.append(rotation_at(positions, 8, 10_000.0))
    angles = positions.double()[..., None, None] / 10_000 ** (torch.arange(4).double() / 4)
    angles = torch.stack((-angles, angles), dim=-2)
    for cos, sin in seen:
        torch.testing.assert_close((cos.double(), sin.double()), (angles.cos(), angles.sin()), atol=1e-4, rtol=0)


def test_activation_checkpointing_recomputes_and_changes_no_gradient():
    gradients, calls = [], []
    for recompute in (False, True):
        model = lively_model(dropout=0.3).train()
        model.recompute_blocks = recompute
        model.blocks[0].attention.register_forward_hook(lambda *_, recompute=recompute: calls.append(recompute))
        model(TOKENS).square().mean().backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
    assert calls == [False, True, True]


class Recurrent(Block):
    """The first layer keeps a running sum in `cache.state`, and stores no keys."""

    def forward(self, x, rotation, mask, cache):
        if self.index:
            return super().forward(x, rotation, mask, cache)
        sums = x.cumsum(dim=1) + (cache.state.get("sum", 0) if cache else 0)
        if cache:
            cache.state["sum"] = sums[:, -1:]
        return sums


def test_the_cache_knows_its_position_when_the_first_layer_is_recurrent():
    lively = lively_model()
    model = GPT(lively.config, 300, Recurrent).eval()
    model.load_state_dict(lively.state_dict())
    cache = model.new_cache(9)
    pieces = [model.project(model.decode(piece, cache=cache)) for piece in TOKENS.split([5, 3, 1], dim=1)]
    torch.testing.assert_close(torch.cat(pieces, dim=1), model(TOKENS), atol=1e-4, rtol=0)


def test_a_block_knows_its_layer_even_if_its_constructor_takes_only_the_settings():
    class Released(Block):
        def __init__(self, config):
            super().__init__(config)

    for block in (Block, Released):
        assert [each.index for each in GPT(lively_model(N=3).config, 300, block).blocks] == [0, 1, 2]


def test_a_module_can_be_marked_as_used_in_training_only():
    model = lively_model()
    assert not training_only_names(model)
    model.blocks[1].extra = training_only(torch.nn.Linear(2, 2))
    assert training_only_names(copy.deepcopy(model)) == {"blocks.1.extra.weight", "blocks.1.extra.bias"}
