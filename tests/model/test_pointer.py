"""The pointer head, against its formulas in float64."""

import pytest
import torch
from fixtures import lively_model

from model import IGNORED, Objective
from model.sampled_softmax import draw_sample

TOKENS = torch.randint(6, (2, 12), generator=torch.Generator().manual_seed(0)) * 59  # which repeat, and exceed bf16
TARGETS = TOKENS.roll(-1, 1).masked_fill(torch.arange(12) == 11, IGNORED)
POSITIONS = torch.tensor([[0, 1, 2, 3, 4, 0, 0, 1, 2, 3, 4, 5], [0, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8]])
SCALE = torch.tensor(3.0)


def pointing_model():
    model = lively_model(variant="speedrun")
    model.pointer.query_norm.weight.data *= 5  # so that the votes compete with the sink
    model.bigram_table.weight.data.normal_(0, 0.3)  # which has more rows than `lively_model` fills
    return model


def reference_probabilities(model, positions, sample=None):
    """One position at a time. With a sample, only the target's probability is meaningful."""
    weights = dict(model.named_parameters())
    hidden = model.decode(TOKENS, positions)[..., :32]

    def normed(name):
        x = hidden @ weights[f"pointer.{name}.weight"].T
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * weights[f"pointer.{name}_norm.weight"]

    queries, keys, rows = normed("query"), normed("key"), []
    for row in range(2):
        for time in range(12):
            earlier = range(0 if positions is None else time - positions[row, time], time)
            sink = 8 + weights["pointer.sink.weight"][0] @ hidden[row, time]
            shares = torch.stack([sink] + [queries[row, time] @ keys[row, each] / 8 for each in earlier]).softmax(0)
            odds, counted = (weights["head.weight"][:300] @ hidden[row, time]).exp(), torch.ones(300).double()
            if sample:
                counted = (0 * counted).index_copy(0, sample.entries, sample.log_weights.double().exp())
                counted[TARGETS[row, time]] = 1
            probabilities = shares[0] * odds / (counted @ odds)
            for share, each in zip(shares[1:], earlier, strict=True):
                probabilities = probabilities + share * (torch.arange(300) == TOKENS[row, each + 1])
            rows.append(probabilities)
    return torch.stack(rows).view(2, 12, 300)


def reference_losses(model, positions, sample=None):
    chosen = reference_probabilities(model, positions, sample).gather(2, TARGETS.clamp(min=0)[..., None])[..., 0]
    return -chosen.log() * (TARGETS != IGNORED)


@pytest.mark.parametrize("positions", [None, POSITIONS])
def test_probabilities_follow_the_formulas_and_sum_to_one(positions):
    model, reference = pointing_model(), pointing_model().double()
    expected = reference_probabilities(reference, positions)
    logits = model(TOKENS, positions)
    torch.testing.assert_close(logits.double(), expected.log(), atol=1e-3, rtol=0)
    torch.testing.assert_close(logits.exp().sum(-1), torch.ones(2, 12))
    assert (logits.softmax(-1) - model.project(model.decode(TOKENS, positions)[..., :32]).softmax(-1)).max() > 0.3
    validation = Objective(model)(TOKENS, TARGETS, positions)
    torch.testing.assert_close(validation.double(), reference_losses(reference, positions), atol=1e-3, rtol=0)


@pytest.mark.parametrize("positions", [None, POSITIONS])
@pytest.mark.parametrize("sample", [None, draw_sample(TARGETS, 300, 40, 0, 0)])
def test_the_training_loss_and_its_gradients(positions, sample):
    model, reference = pointing_model(), pointing_model().double()
    loss = Objective(model)(TOKENS, TARGETS, positions, SCALE, sample)
    expected = reference_losses(reference, positions, sample).sum()
    torch.testing.assert_close(loss.double(), expected, rtol=1e-4, atol=0)
    ours = torch.autograd.grad(loss, list(model.parameters()))
    for got, wanted in zip(ours, torch.autograd.grad(expected, list(reference.parameters())), strict=True):
        assert (got - wanted).norm() < 1e-3 * wanted.norm()


def test_it_never_looks_ahead():
    model, changed = pointing_model(), TOKENS.clone()
    changed[:, 7:] += 1
    assert torch.equal(model.decode(TOKENS)[:, :7], model.decode(changed)[:, :7])


@pytest.mark.parametrize("masked", [False, True])
@torch.no_grad()
def test_the_cache_gives_the_same_probabilities_also_after_a_selection(masked):
    model, rows, positions = pointing_model(), [1, 0, 1], POSITIONS if masked else None
    cache, pieces = model.new_cache(12), []
    model.decode(TOKENS[:, :4], positions[:, :4] if masked else None, cache)
    cache = model.select_cache(cache, rows)
    for part in (slice(4, 5), slice(5, 11), slice(11, 12)):
        pieces.append(model.project(model.decode(TOKENS[rows, part], positions[rows, part] if masked else None, cache)))
    expected = reference_probabilities(pointing_model().double(), positions)[rows, 4:].log()
    torch.testing.assert_close(torch.cat(pieces, dim=1).double(), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("sample", [None, draw_sample(TARGETS, 300, 40, 0, 0)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.03), (torch.bfloat16, 0.3)])
def test_half_precision(sample, dtype, tolerance):
    model, reference = pointing_model(), pointing_model().double()
    with torch.autocast("cpu", dtype):
        loss = Objective(model)(TOKENS, TARGETS, POSITIONS, SCALE, sample)
    expected = reference_losses(reference, POSITIONS, sample).sum()
    assert loss.item() == pytest.approx(expected.item(), rel=tolerance / 10)
    got = torch.autograd.grad(loss * SCALE, model.pointer.key.weight)[0] / SCALE
    wanted = torch.autograd.grad(expected, reference.pointer.key.weight)[0]
    assert (got - wanted).norm() < tolerance * wanted.norm()


def test_a_model_in_bf16_still_votes_for_the_right_ids():
    model = pointing_model().bfloat16()
    votes = model.decode(TOKENS)[:, -1, 32:]
    assert torch.equal(votes[:, 12:].long(), TOKENS)
    torch.testing.assert_close(model(TOKENS).exp().sum(-1), torch.ones(2, 12))


@pytest.mark.parametrize("sample", [None, draw_sample(TARGETS, 300, 40, 0, 0)])
def test_the_pointer_and_the_loss_compile_without_a_break(sample):
    wrapped = Objective(pointing_model())
    expected = wrapped(TOKENS, TARGETS, POSITIONS, SCALE, sample)
    for module, name in ((wrapped.model.pointer, "forward"), (wrapped, "summed_terms"), (wrapped, "sampled_terms")):
        setattr(module, name, torch.compile(getattr(module, name), fullgraph=True, backend="eager"))
    torch.testing.assert_close(wrapped(TOKENS, TARGETS, POSITIONS, SCALE, sample), expected)
