import json
import os
import sys

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the models are tiny, and the tests run side by side
if sys.platform != "win32":  # where the loopback interface has no fixed name
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")

import pytest
import torch
from fixtures import prose, write_jsonl
from hypothesis import HealthCheck, settings

from config import TokenizerConfig, get_config
from tokenizer import train_tokenizer
from training import train_model

settings.register_profile(
    "quick", max_examples=20, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(scope="session")
def tokenizer():
    return train_tokenizer(prose(200), TokenizerConfig(vocab_size=300))


@pytest.fixture(scope="session")
def base_settings(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("corpus")
    (folder / "tokenizer.json").write_text(tokenizer.definition)
    return {
        "model": {"seq_len": 32, "d_model": 32, "n_layers": 2, "q_head": 4, "kv_head": 2, "d_ff": 64},
        "tokenizer": {"file": str(folder / "tokenizer.json")},
        "data": {
            "train": write_jsonl(folder / "train.jsonl", prose(60)),
            "validation": write_jsonl(folder / "validation.jsonl", prose(5, seed=1)),
        },
        "training": {"batch_size": 4, "max_steps": 12, "log_every": 1, "validate_every": 500},
        "runtime": {"device": "cpu", "compile": False, "cpu_precision": "fp32"},
        "generation": {"max_new_tokens": 4},
    }


@pytest.fixture
def configure(base_settings, tmp_path):
    """configure("a", training__max_steps=3) is a tiny run in the folder a, with one setting changed."""

    def make(name="run", **changes):
        sections = {key: changes.pop(key) for key in list(changes) if key in base_settings}  # which they replace
        overrides = [f"{key.replace('__', '.')}={json.dumps(value, default=str)}" for key, value in changes.items()]
        return get_config(
            base_settings | json.loads(json.dumps(sections, default=str)) | {"run_dir": str(tmp_path / name)}, overrides
        )

    return make


@pytest.fixture(scope="session")
def trained_run(base_settings, tmp_path_factory):
    """The folder of a finished run. Tests must not change it."""
    folder = tmp_path_factory.mktemp("trained") / "run"
    train_model(get_config(base_settings | {"run_dir": str(folder)}, ["training.max_steps=40"]))
    return folder
