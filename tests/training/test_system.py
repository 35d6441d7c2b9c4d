"""What a run does on machines that we do not have, as far as a CPU can show it."""

import os
import subprocess
from types import SimpleNamespace

import pytest
import torch
from fixtures import lively_model, series
from torch.nn.attention import SDPBackend, sdpa_kernel

from config import UserError, get_config
from launch import execution
from launch.memory import best_size_up_to, expected_memory
from launch.speed import published_peak_flops
from model import Objective, Precision, build_model
from model import layers as linear
from model.costs import count_costs
from training import Trainer, train_model
from training.step import TrainStep

CPU = torch.device("cpu")


def activations(config, precision):
    costs = count_costs(build_model(config.model, 300), config.model.seq_len, precision.dtype)
    return expected_memory(config, costs, precision, 1)["activations"]


def test_on_mps_an_overflow_is_skipped_even_if_adamw_ignores_the_flag(configure, monkeypatch):
    adamw = torch.optim._functional.adamw
    monkeypatch.setattr("training.muon.adamw", lambda *inputs, found_inf, **options: adamw(*inputs, **options))
    trainer = Trainer(configure(training__max_steps=4))
    step = TrainStep._step
    on_mps = SimpleNamespace(precision=Precision(torch.device("mps")))
    monkeypatch.setattr(TrainStep, "_step", lambda _, *inputs, **options: step(on_mps, *inputs, **options))
    trainer.model.norm.weight.register_hook(lambda gradient: gradient + torch.inf if trainer.step == 1 else gradient)
    results = trainer.fit()
    assert results["train/skipped_steps"] == 1 and results["validation/loss"] < 5.6


def test_one_product_for_several_layers_equals_separate_ones(monkeypatch):
    def gradients():
        model = lively_model()
        model.blocks[0].attention.v_proj.register_forward_hook(lambda _, inputs, output: 2 * output)
        with torch.profiler.profile() as profile:
            loss = model(torch.arange(18).view(2, 9)).square().mean()
        products = sum(event.name == "aten::linear" for event in profile.events())
        return products, torch.autograd.grad(loss, list(model.parameters()))

    separate = gradients()
    compiling = SimpleNamespace(**vars(torch) | {"compiler": SimpleNamespace(is_compiling=lambda: True)})
    monkeypatch.setattr(linear, "torch", compiling)
    together = gradients()
    assert (separate[0], together[0]) == (15, 11)  # the hooked layer's attention keeps its three
    torch.testing.assert_close(separate[1], together[1])
    monkeypatch.setattr(linear.Linear, "forward", lambda self, x: torch.nn.functional.linear(x, self.weight.tanh()))
    assert gradients()[0] == 15


@pytest.mark.parametrize(("dtype", "residual"), [(torch.bfloat16, torch.bfloat16), (torch.float16, torch.float32)])
def test_the_residual_stream_is_half_only_under_bf16(dtype, residual):
    model, tokens = lively_model(), torch.arange(9)[None]
    with torch.autocast("cpu", dtype):
        hidden = model.decode(tokens)
    assert hidden.dtype == residual and (hidden - model.decode(tokens)).norm() < 0.1 * hidden.norm()


def test_the_micro_batch_search_never_pads_much():
    for sequences in range(1, 300):
        for limit in range(1, sequences + 1, 7):
            size = best_size_up_to(limit, sequences)
            assert size <= limit and -sequences % size <= sequences / 16
    assert [best_size_up_to(limit, 256) for limit in (256, 127, 40, 31, 15)] == [256, 64, 32, 16, 8]


@pytest.mark.parametrize("kernel", ["flash", "math"])
@pytest.mark.parametrize("masked", [False, True])
def test_the_memory_estimate_knows_masks_and_the_math_kernel(configure, masked, kernel):
    config, saved = configure(model__seq_len=1024, data__document_mask=masked), {}
    model, tokens = lively_model(seq_len=1024), torch.zeros(1, 1024, dtype=torch.long)

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with sdpa_kernel(SDPBackend.MATH if kernel == "math" else SDPBackend.FLASH_ATTENTION):
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss = Objective(model)(tokens, tokens, tokens if masked else None, torch.ones(()))
        estimate = activations(config, Precision(CPU))
    assert loss.requires_grad and estimate == pytest.approx(sum(saved.values()), rel=0.35)


def test_the_memory_estimate_knows_the_weights_that_blocks_keep(configure, monkeypatch):
    shape, saved = {"seq_len": 512, "d_model": 64, "q_head": 8, "head_dim": 64}, {}
    config = configure(**{f"model__{key}": value for key, value in shape.items()})
    model, tokens, precision = (
        build_model(config.model, 300),
        torch.zeros(1, 512, dtype=torch.long),
        Precision(CPU, "bf16"),
    )

    def note(tensor):
        if tensor.ndim == 4 and tensor.size(1) == 8 and tensor.size(2) == 128 and tensor.is_floating_point():
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()  # a block's softmax
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), precision.autocast():
        hidden = model.decode(tokens)
    with_blocks = activations(config, precision)
    monkeypatch.setattr("launch.memory.suits_blocks", lambda *_: False)
    without = activations(config, precision)
    assert hidden.requires_grad and with_blocks - without == sum(saved.values()) > 0


def test_the_math_kernel_is_announced(configure, capsys):
    with sdpa_kernel(SDPBackend.MATH):
        train_model(configure(training__max_steps=1))
    assert "math kernel" in capsys.readouterr().err


def test_with_auto_a_failed_compile_goes_on_eagerly(configure, monkeypatch, capsys):
    def broken(*_):
        raise RuntimeError("no luck")

    monkeypatch.setattr("launch.execution.WORTH_COMPILING", {"cpu": 0})
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile(function, backend=broken, **options))
    train_model(eager := configure("eager"))
    train_model(config := configure(runtime__compile="auto"))
    assert series(config) == series(eager) and "compiling failed" in capsys.readouterr().err
    with pytest.raises(UserError, match="(?s)torch.compile failed.*no luck"):
        train_model(configure("required", runtime__compile=True))


@pytest.fixture
def card_without_cuda(monkeypatch):
    answer = subprocess.CompletedProcess([], 0, "GPU 0: Tesla T4\n", "")
    monkeypatch.setattr(execution, "shutil", SimpleNamespace(which=lambda name: name))
    monkeypatch.setattr(execution, "subprocess", SimpleNamespace(run=lambda *_, **__: answer))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_a_card_that_torch_cannot_use_stops_only_a_long_run(configure, card_without_cuda, capsys, tmp_path):
    with pytest.raises(UserError, match="(?s)NVIDIA card.*pytorch.org.*runtime.device to cpu"):
        Trainer(get_config("openweb", [f"run_dir={tmp_path}/long"]))
    assert not os.listdir(tmp_path)
    train_model(configure("short", runtime__device="auto"))
    Trainer(configure("insisted", training__max_steps=10**12), stop_at=1).fit()
    assert "days" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("card", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("Tesla T4", 65),
        ("NVIDIA L40S", 362),
        ("NVIDIA RTX A4000", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
    ],
)
def test_published_peaks(monkeypatch, card, teraflops):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: card)
    peak = published_peak_flops.__wrapped__(Precision(torch.device("cuda", 0), "bf16"))
    assert peak == (teraflops and teraflops * 1e12)


def test_mfu_is_logged_where_the_peak_is_known(configure, monkeypatch):
    assert "speed/mfu" not in train_model(configure("unknown", training__max_steps=1))
    monkeypatch.setattr("training.metrics.published_peak_flops", lambda precision: 1e12)
    results = train_model(configure(training__max_steps=1))
    weights = sum(parameter.numel() for parameter in lively_model().blocks.parameters() if parameter.ndim == 2)
    flops = 6 * (weights + 320 * 32) + 12 * 2 * 32 * 32
    assert results["speed/mfu"] == pytest.approx(results["speed/tokens_per_second"] * flops / 1e12)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"training__batch_size": 10**10}, "training.batch_size"),
        ({"model__n_layers": 10**6}, "model.n_layers"),
        ({"model__seq_len": 10**10}, "model.seq_len"),
        ({"model__seq_len": 4 * 10**6}, "model.seq_len"),
        ({"model__d_model": 10**9}, "model.d_model"),
        ({"tokenizer__vocab_size": 10**8}, "tokenizer.vocab_size"),
        ({"model__d_model": 2**20}, "No batch size changes that.*model.d_model"),
        ({"optimizer__name": "lion"}, "optimizer.name is 'lion'"),
    ],
)
def test_what_cannot_work_is_refused_by_name_and_leaves_nothing(configure, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        Trainer(configure("a/b", **changes))
    assert not os.listdir(tmp_path)
