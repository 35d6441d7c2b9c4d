"""The editable loss, against plain autograd on the full logits in float64."""

import pytest
import torch
import torch.nn.functional as F
from fixtures import lively_model
from torch import nn

from config import TrainingConfig
from model import GPT, IGNORED, Auxiliary, Objective, objective
from model.kernels import loss as loss_module
from model.sampled_softmax import SoftmaxSample, draw_sample
from model.self_check import supports_sampled_softmax
from model.variants import build_skeleton

TOKENS = torch.randint(300, (3, 9), generator=torch.Generator().manual_seed(0))
COLUMNS = torch.arange(9)
# The first sequence has a prompt, the second is full, and the third ends in padding.
HAS_TARGET = torch.stack([COLUMNS >= 4, COLUMNS >= 0, COLUMNS < 3])
TARGETS = TOKENS.roll(-1, 1).masked_fill(~HAS_TARGET, IGNORED)
SCALE = torch.tensor(3.0)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setitem(loss_module.CPU_CHUNK_TOKENS, "eager", 4)


def assert_same_gradients(model, loss, reference, expected):
    torch.testing.assert_close(loss.double(), expected, rtol=1e-5, atol=0)
    ours = torch.autograd.grad(loss, list(model.parameters()))
    theirs = torch.autograd.grad(expected, list(reference.parameters()))
    torch.testing.assert_close([each.double() for each in ours], list(theirs), rtol=1e-3, atol=1e-4)


def test_z_loss_and_an_added_term_are_trained_and_reported(monkeypatch):
    terms = objective.loss_terms
    monkeypatch.setattr(objective, "loss_terms", lambda logits, *rest: terms(logits, *rest) | {"mine": logits.std(1)})
    model, reference = lively_model(), lively_model().double()
    wrapped = Objective(model, settings=TrainingConfig(z_loss=0.1, label_smoothing=0.2))
    logits = reference(TOKENS)[HAS_TARGET]
    expected = {
        "loss": F.cross_entropy(logits, TARGETS[HAS_TARGET], reduction="sum", label_smoothing=0.2),
        "z_loss": 0.1 * logits.exp().sum(1).log().square().sum(),
        "mine": logits.std(1).sum(),
    }
    assert_same_gradients(model, wrapped(TOKENS, TARGETS, None, SCALE), reference, sum(expected.values()))
    torch.testing.assert_close(wrapped.sums, expected, rtol=1e-5, atol=0, check_dtype=False)


def test_an_edit_of_project_reaches_training_and_validation(monkeypatch):
    project = GPT.project
    model, reference = lively_model(), lively_model().double()
    model.cap, reference.cap = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.tensor(0.5).double())
    monkeypatch.setattr(GPT, "project", lambda self, hidden: self.cap * torch.tanh(project(self, hidden) / self.cap))
    expected = F.cross_entropy(reference(TOKENS).transpose(1, 2), TARGETS, reduction="none")
    torch.testing.assert_close(Objective(model)(TOKENS, TARGETS, None), expected.float())
    assert_same_gradients(model, Objective(model)(TOKENS, TARGETS, None, SCALE), reference, expected.sum())


class Penalised(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.auxiliary = inner, Auxiliary()

    def forward(self, x):
        output = self.inner(x)
        self.auxiliary.add_loss("size", self.auxiliary.token_mean(output.square()).mean())
        self.auxiliary.log("tokens", self.auxiliary.token_mask.sum())
        return output


@pytest.mark.parametrize("recompute", [False, True])
def test_a_layers_own_loss_leaves_out_padding_but_not_prompts(recompute):
    model, reference, outputs = lively_model().train(), lively_model().double(), []
    model.recompute_blocks = recompute
    for ours, theirs in zip(model.blocks, reference.blocks, strict=True):
        ours.feed_forward = Penalised(ours.feed_forward)
        theirs.feed_forward.register_forward_hook(lambda _, inputs, output: outputs.append(output))
    expected = F.cross_entropy(reference(TOKENS)[HAS_TARGET], TARGETS[HAS_TARGET], reduction="sum")
    is_token = torch.stack([COLUMNS >= 0, COLUMNS >= 0, COLUMNS < 3])
    expected += HAS_TARGET.sum() * sum(output[is_token].square().mean() for output in outputs)
    wrapped = Objective(model)
    assert_same_gradients(model, wrapped(TOKENS, TARGETS, None, SCALE), reference, expected)
    assert wrapped.sums["tokens"] / HAS_TARGET.sum() == 21
    assert wrapped(TOKENS, torch.full_like(TARGETS, IGNORED), None, SCALE) == 0


def two_token_loss(self, tokens, targets, positions, head_loss):
    hidden = self.decode(tokens, positions)
    later = F.pad(targets[:, 1:], (0, 1), value=IGNORED)
    second = 0.3 * sum(head_loss(hidden.flip(-1), later).values())
    return head_loss(hidden, targets, may_sample=True) | {"second": second}


def test_a_model_may_call_the_heads_loss_twice_with_its_own_weight(monkeypatch):
    monkeypatch.setattr(GPT, "loss", two_token_loss)
    model, reference = lively_model(), lively_model().double()

    def summed(hidden, targets):
        logits = reference.project(hidden)[targets != IGNORED]
        entropy = F.cross_entropy(logits, targets[targets != IGNORED], reduction="sum")
        return entropy + 0.1 * logits.logsumexp(1).square().sum()

    hidden = reference.decode(TOKENS)
    expected = summed(hidden, TARGETS) + 0.3 * summed(hidden[:, :-1].flip(-1), TARGETS[:, 1:])
    loss = Objective(model, TrainingConfig(z_loss=0.1))(TOKENS, TARGETS, None, SCALE)
    assert_same_gradients(model, loss, reference, expected)


def test_terms_of_one_call_with_different_weights_are_refused(monkeypatch):
    def loss(self, tokens, targets, positions, head_loss):
        return {"loss": head_loss(self.decode(tokens), targets)["loss"]}

    monkeypatch.setattr(GPT, "loss", loss)
    with pytest.raises(RuntimeError, match="must share one weight"):
        Objective(lively_model(), TrainingConfig(z_loss=0.1))(TOKENS, TARGETS, None, SCALE).backward()


def test_the_loss_scale_comes_before_the_rounding_to_fp16():
    model, reference = lively_model(20_000, N=1, d_model=16), lively_model(20_000, N=1, d_model=16).double()
    unseen = ~torch.isin(torch.arange(20_032), TARGETS)  # these rows' gradients are made of tiny probabilities alone
    hidden = model.decode(TOKENS[:1]).detach()
    F.cross_entropy(reference.project(hidden.double())[0], TARGETS[0], reduction="sum").backward()
    wanted = reference.head_weight.grad[unseen]

    def error(told):
        with torch.autocast("cpu", torch.float16):
            loss = Objective(model).head_loss(hidden, TARGETS[:1], scale=torch.tensor(told), sample=None)["loss"]
        got = torch.autograd.grad(loss * 1024, model.head_weight)[0][unseen] / 1024
        return (got - wanted).norm() / wanted.norm()

    assert error(1024.0) < 0.003 < error(1 / 1024)


@pytest.mark.parametrize("sampled", [False, True])
def test_the_full_logits_never_exist(monkeypatch, sampled):
    monkeypatch.setitem(loss_module.CPU_CHUNK_TOKENS, "eager", 1024)
    tokens, wrapped = torch.randint(300, (256, 32)), Objective(lively_model(N=1, d_model=16, d_ff=16))
    sample = draw_sample(tokens, 300, 200, 0, 0) if sampled else None
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        wrapped(tokens, tokens, None, SCALE, sample).backward()
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= 8192 * 320 * 4 / 8


def estimated_losses(logits, targets, sample):
    """From the full logits: the target counts once, and each other sampled entry by its weight."""
    weights = torch.zeros_like(logits).index_copy(
        1, sample.entries, sample.log_weights.double().exp().expand(len(logits), -1)
    )
    weights = weights.scatter(1, targets[:, None], 1.0)
    return (weights * logits.exp()).sum(1).log() - logits.gather(1, targets[:, None])[:, 0]


@pytest.mark.parametrize("tied", [False, True])
def test_the_sampled_softmax_matches_float64_in_any_micro_batches(tied):
    model, reference = lively_model(tie_embeddings=tied), lively_model(tie_embeddings=tied).double()
    sample = draw_sample(TARGETS, 300, 64, seed=1, step=5)
    assert 0 < torch.isin(TARGETS[HAS_TARGET], sample.entries).float().mean() < 1
    expected = estimated_losses(reference(TOKENS)[HAS_TARGET], TARGETS[HAS_TARGET], sample).sum()
    loss = sum(Objective(model)(TOKENS[rows], TARGETS[rows], None, SCALE, sample) for rows in ([0], [1, 2]))
    assert_same_gradients(model, loss, reference, expected)


def test_a_sample_of_everything_gives_the_cross_entropy():
    model, everything = lively_model(), SoftmaxSample(torch.arange(300), torch.zeros(300))
    expected = F.cross_entropy(model(TOKENS).transpose(1, 2), TARGETS, reduction="sum")
    torch.testing.assert_close(Objective(model)(TOKENS, TARGETS, None, SCALE, everything), expected)


def test_the_sample_is_unbiased_and_depends_on_the_seed_the_step_and_the_batch():
    targets = torch.arange(40).repeat_interleave(80 // torch.arange(1, 41))
    samples = [draw_sample(targets, 100, 30, 0, step) for step in range(3000)]
    weights = torch.zeros(100)
    for sample in samples:
        assert len(sample.entries.unique()) == 30
        weights[sample.entries] += sample.log_weights.exp() / len(samples)
    assert weights.mean().item() == pytest.approx(1, abs=0.02) and (weights - 1).abs().max() < 0.3
    assert all(0 in sample.entries for sample in samples)  # the most frequent target
    torch.testing.assert_close(draw_sample(targets.flip(0), 100, 30, 0, 7), samples[7], rtol=0, atol=0)
    for other in (samples[8], draw_sample(targets, 100, 30, 1, 7), draw_sample(99 - targets, 100, 30, 0, 7)):
        assert not torch.equal(other.entries, samples[7].entries)


def test_a_forks_own_call_of_the_heads_loss_gets_the_whole_vocabulary(monkeypatch):
    monkeypatch.setattr(GPT, "loss", two_token_loss)
    whole, sampled = Objective(lively_model()), Objective(lively_model())
    whole(TOKENS, TARGETS, None, SCALE)
    sampled(TOKENS, TARGETS, None, SCALE, draw_sample(TARGETS, 300, 64, 0, 0))
    assert sampled.sums["second"] == whole.sums["second"] and sampled.sums["loss"] != whole.sums["loss"]


@pytest.mark.parametrize("variant", ["standard", "speedrun"])
@pytest.mark.parametrize("edit", ["none", "z_loss", "label_smoothing", "term", "focal", "cap", "bias"])
def test_only_a_plain_head_and_loss_can_be_sampled(monkeypatch, variant, edit):
    model, terms, project = build_skeleton(lively_model(variant=variant).config, 300), objective.loss_terms, GPT.project
    model.bias = nn.Parameter(torch.zeros(300, device="meta"))
    edits = {
        "term": (objective, "loss_terms", lambda logits, *rest: terms(logits, *rest) | {"mine": logits.std(1)}),
        "focal": (objective, "loss_terms", lambda *given: {"loss": (x := terms(*given)["loss"]) * (1 - (-x).exp())}),
        "cap": (GPT, "project", lambda self, hidden: 30 * torch.tanh(project(self, hidden) / 30)),
        "bias": (GPT, "project", lambda self, hidden: project(self, hidden) + self.bias),
    }
    if edit in edits:
        monkeypatch.setattr(*edits[edit])
    settings = TrainingConfig(**{edit: 0.01} if edit in TrainingConfig.model_fields else {})
    assert supports_sampled_softmax(model, settings) == (edit == "none")
