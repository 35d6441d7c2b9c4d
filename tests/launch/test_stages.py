"""`training.stages`: one run, with one schedule, whose context, batch and mixture change on the way."""

import math

import pytest
import torch
from fixtures import assert_same_run, prose, series, settings_file
from forked import run_forked

from config import UserError
from evaluation import evaluate_model
from launch.length import choose_length
from model.costs import count_costs
from training import Trainer, train_model

SOURCES = [
    {"inline": prose(40), "weight": 1, "name": "web"},
    {"inline": prose(40, seed=5), "weight": 1, "name": "maths"},
]
STAGES = [
    {"start": 0, "seq_len": 8, "weights": {"maths": 0}},
    {"start": 0.25},
    {"start": 0.5, "batch_size": 8, "weights": {"web": 1, "maths": 3}},
]
STAGED = {"data__train": SOURCES, "training__stages": STAGES, "training__max_tokens": 16 * 128}


def test_each_stage_has_its_rows_its_batch_and_its_mixture_under_one_schedule(configure):
    trainer, shapes = Trainer(config := configure(**STAGED)), []
    trainer.model.embedding.register_forward_pre_hook(
        lambda module, inputs: shapes.append(inputs[0].shape) if module.training else None
    )
    steps = []
    for metrics in trainer.steps():
        maths = round(metrics["data/maths/epochs"], 9)
        steps.append((shapes[0][1], sum(shape.numel() for shape in shapes), maths, dict(metrics)))
        shapes.clear()
    assert [step[:2] for step in steps] == [(8, 128)] * 4 + [(32, 128)] * 4 + [(32, 256)] * 4
    per_step = torch.tensor([0] + [step[2] for step in steps]).diff()
    assert (per_step / per_step[4]).tolist() == pytest.approx([0] * 4 + [1] * 4 + [3] * 4, abs=0.1)

    recipe = {"optimizer__lr": trainer.config.optimizer.lr, "training__max_tokens": 16 * 128}
    train_model(constant := configure("constant", **recipe))
    rates = [lr for _, lr in series(constant, "train/lr")]
    assert [lr for _, lr in series(config, "train/lr")] == pytest.approx(rates[:8] + rates[8::2])

    short, full = (count_costs(trainer.model, length).flops_per_token for length in (8, 32))
    assert short < full and steps[-1][3]["train/flops"] == pytest.approx(128 * (4 * short + 12 * full))
    assert trainer.flops_per_token == round((short + 3 * full) / 4)


def test_a_short_stage_is_validated_at_the_full_context(configure):
    config = configure(training__stages=[{"start": 0, "seq_len": 8}])
    assert train_model(config)["validation/loss"] == pytest.approx(evaluate_model(config.run_dir)["loss"], rel=1e-5)


def test_a_length_in_steps_or_epochs_is_kept(configure):
    growing = [{"start": 0.5, "batch_size": 8}]
    assert train_model(configure("steps", training__stages=growing))["train/tokens"] == 8 * 128 + 4 * 256
    plain, staged = (
        train_model(configure(name, training__num_epochs=1, training__stages=stages))
        for name, stages in (("plain", []), ("staged", growing))
    )
    assert staged["train/tokens"] == plain["train/tokens"]
    assert staged["step"] == pytest.approx(math.ceil(0.75 * plain["step"]), abs=1)


def test_it_resumes_exactly_in_every_stage_and_on_other_ranks(configure):
    straight, broken, spread = (configure(name, **STAGED) for name in ("straight", "broken", "spread"))
    train_model(straight)
    for stop_at in (2, 4, 7, 9, None):
        Trainer(broken, stop_at=stop_at).fit()
    assert_same_run(straight, broken)
    Trainer(spread, stop_at=3).fit()
    run_forked("train.py", "--config", settings_file(spread), "--stop-at", 10, ranks=2)
    train_model(spread)
    assert dict(series(spread)) == pytest.approx(dict(series(straight)), rel=1e-3)


def test_a_branch_keeps_the_stages(configure):
    train_model(whole := configure("whole", **STAGED))
    Trainer(parent := configure("parent", **STAGED), stop_at=3).fit()
    start = {"training__resume_from": parent.run_dir, "data__train": SOURCES, "training__max_steps": None}
    train_model(branch := configure("branch", **start))
    assert series(branch) == series(whole)[3:]


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([{"start": 0.5}, {"start": 0.2}], "one after another"),
        ([{"start": 0.5}, {"start": 0.5}], "one after another"),
        ([{"start": 1}], "start"),
        ([{"start": 0, "seq_len": 12}], "does not divide"),
        ([{"start": 0.9, "seq_len": 64}], "does not divide"),
        ([{"start": 0.9, "weights": {"math": 1}}], "math"),
        ([{"start": 0.9, "weights": {"web": 0, "maths": 0}}], "weight"),
        ([{"start": 0, "seqlen": 8}], "Did you mean seq_len"),
    ],
    ids=str,
)
def test_a_bad_stage_is_refused_before_anything_trains(configure, tmp_path, stages, message):
    with pytest.raises(UserError, match=message):
        Trainer(configure(data__train=SOURCES, training__stages=stages))
    assert not list(tmp_path.rglob("metrics.jsonl"))


@pytest.mark.parametrize("steps", [1, 2, 3, 8, 9, 100])
@pytest.mark.parametrize("unit", ["max_steps", "max_tokens"])
def test_even_a_short_run_ends_on_the_whole_softmax(configure, unit, steps):
    given = {f"training__{unit}": steps if unit == "max_steps" else steps * 128}
    config = configure(
        training__softmax_sample=100, training__stages=[{"start": 0, "seq_len": 8}, {"start": 0.4}], **given
    )
    length = choose_length(config, None, size=1, epoch_tokens=None, tokens_per_second=1)
    samples = [length.stage_at(step).softmax_sample for step in range(1, length.steps + 1)]
    sampled = min(math.ceil(0.88 * steps), steps - 1)
    assert samples == [100] * sampled + [None] * (steps - sampled)
