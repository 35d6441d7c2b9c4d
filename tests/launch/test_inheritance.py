"""What each kind of start inherits, as launch/inheritance.py states it."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from fixtures import lively_model, prose, saved_steps, series, write_jsonl

from checkpoint import find_checkpoint
from config import UserError, get_config
from interop import export_model, save_model
from launch.execution import find_machine
from training import Trainer, train_model

SAMPLING = {"temperature": 0.3, "top_k": 20, "top_p": 0.7, "repetition_penalty": 1.1}
RECIPE = {"seed": 5, "training__label_smoothing": 0.1, "runtime__precision": "bf16", "generation__stop": ["."]}


@pytest.mark.parametrize("kind", ["fine-tune", "fine-tune of an export", "branch", "branch of a fine-tune"])
def test_every_kind_of_start_inherits_what_is_stated_and_keeps_it_on_a_resume(kind, configure, base_settings, tmp_path):
    parent = configure("parent", generation=SAMPLING, model__qk_norm=False, **RECIPE)
    Trainer(parent, stop_at=2).fit()
    source = parent.run_dir
    if kind == "fine-tune of an export":
        source = export_model(source, "transformers", tmp_path / "export")
    if kind == "branch of a fine-tune":
        Trainer(tuned := configure("tuned", training__init_from=source, **RECIPE), stop_at=2).fit()
        source = tuned.run_dir
    is_branch = kind.startswith("branch")
    overrides = [
        f"training.{'resume_from' if is_branch else 'init_from'}={source}",
        f"data.train={base_settings['data']['train']}",
        f"run_dir={tmp_path / 'child'}",
        "generation.top_k=5",
        "model.seq_len=16",
        "runtime.cpu_precision=fp32",
    ]
    for stop_at in (3, 4):
        trainer = Trainer(get_config(overrides=overrides), stop_at=stop_at)  # as with --set alone
        assert trainer.step == (3 if stop_at == 4 else 2 * is_branch)
        trainer.fit()
        config = trainer.config
        assert config.generation.model_dump(include=set(SAMPLING)) == SAMPLING | {"top_k": 5}
        assert (config.model.d_model, config.model.qk_norm, trainer.tokenizer.vocab_size) == (32, False, 300)
        assert trainer.plan.description.trained_context == 32
        recipe = (config.seed, config.training.label_smoothing, config.runtime.precision, config.generation.stop)
        assert recipe == ((5, 0.1, "bf16", ["."]) if is_branch else (23, 0, "auto", []))


def test_an_inherited_context_fits_the_data_and_the_device(configure, tokenizer, tmp_path, monkeypatch):
    save_model(lively_model(seq_len=131_072), tokenizer, tmp_path / "base")
    plenty = write_jsonl(tmp_path / "plenty.jsonl", prose(400))

    def context(name, train, **model):
        settings = {"run_dir": str(tmp_path / name), "data": {"train": train}, "model": model}
        settings["training"] = {"init_from": str(tmp_path / "base"), "batch_size": 4, "max_steps": 1}
        return Trainer(get_config(settings)).config.model.seq_len

    assert context("a", plenty) == 2048 and context("b", plenty, seq_len=4096) == 4096
    epoch = sum(len(tokenizer.encode(text)) for text in prose(60))
    assert epoch / 8 < context("c", {"inline": prose(60)}) <= epoch / 4
    monkeypatch.setattr("launch.plan.find_machine", lambda *inputs: replace(find_machine(*inputs), memory=5_000_000))
    assert context("d", plenty) < 2048


def test_the_best_checkpoint_outlives_a_change_of_the_validation_data(configure, tmp_path, capsys):
    path = tmp_path / "validation.jsonl"
    changes = {"training__keep_last": 1, "training__validate_every": 2, "optimizer__schedule": "constant"}
    config = configure(data__validation=write_jsonl(path, prose(5, seed=1)), **changes)
    Trainer(config, stop_at=5).fit()
    best = find_checkpoint(Path(config.run_dir, "best")).step
    with open(path, "a") as file:
        file.write(json.dumps({"text": "One more line."}) + "\n")
    train_model(config)
    assert capsys.readouterr().err.count("scores start afresh") == 1
    assert best == 4 and best in saved_steps(config) and 6 not in saved_steps(config)
    later = [row for row in series(config, "validation/loss") if row[0] > 5]
    assert find_checkpoint(Path(config.run_dir, "best")).step == min(later, key=lambda row: row[1])[0]


@pytest.mark.parametrize("change", [{"generation__max_new_tokens": 5}, {"generation__stop": ["x"]}], ids=str)
def test_a_run_that_learns_from_rewards_cannot_change_where_replies_end(configure, trained_run, tmp_path, change):
    rows = write_jsonl(tmp_path / "q.jsonl", [{"question": f"{n} herons", "answer": "7"} for n in range(20)])
    start = {"grpo": {"group_size": 2}, "training__init_from": trained_run, "data__train": rows}
    Trainer(configure(**start, data__validation=None), stop_at=1).fit()
    with pytest.raises(UserError, match=next(iter(change)).replace("__", ".")):
        Trainer(configure(**start, **change, data__validation=None))


def test_a_branch_can_divide_its_text_in_the_other_way(configure):
    Trainer(parent := configure("parent", data__text_unit="line"), stop_at=1).fit()
    data = Trainer(configure(training__resume_from=parent.run_dir, data__separator="---")).config.data
    assert (data.text_unit, data.separator) == ("file", "---")
