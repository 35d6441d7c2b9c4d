import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from fixtures import (
    assert_same_run,
    prose,
    saved_steps,
    series,
    settings_file,
    tensorboard_steps,
    write_jsonl,
)
from forked import run_forked

from config import TokenizerConfig, UserError, get_config
from tokenizer import train_tokenizer
from training import Callback, Trainer, train_model


def test_three_processes_equal_one_run(configure):
    changes = {"model__dropout": 0.2, "data__train": {"inline": " ".join(prose(40))}}
    straight, broken = configure("straight", **changes), configure("broken", **changes)
    train_model(straight)
    for stop in (["--stop-at", 4], ["--stop-at", 8], []):
        run_forked("train.py", "--config", settings_file(broken), *stop)
    assert_same_run(straight, broken)


@pytest.mark.parametrize(
    "changes",
    [
        {"training__num_epochs": 3, "training__batch_size": 32},
        {"optimizer__name": "adamw", "optimizer__schedule": "cosine", "optimizer__warmup_steps": 4},
        {"model__tie_embeddings": True, "data__validation": None, "training__micro_batch_size": 3},
        {"data__train": [{"inline": prose(9), "weight": 2}, {"inline": prose(9, seed=5), "weight": 1}]},
    ],
    ids=["epochs", "adamw", "tied", "mixture"],
)
def test_a_resume_is_bit_equal(configure, changes):
    straight, broken = configure("straight", **changes), configure("broken", **changes)
    train_model(straight)
    for stop_at in (2, 5, 9, None):
        Trainer(broken, stop_at=stop_at).fit()
    assert_same_run(straight, broken)


def test_learning_rates_and_the_loss_scale_carry_over(configure, monkeypatch):
    monkeypatch.setattr("torch.amp.GradScaler", partial(torch.amp.GradScaler, init_scale=8.0, growth_interval=5))

    def states(name, stops):
        config, seen = configure(name, runtime__cpu_precision="fp16", optimizer__warmup_steps=4), []
        for stop_at in stops:
            trainer = Trainer(config, stop_at=stop_at)
            for _ in trainer.steps():
                learning_rates = [group["lr"] for group in trainer.optimizer.param_groups]
                seen.append((learning_rates, trainer.train_step.scaler.state_dict()))
        return seen

    straight = states("straight", [None])
    assert straight == states("broken", [2, 9, None]) and straight[-1][1]["scale"] == 32


def test_changes_that_alter_the_run_are_refused(configure, tmp_path):
    Trainer(configure(), stop_at=2).fit()
    (tmp_path / "other.json").write_text(train_tokenizer(prose(9, seed=7), TokenizerConfig(vocab_size=300)).definition)
    for changes, message in (
        ({"optimizer__lr": 0.5}, "optimizer.lr: None in the run, 0.5 now"),
        ({"training__max_steps": 20, "seed": 1}, "(?s)seed: 23.*max_steps: 12"),
        ({"data__train": write_jsonl(tmp_path / "b.jsonl", prose(60)[::-1])}, "data.train.*init_from"),
        ({"tokenizer__file": tmp_path / "other.json"}, "tokenizer.*init_from"),
    ):
        with pytest.raises(UserError, match=message):
            Trainer(configure(**changes))


def test_harmless_changes_are_accepted_and_a_finished_run_says_so(configure, tmp_path, capsys):
    straight, config = configure("straight"), configure()
    results = train_model(straight)
    Trainer(config, stop_at=4).fit()
    moved = shutil.copy(config.data.train, tmp_path / "moved.jsonl")
    Trainer(configure(data__train=moved, data__workers=0, training__micro_batch_size=1), stop_at=8).fit()
    resolved = get_config(Path(config.run_dir, "config.json"), ["runtime.strategy=fsdp", "training.log_every=2"])
    assert train_model(resolved)["validation/loss"] == pytest.approx(results["validation/loss"], rel=1e-3)
    log = Path(straight.run_dir, "metrics.jsonl").read_text()
    capsys.readouterr()
    assert train_model(straight)["validation/loss"] == results["validation/loss"]
    assert "finished" in capsys.readouterr().err and Path(straight.run_dir, "metrics.jsonl").read_text() == log


def test_init_from_brings_shape_and_tokenizer(trained_run, tmp_path):
    settings = {"run_dir": str(tmp_path / "new"), "data": {"train": {"inline": prose(30)}}}
    settings["training"] = {"init_from": str(trained_run), "max_steps": 2}
    with pytest.raises(UserError, match="model.d_model is 64.*32"):
        Trainer(get_config(settings, ["model.d_model=64"]))
    with pytest.raises(UserError, match="tokenizer.vocab_size"):
        Trainer(get_config(settings, ["tokenizer.vocab_size=999"]))
    Trainer(get_config(settings, ["model.d_model=32"]), stop_at=1).fit()
    assert train_model(get_config(settings))["step"] == 2
    assert series(get_config(settings))[0][1] < 3


def test_branches(configure):
    parent, longer = configure("parent", training__keep_last=1), configure("longer", training__max_steps=20)
    train_model(parent)
    assert saved_steps(parent) == [5, 12]  # the first is the one before the decay
    start = {"training__resume_from": Path(parent.run_dir, "checkpoints/step-00000005")}
    Trainer(same := configure("same", **start), stop_at=8).fit()
    train_model(same)
    assert series(same) == series(parent)[5:]

    train_model(extended := configure("extended", training__max_steps=20, **start))
    assert series(extended, "train/lr")[0][1] == series(parent, "train/lr")[4][1] and len(series(extended)) == 15
    train_model(lower := configure("lower", optimizer__lr=1e-4, **start))
    assert series(lower)[0] == series(parent)[5] and series(lower, "train/lr")[0][1] <= 1e-4
    train_model(skipping := configure("skipping", training__skip_batches=3, **start))
    assert series(skipping, "data/epochs")[0] == (6, series(parent, "data/epochs")[8][1])
    with pytest.raises(UserError, match="longer run"):
        Trainer(configure(longer.run_dir, training__resume_from=parent.run_dir))


def test_the_last_checkpoint_survives_a_failing_validation(configure):
    trainer = Trainer(config := configure())
    trainer.method.validate = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        trainer.fit()
    assert saved_steps(config)[-1] == 12
    train_model(config)
    assert [step for step, _ in series(config, "validation/loss")] == [12]


def test_logs_have_one_value_for_each_step(configure):
    class Crash(Callback):
        def on_step(self, trainer, metrics):
            assert metrics.step <= 15

    config = configure(
        training__max_steps=20, training__checkpoint_every=10, training__validate_every=10, logging__loss_log=True
    )
    with pytest.raises(AssertionError):
        Trainer(config, [Crash()]).fit()
    shutil.rmtree(Path(config.run_dir, "checkpoints/step-00000016"))  # as if it had been killed
    with open(Path(config.run_dir, "metrics.jsonl"), "a") as file:
        file.write('{"step": 16, "tra')
    train_model(config)
    table = [line.split("\t") for line in Path(config.run_dir, "loss.tsv").read_text().splitlines()[1:]]
    steps = list(range(1, 21))
    assert [step for step, _ in series(config)] == [int(row[1]) for row in table] == steps
    assert tensorboard_steps(config, "train/loss") == steps
    assert [int(row[1]) for row in table if row[3]] == [10, 20]


def test_a_bad_record_saves_first(configure, tmp_path, monkeypatch):
    monkeypatch.setattr("data.corpus.SHARD_BYTES", 1000)
    monkeypatch.setattr("data.readers.file.PART_BYTES", 30)
    changes = {"data__train": write_jsonl(tmp_path / "a.jsonl", [*prose(30), {"text": 7}]), "training__max_steps": 60}
    trainer = Trainer(config := configure(**changes))
    with pytest.raises(UserError, match="a.jsonl, line 31"):
        trainer.fit()
    assert saved_steps(config)[-1] == trainer.step > 0
    assert train_model(configure(**changes, data__on_bad_record="skip"))["data/bad_records"] == 1


def test_a_live_folder_and_a_users_files_are_refused(configure, tmp_path):
    stale = Trainer(config := configure())
    for _ in Trainer(config, stop_at=1).steps():
        with pytest.raises(UserError, match="Another trainer"):
            Trainer(config)
    with pytest.raises(UserError, match="has changed"):
        stale.fit()
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(UserError, match="overwrite"):
        Trainer(configure("."))
