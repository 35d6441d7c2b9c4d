"""A peft export holds no local path, and is refused if peft would compute something else."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from config import UserError
from interop import export_model, load_model
from training import Trainer

TOKENS = torch.arange(40).view(2, 20)


@pytest.fixture(scope="module")
def base(trained_run, tmp_path_factory):
    return export_model(trained_run, "transformers", tmp_path_factory.mktemp("base") / "base")


@pytest.fixture
def tune(configure, base):
    """Trains a LoRA run for one step and a branch of it for another, and returns their folders."""

    def train(base=base, **model):
        parent = configure("parent", training__init_from=base, lora={}, model=model, optimizer__lr=0.05)
        Trainer(parent, stop_at=1).fit()
        Trainer(branch := configure("branch", training__resume_from=parent.run_dir, model={}), stop_at=2).fit()
        return Path(parent.run_dir), Path(branch.run_dir)

    return train


def test_a_branch_loads_onto_its_base_and_a_longer_context_alone_is_no_obstacle(tune, base, tmp_path):
    _, branch = tune(seq_len=64, rope_theta=128.0)  # which is the base's own
    out = export_model(branch, "peft", tmp_path / "out")
    adapted = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), out)
    torch.testing.assert_close(adapted(TOKENS).logits, load_model(branch)[0](TOKENS), atol=1e-4, rtol=0)
    assert json.loads((out / "adapter_config.json").read_text())["base_model_name_or_path"] is None
    assert not any(str(base.parent).encode() in file.read_bytes() for file in out.iterdir())


def test_a_raised_rotary_base_is_refused_and_so_is_a_base_that_is_gone(tune, base, tmp_path):
    runs = tune(copy := shutil.copytree(base, tmp_path / "base"), seq_len=64, rope_theta=5000.0)
    for run in runs:
        with pytest.raises(UserError, match="rope_theta from 128 to 5000.*--format transformers"):
            export_model(run, "peft", tmp_path / "out")
    shutil.rmtree(copy)
    with pytest.raises(UserError, match="is not here.*--format transformers"):
        export_model(runs[0], "peft", tmp_path / "out")


def test_a_base_that_is_a_run_is_refused_with_the_way_that_works(tune, trained_run, tmp_path):
    run, _ = tune(trained_run)
    with pytest.raises(UserError, match="peft cannot load.*--format transformers.*export the base model first"):
        export_model(run, "peft", tmp_path / "out")
    merged = AutoModelForCausalLM.from_pretrained(export_model(run, "transformers", tmp_path / "out"))
    torch.testing.assert_close(merged(TOKENS).logits, load_model(run)[0](TOKENS), atol=1e-4, rtol=0)


def test_a_base_whose_relative_path_is_gone_is_not_looked_for_on_the_hub(tune, base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run, _ = tune(shutil.copytree(base, "models/base"))
    shutil.rmtree("models")
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: str(base))
    with pytest.raises(UserError, match="is not here"):
        export_model(run, "peft", tmp_path / "out")
