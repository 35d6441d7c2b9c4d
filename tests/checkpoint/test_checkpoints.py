import errno
import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from fixtures import (
    ROOT,
    assert_same_run,
    saved_steps,
)

from checkpoint import RunFolder, tensors
from checkpoint.folder import checksum
from config import RunError, UserError
from evaluation import evaluate_model
from interop import load_model
from training import Trainer, train_model


def test_the_last_the_best_and_the_milestones_are_kept(configure):
    every_step = {"training__checkpoint_every": 1, "training__keep_last": 2, "optimizer__schedule": "constant"}
    config = configure(training__max_steps=10, training__validate_every=1, **every_step)
    trainer = Trainer(config)
    validate = trainer.method.validate
    trainer.method.validate = lambda: validate() | {"validation/loss": abs(trainer.step - 8)}
    trainer.fit()
    assert saved_steps(config) == [8, 9, 10]
    train_model(config := configure("percent", training__checkpoint_percent=25, **every_step))
    assert saved_steps(config) == [3, 6, 9, 11, 12]
    train_model(config := configure("minutes", training__checkpoint_minutes=1e-9, optimizer__schedule="constant"))
    assert saved_steps(config) == [10, 11, 12]


def test_a_damaged_checkpoint_falls_back_and_is_set_aside(configure, capsys):
    straight, config = configure("straight"), configure(training__checkpoint_every=4)
    train_model(straight)
    Trainer(config, stop_at=8).fit()
    weights = Path(config.run_dir, "checkpoints/step-00000008/model.safetensors")
    weights.write_bytes(weights.read_bytes()[: weights.stat().st_size // 2])
    train_model(config)
    assert "fails its checksum. Falling back" in capsys.readouterr().err
    assert Path(config.run_dir, "checkpoints/damaged-1-step-00000008").exists()
    assert_same_run(straight, config)


def test_a_missing_tensor_and_an_unknown_version_are_errors(trained_run, tmp_path):
    moved = shutil.copytree(trained_run / "checkpoints/step-00000040", tmp_path / "moved")
    weights, manifest = (
        safetensors.torch.load_file(moved / "model.safetensors"),
        json.loads((moved / "manifest.json").read_text()),
    )
    assert torch.equal(load_model(moved)[0].norm.weight, weights.pop("norm.weight"))
    safetensors.torch.save_file({name: weight.clone() for name, weight in weights.items()}, moved / "model.safetensors")
    manifest["files"]["model.safetensors"] = checksum(moved / "model.safetensors")
    for changes, message in (({}, "norm.weight is absent"), ({"format_version": 99}, "format version 99")):
        (moved / "manifest.json").write_text(json.dumps(manifest | changes))
        with pytest.raises(UserError, match=message):
            load_model(moved)
    with pytest.raises(UserError, match=r"\.pt files"):
        load_model(tmp_path / "model_03.pt")


def test_a_full_disk_leaves_earlier_checkpoints_whole(configure, monkeypatch):
    def fill(named, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    Trainer(config := configure(), stop_at=2).fit()
    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space left"):
        patch.setattr(tensors, "save_file", fill)
        train_model(config)
    assert [path.name for path in Path(config.run_dir, "checkpoints").iterdir()] == ["step-00000002"]
    assert train_model(config)["step"] == 12


def test_a_checkpoint_without_its_optimizer_can_still_be_evaluated(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/formats/version-1", tmp_path / "old"))
    whole = evaluate_model("run")
    Path("run/checkpoints/step-00000004/optimizer.safetensors").unlink()
    assert evaluate_model("run") == whole


def test_nothing_is_pruned_while_the_log_that_names_the_best_cannot_be_read(configure):
    train_model(
        config := configure(training__max_steps=3, training__checkpoint_every=1, optimizer__schedule="constant")
    )
    log, before = Path(config.run_dir, "metrics.jsonl"), saved_steps(config)
    log.unlink()
    log.mkdir()
    RunFolder(config.run_dir).prune(keep_last=1)
    assert saved_steps(config) == before == [1, 2, 3]
