import pytest
import torch
from fixtures import lively_model, loss_problem, reference_loss

from model import build_gpt, fused_loss, token_losses
from model.kernels import attention as sdpa
from model.kernels import loss as loss_module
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


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("padded", [300, 320])
def test_the_fused_loss_matches_float64(monkeypatch, smoothing, padded):
    monkeypatch.setitem(loss_module.CPU_CHUNK_TOKENS, "eager", 16)
    hidden, head, targets = loss_problem(padded=padded)
    loss = fused_loss(hidden, head, targets, 300, smoothing, scale=torch.tensor(7.0))  # not the true scale
    expected, gradients = reference_loss(hidden, head, targets, 300, smoothing)
    torch.testing.assert_close(loss, expected.float())
    torch.testing.assert_close(torch.autograd.grad(loss, (hidden, head)), gradients)
    unsmoothed = reference_loss(hidden, head, targets, 300)[0].float()
    torch.testing.assert_close(token_losses(hidden, head, targets, 300).sum(), unsmoothed)


def test_the_loss_scale_comes_before_the_rounding_to_fp16():
    hidden, head, targets = loss_problem(rows=8, vocab_size=20_000, padded=20_000)
    unseen = ~torch.isin(torch.arange(20_000), targets)  # these rows' gradients are made of tiny probabilities alone

    def error(told):
        with torch.autocast("cpu", torch.float16):
            loss = fused_loss(hidden, head, targets, 20_000, scale=torch.tensor(told))
        got, wanted = (
            torch.autograd.grad(loss * 1024, head)[0] / 1024,
            reference_loss(hidden, head, targets, 20_000)[1][1],
        )
        return (got - wanted)[unseen].norm() / wanted[unseen].norm()

    assert error(1024.0) < 0.003 < error(1 / 1024)


def test_the_full_logits_never_exist():
    hidden, head, targets = loss_problem(rows=8192)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        fused_loss(hidden, head, targets, 300, 0.1).backward()
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= 8192 * 320 * 4 / 8
