"""`runtime.cpu_precision=auto`, on CPUs whose bf16 units and their speed are made up."""

import pytest
import torch
from fixtures import assert_same_run

from config import get_config
from evaluation import evaluate_model
from launch import execution
from training import Trainer, train_model


@pytest.fixture
def cpu(monkeypatch):
    def become(bf16_gain):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": bf16_gain is not None})
        monkeypatch.setattr(execution, "matmul_flops", lambda precision: bf16_gain if precision.name == "bf16" else 1)

    return become


@pytest.mark.parametrize(
    ("gain", "line"),
    [(None, "fp32 (auto: this CPU has no bf16 units)"), (1.1, "fp32 (auto: on this"), (4, "bf16 (auto: on this")],
)
def test_auto_takes_bf16_only_where_it_is_faster_and_says_why(configure, cpu, capsys, gain, line):
    cpu(gain)
    (trainer := Trainer(configure(runtime__cpu_precision="auto", training__max_steps=1))).fit()
    assert f"precision    {line}" in capsys.readouterr().err and trainer.config.runtime.cpu_precision == line[:4]
    assert trainer.optimizer.iteration_dtype == trainer.plan.precision.dtype


@pytest.mark.parametrize(("first", "later"), [(4, 1.1), (None, 4)])
def test_a_stored_run_keeps_its_precision(configure, cpu, first, later):
    straight, broken = (configure(name, runtime__cpu_precision="auto", training__max_steps=4) for name in "ab")
    cpu(first)
    train_model(straight)
    Trainer(broken, stop_at=2).fit()
    cpu(later)
    train_model(broken)
    assert_same_run(straight, broken)


def test_a_run_that_moves_to_a_cpu_without_the_units_goes_on_in_fp32(configure, cpu):
    cpu(4)
    Trainer(config := configure(runtime__cpu_precision="auto"), stop_at=2).fit()
    cpu(None)
    plan = Trainer(config).plan
    assert plan.precision.name == "fp32" and "would only emulate" in plan.precision_reason


def test_scores_are_those_of_fp32(configure):
    results = train_model(config := configure(runtime__cpu_precision="bf16"))
    full, half = (
        evaluate_model(config.run_dir, overrides=[f"runtime.cpu_precision={name}"])["loss"] for name in ("fp32", "bf16")
    )
    assert results["validation/loss"] == pytest.approx(full, rel=1e-7) != half
    assert evaluate_model(config.run_dir)["loss"] == full


def test_only_a_flat_file_keeps_fp32():
    assert get_config({"train": "a.jsonl"}).runtime.cpu_precision == "fp32"
    assert {get_config(name).runtime.cpu_precision for name in ("demo", "auto", "race")} == {"auto"}
