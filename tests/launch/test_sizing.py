"""Runs that are sized by parameters, by minutes, or automatically."""

import json
import math
from pathlib import Path

import pytest
import torch
from fixtures import assert_same_run, prose, series, write_jsonl

from config import ModelConfig, UserError, get_config, given_settings
from experiments.dry_run import dry_run
from experiments.preparation import prepare
from launch import recipe
from launch.execution import Machine
from launch.plan import make_outline
from launch.sizing import shape_for
from launch.start import Start
from model import Precision
from model.costs import count_costs
from model.variants import build_skeleton
from training import Trainer, lifecycle, train_model


def count_parameters(shape, vocab_size):
    return sum(parameter.numel() for parameter in build_skeleton(shape, vocab_size).parameters())


def sized(config, flops, vocab_size):
    speed = flops / (60 * (config.training.max_minutes or 1))
    machine = Machine(Precision(torch.device("cpu")), 1, 10**12, 10**12, speed)
    return make_outline(config, Start(config), machine, vocab_size, None, None).config


@pytest.mark.parametrize(
    ("size", "vocab_size"), [(1e6, 4096), (4e6, 4096), (124e6, 30_000), (1e9, 30_000), (7e9, 32_768)]
)
def test_a_size_gives_a_shape_of_that_size_and_of_usual_proportions(size, vocab_size):
    shape = shape_for(int(size), vocab_size, ModelConfig())
    assert count_parameters(shape, vocab_size) == pytest.approx(size, rel=0.08)
    assert 16 <= shape.d_model / shape.n_layers <= 160 and shape.kv_head < shape.q_head


def test_a_size_keeps_the_keys_that_are_set():
    shape = shape_for(124_000_000, 30_000, ModelConfig(n_layers=24, q_head=10, tie_embeddings=True))
    assert (shape.n_layers, shape.q_head) == (24, 10)
    assert count_parameters(shape, 30_000) == pytest.approx(124e6, rel=0.08)
    counts = {"1.5B": 1.5e9, "124m": 124e6, "300K": 3e5, 7: 7, "auto": None}
    assert {size: ModelConfig(size=size).parameter_count for size in counts} == counts
    with pytest.raises(UserError, match="model.size"):
        get_config("auto", ["model.size=large"])


def test_auto_lands_near_nanochats_depth_12_with_its_compute():
    theirs = ModelConfig(seq_len=2048, d_model=768, n_layers=12, q_head=6, kv_head=6, d_ff=2048)
    flops = 1.3e9 * count_costs(build_skeleton(theirs, 32_768), 2048).flops_per_token
    config = sized(get_config("auto"), flops, 32_768)
    assert count_parameters(config.model, 32_768) == pytest.approx(count_parameters(theirs, 32_768), rel=0.2)
    assert (config.batch_tokens, config.model.d_model, config.model.seq_len) == (2**19, 768, 1024)
    assert 10 <= config.model.n_layers <= 14


def test_a_given_size_gets_a_batch_for_its_length_and_keeps_the_context():
    config = get_config("auto", ["model.size=124M", "training.tokens_per_parameter=10"])
    config = sized(config, 1e15, 32_768)
    assert (config.batch_tokens, config.model.seq_len) == (2**19, ModelConfig().seq_len)


def test_a_batch_that_followed_from_a_size_stays_on_a_resume(base_settings, tmp_path):
    settings = base_settings | {"model": {"size": "40K", "seq_len": 32}, "training": {"tokens_per_parameter": 0.02}}
    straight, broken = (get_config(settings, [f"run_dir={tmp_path / name}", "training.log_every=1"]) for name in "ab")
    train_model(straight)
    Trainer(broken, stop_at=2).fit()
    (resumed := Trainer(broken)).fit()
    assert resumed.config.training.batch_size == 4
    assert_same_run(straight, broken)


def test_tokens_per_parameter_gives_the_length(base_settings, tmp_path):
    settings = base_settings | {"model": {"size": "40K", "seq_len": 32}, "run_dir": str(tmp_path)}
    trainer = Trainer(get_config(settings, ["training.tokens_per_parameter=0.5"]))
    parameters = sum(parameter.numel() for parameter in trainer.model.parameters())
    assert trainer.total_steps == math.ceil(parameters / 2 / 128) and parameters == pytest.approx(40_000, rel=0.1)


def test_the_speedruns_tables_do_not_lengthen_a_run(configure):
    variants = ("standard", "speedrun")
    changes = {"training__tokens_per_parameter": 2, "model__bigram_rows_per_token": 4}
    trainers = [Trainer(configure(each, model__variant=each, **changes)) for each in variants]
    parameters = [sum(parameter.numel() for parameter in each.model.parameters()) for each in trainers]
    assert [each.total_steps for each in trainers] == [math.ceil(2 * parameters[0] / 128)] * 2
    assert parameters[1] > 2 * parameters[0]


def test_minutes_fix_the_steps_once_and_leave_no_trace(configure, monkeypatch):
    measure, measured = lifecycle._seconds_per_token, iter([0.05 / 128, 0.5 / 128])
    monkeypatch.setattr(lifecycle, "_seconds_per_token", lambda *inputs: measure(*inputs) and next(measured))
    timed, fixed = configure("timed", training__max_minutes=0.01), configure("fixed", training__max_steps=12)
    Trainer(timed, stop_at=5).fit()
    assert train_model(timed)["total_steps"] == 12
    train_model(fixed)
    assert_same_run(timed, fixed)


def test_auto_limits_the_epochs_of_a_small_corpus_and_resumes(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(lifecycle, "_seconds_per_token", lambda *_: 1e-6)
    monkeypatch.setattr(recipe, "MOST_EPOCHS", 4)
    data = f"data.train={write_jsonl(tmp_path / 'a.jsonl', prose(60))}"
    straight, broken = (
        get_config("auto", [data, f"run_dir={tmp_path / name}", "runtime.compile=false"]) for name in "ab"
    )
    assert 3 < train_model(straight)["data/epochs"] < 4.6
    assert "more epochs would not help" in capsys.readouterr().err
    Trainer(broken, stop_at=3).fit()
    Trainer(get_config(Path(broken.run_dir, "config.json")), stop_at=5).fit()
    train_model(broken)
    assert_same_run(straight, broken)


def test_the_dry_run_gives_epochs_and_time_also_for_another_card(configure, tokenizer):
    lines = dict(line.split(maxsplit=1) for line in dry_run(configure(training__max_tokens=10**12), card="8xH100"))
    epoch = sum(len(tokenizer.encode(text)) + 2 for text in prose(60))
    assert int(lines["corpus"].split()[1].replace(",", "")) == pytest.approx(epoch, rel=0.01)
    assert "tokens per parameter" in lines["length"]
    seconds = float(lines["FLOPs"].split()[0]) / (8 * 989e12 * 0.4)
    assert lines["time"].startswith(f"roughly {seconds:.0f} seconds on 8xH100: an estimate")
    assert "which fits the 80 GB of each card, in bf16" in lines["memory"]
    with pytest.raises(UserError, match="T4"):
        list(dry_run(configure(), card="abacus"))


@pytest.mark.parametrize(("preset", "verdict"), [("openweb", "fits"), ("speedrun", "fits"), ("1b", "does not fit")])
def test_the_dry_run_says_whether_a_run_fits_a_card(preset, verdict, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"data": get_config().data.model_dump(), "runtime": {}}
    config = get_config(given_settings(get_config(preset)) | settings)
    lines = dict(line.split(maxsplit=1) for line in dry_run(config, card="T4"))
    assert f"which {verdict} the 16 GB of each card, in fp16" in lines["memory"]


def test_the_dry_run_sizes_a_run_whose_data_is_still_to_be_downloaded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = get_config(
        {"model": {"size": "auto"}, "data": get_config().data.model_dump()}, ["training.max_minutes=60"]
    )
    lines = dict(line.split(maxsplit=1) for line in dry_run(config, card="H100"))
    assert "width 768" in lines["model"]


def test_the_reference_settings_download_nothing_for_a_users_own_data(base_settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("data.origin._download", None)
    small = [f"model={json.dumps(base_settings['model'])}", "training.batch_size=4", "training.max_steps=2"]
    config = get_config("openweb", [f"data.train={base_settings['data']['train']}", *small, "runtime.device=cpu"])
    Trainer(config, stop_at=1).fit()
    assert train_model(config)["validation/documents"] > 0 and len(series(config)) == 2
    assert not Path("dataset").exists()


@pytest.mark.parametrize("key", ["train", "validation"])
def test_a_mistyped_file_is_not_downloaded(key, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    origin = f"data.origin.source={json.dumps({'inline': prose(30)})}"
    config = get_config("openweb", [origin, f"data.{key}=my_dta.jsonl", "runtime.device=cpu"])
    for command in (Trainer, lambda config: list(dry_run(config)), lambda config: list(prepare(config))):
        with pytest.raises(UserError, match="my_dta.jsonl does not exist.*data.origin.file_names"):
            command(config)
    assert not list(tmp_path.rglob("*.jsonl*"))
    next(
        prepare(
            get_config(
                "openweb",
                [
                    origin,
                    "data.train=elsewhere/openwebtext_500k_docs.jsonl",
                    "tokenizer.vocab_size=300",
                    "data.origin.validation_documents=5",
                ],
            )
        )
    )
    assert len(Path("elsewhere/openwebtext_500k_docs.jsonl").read_text().splitlines()) == 25
