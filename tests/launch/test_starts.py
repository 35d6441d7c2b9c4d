"""What a branch, a fine-tune and `evaluate.py` take from the description of the run that they start from."""

import math
from pathlib import Path

import pytest
from fixtures import assert_same_run, prose, run, saved_steps, series, settings_file, write_jsonl

from checkpoint import RunFolder, read_metrics
from config import UserError, get_config
from evaluation import evaluate_model
from interop import export_model, load_model
from model import IGNORED
from training import Callback, Trainer, train_model


def targets_of(config, stop_at=None):
    trainer, seen = Trainer(config, stop_at=stop_at), []
    forward_backward = trainer.train_step.forward_backward

    def noting(batch, step):
        learned = batch.targets != IGNORED
        seen.extend(zip(batch.tokens[learned].tolist(), batch.targets[learned].tolist(), strict=True))
        return forward_backward(batch, step)

    trainer.train_step.forward_backward = noting
    trainer.fit()
    return seen


def bare(base_settings, run_dir, *overrides):
    """Settings that say no more than where the data is."""
    settings = {"run_dir": str(run_dir), "data": {"train": base_settings["data"]["train"]}}
    return get_config(settings | {"runtime": base_settings["runtime"]}, ["training.log_every=1", *overrides])


@pytest.mark.parametrize("change", [{"model__seq_len": 48}, {"model__seq_len": 20}, {"seed": 7}, {}], ids=str)
def test_a_branch_trains_on_the_rest_of_the_epoch_exactly_once(configure, change):
    epoch = {"training__num_epochs": 1, "training__batch_size": 16}
    whole = targets_of(configure("whole", seed=5, **epoch))
    before = targets_of(parent := configure("parent", seed=5, **epoch), stop_at=3)
    branch = configure("branch", training__resume_from=parent.run_dir, **epoch, **change)
    after = targets_of(branch, stop_at=5) + targets_of(branch)
    assert before + after == whole


@pytest.mark.parametrize("given", [{"training__max_tokens": 12 * 128}, {"training__max_steps": None}], ids=str)
def test_a_branch_with_another_batch_ends_at_the_same_tokens_on_the_same_schedule(configure, given):
    train_model(whole := configure("whole"))
    Trainer(parent := configure("parent"), stop_at=4).fit()
    start = {"training__resume_from": parent.run_dir, "training__batch_size": 2, **given}
    Trainer(branch := configure("branch", **start), stop_at=7).fit()
    results = train_model(branch)
    assert (results["train/tokens"], results["step"]) == (12 * 128, 4 + 16)
    assert [lr for _, lr in series(branch, "train/lr")[::2]] == [lr for _, lr in series(whole, "train/lr")[4:]]


def test_a_branch_keeps_the_recipe_that_it_does_not_name(configure, base_settings, tmp_path):
    recipe = {
        "seed": 5,
        "optimizer__name": "adamw",
        "optimizer__schedule": "constant",
        "optimizer__max_grad_norm": 0.05,
    }
    recipe |= {"optimizer__lr": 0.01, "optimizer__warmup_steps": 2, "training__label_smoothing": 0.1}
    recipe |= {"data__document_mask": True, "model__dropout": 0.1}
    longer = train_model(whole := configure("whole", training__max_steps=8, **recipe))
    train_model(parent := configure("parent", training__max_steps=4, **recipe))
    branch = bare(base_settings, tmp_path / "branch", f"training.resume_from={parent.run_dir}", "training.max_steps=8")
    Trainer(branch, stop_at=6).fit()
    with pytest.raises(UserError, match="optimizer.schedule: 'constant' in the run, 'wsd' now"):
        Trainer(
            bare(
                base_settings,
                branch.run_dir,
                f"training.resume_from={parent.run_dir}",
                "training.max_steps=8",
                "optimizer.schedule=wsd",
            )
        )
    assert train_model(branch)["validation/loss"] == longer["validation/loss"]
    assert series(branch) == series(whole)[4:]


def test_minutes_and_auto_are_not_handed_down(base_settings, tmp_path, monkeypatch):
    monkeypatch.setattr("training.lifecycle._seconds_per_token", lambda plan, *_: 0.5 / plan.config.batch_tokens)
    auto = ("model.size=auto", "training.max_minutes=10", "tokenizer.vocab_size=300")
    parent = Trainer(bare(base_settings, tmp_path / "parent", *auto), stop_at=2)
    parent.fit()
    assert parent.total_steps < 500  # 40 epochs, where the minutes would allow 1,200 steps

    def trainer(name, start, *overrides):
        return Trainer(bare(base_settings, tmp_path / name, f"training.{start}={tmp_path / 'parent'}", *overrides))

    assert trainer("a", "init_from", "training.max_minutes=10").total_steps == 1200
    again = trainer("b", "init_from", *auto)
    assert again.config.model == parent.config.model
    assert again.plan.length.tokens == pytest.approx(parent.plan.length.tokens / 10, rel=0.05)  # 4 epochs
    spent = parent.progress.train_seconds
    assert trainer("c", "resume_from", *auto, "training.max_minutes=20").total_steps == 2 + round((1200 - spent) / 0.5)
    half = trainer("d", "resume_from", *auto, f"training.batch_size={parent.config.training.batch_size // 2}")
    assert half.total_steps == 2 + 2 * (parent.total_steps - 2)
    with pytest.raises(UserError, match="already at step 2.*longer run"):
        trainer("e", "resume_from", f"training.max_minutes={spent / 120}")


def test_the_description_is_stored_with_the_run_and_each_checkpoint(trained_run, tokenizer):
    checkpoint = RunFolder(trained_run).newest()
    stored = checkpoint.description
    assert (stored.length.steps, stored.length.tokens, stored.tokenizer) == (40, 40 * 128, tokenizer.fingerprint)
    assert stored.config.model.rope_theta == 128 and stored.config.optimizer.lr == pytest.approx(0.05 * 2.44**0.25)
    for name in ("config.json", "run.json"):
        assert (trained_run / name).read_text() == (checkpoint.path / name).read_text()


def test_evaluate_scores_the_runs_own_documents_after_its_data_has_changed(configure, tmp_path):
    path = tmp_path / "a.jsonl"
    config = configure(data__train=write_jsonl(path, prose(200)), data__validation=None, training__max_steps=2)
    results = train_model(config)
    write_jsonl(path, prose(200) + prose(400, seed=4))
    assert evaluate_model(config.run_dir)["loss"] == pytest.approx(results["validation/loss"], rel=1e-6)
    write_jsonl(path, prose(200, seed=4))
    with pytest.raises(UserError, match="--data"):
        evaluate_model(config.run_dir)


def test_documents_from_python_are_not_taken_for_data_train(configure, tmp_path):
    config = configure(data__validation=None, training__max_steps=1)
    Trainer(config, documents=prose(60, seed=9)).fit()
    with pytest.raises(UserError, match="documents from Python.*--data"):
        evaluate_model(config.run_dir)
    card = (export_model(config.run_dir, "transformers", tmp_path / "out") / "README.md").read_text()
    assert "documents given in Python" in card and "train.jsonl" not in card


def test_a_loaded_model_keeps_its_tokenizer(trained_run, base_settings, tokenizer, tmp_path):
    settings = {"run_dir": str(tmp_path / "run"), "data": {"train": {"inline": prose(40, seed=2)}}}
    config = get_config(settings, ["training.max_steps=1"])
    with pytest.raises(UserError, match="tokenizer.vocab_size is 280.*brings its tokenizer"):
        Trainer(get_config(settings, ["tokenizer.vocab_size=280"]), model=load_model(trained_run)[0])
    assert Trainer(config, model=load_model(trained_run)[0]).fit()["train/loss"] < 0.6 * math.log(300)
    assert load_model(config.run_dir)[1].fingerprint == tokenizer.fingerprint


def test_a_program_that_ends_inside_the_loop_saves(configure):
    train_model(straight := configure("straight"))
    broken = configure("broken")
    program = f"""
from config import get_config
from training import Trainer
steps = Trainer(get_config({settings_file(broken)!r})).steps()
for _ in range(3):
    next(steps)
"""
    errors = run("-c", program)[1]
    assert saved_steps(broken) == [3] and "Traceback" not in errors and "Exception" not in errors
    train_model(broken)
    assert_same_run(straight, broken)


class FailsAtValidation(Callback):
    def on_validation(self, trainer, metrics):
        raise ValueError("cut off")


@pytest.mark.parametrize("lr, is_worse", [(None, False), (3.0, True)])
def test_a_fine_tune_is_scored_before_its_first_step_and_says_if_it_did_harm(
    configure, trained_run, capsys, lr, is_worse
):
    config = configure(training__init_from=str(trained_run), optimizer__lr=lr, seed=7)
    with pytest.raises(Exception, match="cut off"):  # which leaves a log, and no checkpoint
        Trainer(config, [FailsAtValidation()]).fit()
    Trainer(config, stop_at=3).fit()
    capsys.readouterr()
    last = Trainer(config).fit()["validation/loss"]
    first = [row["validation/loss"] for row in read_metrics(Path(config.run_dir)) if row["step"] == 0]
    assert first == pytest.approx([evaluate_model(trained_run)["loss"]], rel=1e-5)
    assert (last > first[0]) == is_worse
    assert (
        f"no better. The validation loss went from {first[0]:.4f} to {last:.4f}" in capsys.readouterr().err
    ) == is_worse
