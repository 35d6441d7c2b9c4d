"""The GPU path. These are skipped without a GPU; `make gpu-check` runs them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from fixtures import lively_model, series
from torch.nn.attention import SDPBackend, sdpa_kernel

from model import Objective, has_bf16_units
from training import Trainer, train_model

pytestmark = pytest.mark.cuda
WIDE = {"runtime__device": "cuda", "model__d_model": 128, "optimizer__lr": 0.01}


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("half", [False, True])
def test_attention_always_finds_a_fast_kernel(half, masked):
    model, tokens = lively_model(head_dim=64), torch.arange(64).view(2, 32)
    positions = tokens % 16 if masked else None
    expected = model(tokens, positions)
    with (
        sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]),
        torch.autocast("cuda", enabled=half),
    ):
        logits = model.cuda()(tokens.cuda(), positions.cuda() if masked else None)
        logits.float().mean().backward()
    assert (logits.cpu() - expected).norm() < 0.05 * expected.norm()


def test_the_fused_loss_under_the_loss_scale():
    model, (tokens, targets) = lively_model(), torch.randint(300, (2, 160, 32))
    reference = copy.deepcopy(model).double()
    F.cross_entropy(reference(tokens).mT, targets).backward()
    scale = torch.tensor(1024 / targets.numel(), device="cuda")
    with torch.autocast("cuda", torch.float16):
        loss = Objective(model.cuda())(tokens.cuda(), targets.cuda(), None, scale)
    (loss * scale).backward()
    wanted = reference.head.weight.grad
    assert (model.head.weight.grad.cpu() / 1024 - wanted).norm() < 0.02 * wanted.norm()


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_compiled_training_follows_the_cpu_and_resumes_there(configure, precision):
    if precision == "bf16" and not has_bf16_units(torch.device("cuda")):
        pytest.skip("no bf16 units")
    cpu = WIDE | {"runtime__device": "cpu"}
    train_model(straight := configure("cpu", **cpu))
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        Trainer(configure(**WIDE, runtime__precision=precision, runtime__compile=True), stop_at=9).fit()
    train_model(moved := configure(**cpu))
    assert dict(series(moved)) == pytest.approx(dict(series(straight)), rel=0.03)


@pytest.mark.parametrize("variant", ["standard", "speedrun"])
def test_the_host_does_not_wait_between_log_steps(configure, variant):
    config = configure(
        **WIDE,
        model__variant=variant,
        runtime__precision="fp16",
        training__log_every=100,
        optimizer__schedule="constant",
    )
    losses = []
    try:
        for metrics in Trainer(config).steps():
            torch.cuda.set_sync_debug_mode("error" if 2 <= metrics.step < 10 else "default")
            losses.append(metrics.data["train/loss"])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(loss.is_cuda for loss in losses[2:10])


def test_an_unset_micro_batch_fits_and_a_resume_needs_no_more(configure):
    config = configure(**WIDE, model__seq_len=512, model__n_layers=8, training__batch_size=128, training__max_steps=4)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e9 / torch.cuda.get_device_properties(0).total_memory)
    try:
        for stop_at in (2, None):
            trainer = Trainer(config, stop_at=stop_at)
            assert trainer.fit()["step"] == (stop_at or 4) and trainer.train_step.micro_batch_size < 128
            del trainer
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
