"""Weights & Biases' own client, offline or against a port of ours on which nothing answers."""

import re
import socket
import sys
from pathlib import Path

import pytest
import wandb
from fixtures import ROOT, write_jsonl

from training import train_model


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}"
        settings = {"BASE_URL": address, "X_STATS_COREWEAVE_METADATA_BASE_URL": address, "API_KEY": "0" * 40}
        settings |= {"MODE": "offline", "INIT_TIMEOUT": 20, "ERROR_REPORTING": "false"}
        for name, value in (settings | dict.fromkeys(("DATA_DIR", "CONFIG_DIR", "CACHE_DIR"), tmp_path)).items():
            monkeypatch.setenv(f"WANDB_{name}", str(value))
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        yield
        wandb.teardown()


def what_would_be_sent(config):
    """`wandb sync` sends the run's log and its folder `files`. The log's blocks of 32 KiB have 7-byte headers."""
    wandb.teardown()
    (run,) = Path(config.run_dir).glob("wandb/offline-run-*")
    log = next(run.glob("*.wandb")).read_bytes()
    joined = b"".join(log[start + 7 : start + 32768] for start in range(0, len(log), 32768))
    return joined + b"".join(file.read_bytes() for file in run.glob("files/**/*") if file.is_file())


def test_no_text_and_no_path_is_sent_unless_samples_are_asked_for(configure, trained_run, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(tmp_path / "train.py"), "--set", "data.train=secret"])
    (tmp_path / "secret").mkdir()
    chats = write_jsonl(tmp_path / "secret/chat.jsonl", [{"question": "Secret?", "answer": "No"}] * 8)
    settings = {"logging__wandb": "mine", "training__max_steps": 2, "generation__stop": ["secret stop"]}
    chat = {"data": {"train": chats, "validation": chats, "format": "chat"}, "training__init_from": trained_run}
    text = {"data__train": {"inline": "A secret heron. " * 40}, "logging__sample_prompts": ["A secret"]}
    for config in (configure("chat", **settings, **chat), configure("text", **settings, **text)):
        train_model(config)
        sent = what_would_be_sent(config)
        assert b"validation/loss" in sent and b"d_model" in sent and b"batch_size" in sent
        for private in ("secret", "Secret", tmp_path.parent, ROOT, sys.prefix):
            assert str(private).encode() not in sent
    train_model(asked := configure("asked", **settings, **chat, logging__wandb_samples=True))
    assert b"Secret?" in what_would_be_sent(asked)


def test_a_run_goes_on_offline_and_says_how_to_send_it_later(configure, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "0.5")
    assert train_model(config := configure(logging__wandb="mine", training__max_steps=2))["step"] == 2
    folder = Path(re.search(r"Send it later: wandb sync (\S+)", capsys.readouterr().err)[1])
    run_id = Path(config.run_dir, ".wandb-id").read_text()
    assert b"train/loss" in (folder / f"run-{run_id}.wandb").read_bytes()
