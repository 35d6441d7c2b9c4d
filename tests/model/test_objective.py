"""The editable loss, against plain autograd on the full logits in float64."""

import pytest
import torch
import torch.nn.functional as F
from fixtures import lively_model
from torch import nn

from config import GenerationConfig, TrainingConfig
from generation import generate_tokens
from model import GPT, IGNORED, Auxiliary, Objective, objective
from model.kernels import loss as loss_module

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


def test_an_edit_of_project_reaches_training_validation_and_generation(monkeypatch):
    settings, project = GenerationConfig(temperature=1, seed=0, max_new_tokens=9), GPT.project
    model, reference = lively_model(), lively_model().double()
    uncapped = list(generate_tokens(model, [[0]], settings))
    model.cap, reference.cap = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.tensor(0.5).double())
    monkeypatch.setattr(GPT, "project", lambda self, hidden: self.cap * torch.tanh(project(self, hidden) / self.cap))
    expected = F.cross_entropy(reference(TOKENS).transpose(1, 2), TARGETS, reduction="none")
    torch.testing.assert_close(Objective(model)(TOKENS, TARGETS, None), expected.float())
    assert_same_gradients(model, Objective(model)(TOKENS, TARGETS, None, SCALE), reference, expected.sum())
    assert list(generate_tokens(model, [[0]], settings)) != uncapped


class Penalised(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.auxiliary = inner, Auxiliary()

    def forward(self, x):
        output = self.inner(x)
        self.auxiliary.add_loss("size", self.auxiliary.token_mean(output.square()).mean())
        self.auxiliary.log("tokens", self.auxiliary.is_token(x).sum())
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
