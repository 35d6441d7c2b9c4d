"""The counted costs, against torch's own counter on a whole real step, and against the PaLM paper's formula."""

import pytest
import torch
import torch.nn.functional as F
from fixtures import lively_model
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from config import get_config
from model import Block, Objective, block
from model.costs import count_costs
from model.sampled_softmax import draw_sample
from model.variants import build_skeleton
from training import Trainer


class Routed(nn.Module):
    """Sends each token to two of its four layers."""

    def __init__(self, config):
        super().__init__()
        self.router = nn.Linear(config.d_model, 4)
        self.experts = nn.ModuleList(nn.Linear(config.d_model, config.d_model) for _ in range(4))

    def forward(self, x):
        gates, chosen = self.router(x).topk(2)
        output = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            row, time, slot = (chosen == index).nonzero(as_tuple=True)
            output[row, time] += gates[row, time, slot, None] * expert(x[row, time])
        return output


class Chunked(nn.Module):
    """Attends within chunks of 64, and pads a shorter row to that."""

    def __init__(self, config):
        super().__init__()

    def forward(self, x):
        chunks = F.pad(x, (0, 0, 0, -x.size(1) % 64)).unflatten(1, (-1, 64))
        return ((chunks @ chunks.mT).tril() @ chunks).flatten(1, 2)[:, : x.size(1)]


@pytest.mark.parametrize("edit", ["none", "speedrun", "tied", "sampled", Routed, Chunked])
def test_flops_are_those_of_a_real_step(edit, monkeypatch):
    seq_len = 200
    if isinstance(edit, type):
        monkeypatch.setattr(block, "SwiGLU", edit)
    variant = "speedrun" if edit == "speedrun" else "standard"
    model = lively_model(seq_len=seq_len, d_model=96, tie_embeddings=edit == "tied", variant=variant).train()
    tokens = torch.randint(300, (2, seq_len))
    size = 100 if edit == "sampled" else None
    sample = size and draw_sample(tokens, 300, size, seed=1, step=1)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        Objective(model)(tokens, tokens.roll(-1), None, torch.ones(()), sample).backward()
    costs = count_costs(build_skeleton(model.config, 300), seq_len, torch.bfloat16, softmax_sample=size)
    assert costs.flops_per_token == counter.get_total_flops() // tokens.numel()
    assert costs.parameters == sum(parameter.numel() for parameter in model.parameters())


def test_a_large_routed_model_is_counted_at_its_whole_context(monkeypatch):
    shape = get_config("openweb", ["model.n_layers=1", "model.seq_len=8192"]).model
    dense = count_costs(build_skeleton(shape, 4096), 8192).flops_per_token
    monkeypatch.setattr(block, "SwiGLU", Routed)
    routed = count_costs(build_skeleton(shape, 4096), 8192).flops_per_token
    assert routed - dense == 6 * 768 * (4 + 2 * 768 - 3 * 2048)


def test_a_very_long_context_is_counted_without_running_it():
    model = lively_model()
    assert count_costs(model, 10**9).flops_per_token - count_costs(model, 32).flops_per_token == 768 * (10**9 - 32)


def test_activations_are_what_a_real_pass_keeps():
    model, saved = lively_model(seq_len=640, d_model=96).train(), {}
    weights = {parameter.data_ptr() for parameter in model.parameters()}

    def save(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(save, lambda _: None):
        model.decode(torch.randint(300, (1, 640)))
    kept = sum(storage.nbytes() for address, storage in saved.items() if address not in weights)
    assert count_costs(model, 640).eager_bytes == pytest.approx(kept / 640, rel=0.01)


def test_the_reference_model_has_the_flops_of_the_palm_paper():
    costs = count_costs(build_skeleton(get_config("openweb").model, 30_016), 1024, torch.bfloat16)
    matrices = 12 * 768 * (2 * (768 + 256) + 3 * 2048)
    assert (costs.matrix_parameters, costs.layers, costs.heads, costs.head_dim) == (matrices, 12, 144, 64)
    assert costs.flops_per_token == 6 * (matrices + 30_016 * 768) + 12 * 12 * 768 * 1024


def test_counting_leaves_a_model_as_it_was():
    model = nn.Sequential(nn.Embedding(300, 8), nn.InstanceNorm1d(8, track_running_stats=True), nn.Linear(8, 300))
    before, random = {name: each.clone() for name, each in model.state_dict().items()}, torch.get_rng_state()
    assert count_costs(model, 8).flops_per_token == 6 * 8 * 300
    torch.testing.assert_close((dict(model.state_dict()), torch.get_rng_state()), (before, random), rtol=0, atol=0)


def test_a_run_counts_the_model_that_it_was_given(configure, monkeypatch):
    standard, forward = Trainer(configure("standard")).plan.costs, Block.forward
    monkeypatch.setattr(Block, "forward", lambda self, x, *inputs: forward(self, forward(self, x, *inputs), *inputs))
    looped, head = Trainer(configure("looped")).plan.costs, 6 * 320 * 32
    assert looped.flops_per_token - head == 2 * (standard.flops_per_token - head)
    assert looped.eager_bytes == pytest.approx(2 * standard.eager_bytes, rel=0.05)
