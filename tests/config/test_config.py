import json

import pytest
import torch
from fixtures import ROOT

from config import UserError, get_config
from config.loading import PRESETS
from model import build_model
from tools.settings_page import settings_page


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.n_layer=2", "unknown key model.n_layer. Did you mean model.n_layers"),
        ("training.lr=0.1", "Did you mean optimizer.lr"),
        ("trainig.max_steps=1", "Did you mean training"),
        ('data.train={"path": "a", "wieght": 1}', "data.train.wieght. Did you mean weight"),
        ('data.train=[{"path": "a", "weight": 1}, "b"]', "every source"),
        ("data.train=7", "data.train"),
        ("model.kv_head=3", r"model.q_head \(4\) must be a multiple of model.kv_head \(3\)"),
        ("model.d_model=30", "model.d_model.*model.q_head"),
        ("model.d_model=12", "even head_dim"),
        ("training.batch_size=0", "training.batch_size"),
        ("optimizer.lr=NaN", "optimizer.lr"),
        ('training={"max_steps": 1, "num_epochs": 1}', "max_steps and num_epochs"),
        ("lora={}", "init_from"),
        ("seed", "section.key=value"),
    ],
)
def test_mistakes_are_named(override, message):
    with pytest.raises(UserError, match=message):
        get_config({"data": {"train": "a"}}, [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [('{\n"seed": 1\n"x": 2}', "line 3"), ('{"seed": 1, "seed": 2}', "twice")],
)
def test_broken_files_are_named(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(UserError, match=f"a.json.*{message}"):
        get_config(tmp_path / "a.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings_and_the_default_run_folder(tmp_path, encoding):
    (tmp_path / "mine.config.json").write_text('{"data": {"train": "café"}}', encoding=encoding)
    config = get_config(tmp_path / "mine.config.json")
    assert (config.data.train, config.run_dir) == ("café", "runs/mine")


def test_a_new_length_replaces_the_old_one():
    training = get_config("openweb", ["training.max_steps=5"]).training
    assert (training.max_steps, training.max_tokens) == (5, None)


def test_a_flat_file_gets_the_old_recipe(tmp_path):
    flat = {"N": 3, "lr": 1e-4, "train": "a", "test": "b", "model_folder": "w", "model_basename": "m", "preload": None}
    (tmp_path / "old.json").write_text(json.dumps(flat))
    config = get_config(tmp_path / "old.json")
    assert (config.model.n_layers, config.data.validation, config.run_dir) == (3, "b", "w")
    optimizer = config.optimizer
    assert (optimizer.name, optimizer.lr, optimizer.schedule, optimizer.betas) == (
        "adamw",
        1e-4,
        "constant",
        (0.9, 0.95),
    )
    assert config.training.label_smoothing == 0.05
    assert (config.training.stages, config.training.softmax_sample, config.runtime.precision) == ([], 0, "fp16")


def test_flat_keys_beside_sections_keep_our_recipe_and_may_not_conflict():
    config = get_config({"d_model": 64, "data": {"train": "a"}})
    assert (config.model.d_model, config.optimizer.name) == (64, "muon")
    with pytest.raises(UserError, match="model.d_model"):
        get_config({"d_model": 64, "model": {"d_model": 32}, "data": {"train": "a"}})


def test_presets_have_their_stated_sizes():
    millions = {}
    for name in PRESETS.keys() - {"auto"}:
        config = get_config(name, ["model.bigram_rows_per_token=4"])
        with torch.device("meta"):
            millions[name] = round(
                sum(p.numel() for p in build_model(config.model, config.tokenizer.vocab_size).parameters()) / 1e6
            )
    assert millions == {
        "demo": 1,
        "race": 2,
        "fp16-16gb": 55,
        "openweb": 122,
        "350m": 351,
        "1b": 1025,
        "speedrun": 260,
        "fineweb": 162,
    }


def test_the_settings_page_is_current():
    assert (ROOT / "docs/settings.md").read_text() == settings_page() + "\n", "run: make docs"


def test_an_object_merges_into_its_section_but_replaces_a_source():
    config = get_config("openweb", ['model={"n_layers": 2}', 'training={"max_steps": 3}', 'data.train={"inline": "a"}'])
    assert (config.model.n_layers, config.model.d_model) == (2, 768)
    assert (config.training.max_steps, config.training.max_tokens, config.training.batch_size) == (3, None, 256)
    sets = get_config({"data": {"train": "a", "validation": {"x": "x"}}}, ['data.validation={"y": "y"}'])
    assert sets.data.validation == {"y": "y"}


@pytest.mark.parametrize("depth", [30, 900, 100_000])
def test_deep_nesting_is_refused_with_the_limit(tmp_path, depth):
    nested = "[" * depth + "]" * depth
    (tmp_path / "a.json").write_text(f'{{"data": {{"train": {nested}}}}}')
    for arguments in ((tmp_path / "a.json",), ("demo", [f"data.train={nested}"]), (None, ["a." * depth + "a=1"])):
        with pytest.raises(UserError, match="nested too deeply.*20 levels"):
            get_config(*arguments)


def test_the_reference_run_keeps_fp16_and_gives_way_to_a_base_model():
    assert [get_config(name).runtime.precision for name in (None, "openweb", "demo")] == ["fp16", "fp16", "auto"]
    tuned = get_config(overrides=["training.init_from=a"])
    assert not tuned.model.model_fields_set and not tuned.tokenizer.model_fields_set and tuned.data.origin
    assert get_config(overrides=["training.init_from=null"]).model.d_model == 768
    own_data = get_config(overrides=["training.init_from=a", "data.train=b"])
    assert own_data.data.origin is None and own_data.training.max_tokens is None
