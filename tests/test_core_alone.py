"""The core stands without the add-ons."""

import shutil

from fixtures import ROOT, saved_steps, series, settings_file
from forked import run_forked

from training import train_model

CORE = ("config", "tokenizer", "model", "data", "checkpoint", "launch", "training")


def test_a_copy_without_the_add_ons_pretrains_validates_samples_saves_and_resumes(configure, tmp_path):
    fork = tmp_path / "fork"
    for package in CORE:
        shutil.copytree(ROOT / package, fork / package)
    shutil.copy(ROOT / "train.py", fork)
    changes = {"tokenizer": {"vocab_size": 300}, "logging__sample_prompts": ["A heron"]}
    config = configure(**changes)
    run_forked("train.py", "--config", settings_file(config), "--stop-at", 5, cwd=fork)
    assert saved_steps(config) == [5]
    output, errors = run_forked("train.py", "--config", settings_file(config), cwd=fork)
    assert "Resuming from step 5" in errors and "bits per byte" in output and "| A heron" in output
    train_model(straight := configure("straight", **changes))
    assert series(config) == series(straight)
