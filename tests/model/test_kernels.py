"""The fast paths, against float64."""

import pytest
import torch
from fixtures import lively_model

from model.kernels import attention, dropout


def reference_attention(queries, keys, values):
    keys, values = (each.repeat_interleave(queries.size(1) // each.size(1), dim=1) for each in (keys, values))
    weights = (queries @ keys.mT / queries.size(3) ** 0.5).exp().tril()
    return weights / weights.sum(dim=-1, keepdim=True) @ values


def compiled(function, graphs):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)


@pytest.mark.parametrize(("time", "kv_head"), [(256, 2), (300, 1), (3, 4), (1, 2)])
@pytest.mark.parametrize("way", [attention.attend_by_products, attention.attend_by_kernel])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 0.02)])
def test_attention_in_blocks_and_its_gradients(time, kv_head, way, dtype, tolerance):
    torch.manual_seed(0)
    inputs = [
        torch.randn(2, time, heads, 8).to(dtype).transpose(1, 2).requires_grad_() for heads in (4, kv_head, kv_head)
    ]
    exact = [each.detach().double().requires_grad_() for each in inputs]
    result, expected = attention.attend_in_blocks(*inputs, 128, way), reference_attention(*exact)
    upstream = torch.randn_like(result)
    ours = (result, *torch.autograd.grad(result, inputs, upstream))
    for got, wanted in zip(ours, (expected, *torch.autograd.grad(expected, exact, upstream.double())), strict=True):
        assert (got - wanted).norm() <= tolerance * max(wanted.norm(), 1)


@pytest.mark.parametrize(
    ("dtype", "queries", "keys", "masked", "in_blocks"),
    [
        (torch.bfloat16, 32, 32, False, True),
        (torch.float32, 32, 32, False, False),
        (torch.float32, 129, 129, False, True),
        (torch.float32, 129, 129, True, False),
        (torch.bfloat16, 32, 32, True, False),  # as with documents, or a fork's sliding window
        (torch.bfloat16, 1, 32, False, False),
        (torch.bfloat16, 128, 128, False, False),
    ],
)
def test_blocks_are_used_only_where_they_are_right_and_small(dtype, queries, keys, masked, in_blocks):
    inputs = [
        torch.randn(1, 2, time, 8, generator=torch.Generator().manual_seed(0)).to(dtype)
        for time in (queries, keys, keys)
    ]
    mask, graphs = torch.eye(queries, keys, dtype=torch.bool) if masked else None, []
    result = compiled(attention.attend, graphs)(*inputs, mask)
    with torch.no_grad():
        torch.testing.assert_close(result, attention.attend(*inputs, mask), atol=0.03, rtol=0.02)
    assert ("torch.cat" in graphs[0]) == in_blocks
    assert torch.equal(attention.attend(*inputs, mask), result)  # an eager step takes the same path


def test_the_mask_drops_each_place_independently_at_its_rate():
    masks = torch.stack([dropout.keep_mask(torch.tensor(seed), 1001, 0.1) for seed in range(2000)]).double()
    assert masks.mean().item() == pytest.approx(0.9, abs=0.001) and (masks.mean(dim=0) - 0.9).abs().max() < 0.03
    assert (masks.T.corrcoef() - torch.eye(1001)).abs().max() < 0.14  # six standard errors


def test_compiled_dropout_scales_follows_the_seed_and_has_the_masks_gradient():
    x, graphs = torch.rand(4, 50, 32, dtype=torch.float64).add(1).requires_grad_(), []
    layer = compiled(dropout.Dropout(0.25), graphs)
    results = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(layer(x))
    kept = results[0] != 0
    assert "keep_mask" in graphs[0] and kept.double().mean().item() == pytest.approx(0.75, abs=0.02)
    torch.testing.assert_close(results[0], x * kept / 0.75)
    torch.testing.assert_close(torch.autograd.grad(results[0].sum(), x)[0], kept.double() / 0.75)
    assert torch.equal(results[0], results[1]) and not torch.equal(results[0], results[2])
    assert torch.equal(layer.eval()(x), x)


def test_a_compiled_block_draws_a_mask_for_each_use_and_recomputes_with_the_same():
    gradients = []
    for recompute in (False, True):
        torch.compiler.reset()
        model = lively_model(N=1, dropout=0.3).train()
        model.recompute_blocks = recompute
        model.blocks[0].forward = torch.compile(model.blocks[0].forward, backend="aot_eager")
        with torch.profiler.profile() as profile:
            loss = model(torch.arange(18).view(2, 9)).square().mean()
        assert sum(event.name.endswith("::keep_mask") for event in profile.events()) >= 2
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
