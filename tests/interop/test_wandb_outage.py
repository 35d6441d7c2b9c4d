"""Weights & Biases' own client, against a port of ours on which nothing answers."""

import re
import socket
from pathlib import Path

import wandb

from training import train_model


def test_a_run_goes_on_offline_and_says_how_to_send_it_later(configure, monkeypatch, tmp_path, capsys, request):
    request.addfinalizer(wandb.teardown)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        settings = {"BASE_URL": f"http://127.0.0.1:{closed.getsockname()[1]}", "API_KEY": "0" * 40, "MODE": "online"}
        settings |= {"INIT_TIMEOUT": 0.5, "ERROR_REPORTING": "false"}
        for name, value in (settings | dict.fromkeys(("DATA_DIR", "CONFIG_DIR", "CACHE_DIR"), tmp_path)).items():
            monkeypatch.setenv(f"WANDB_{name}", str(value))
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        assert train_model(config := configure(logging__wandb="mine", training__max_steps=2))["step"] == 2
    folder = Path(re.search(r"Send it later: wandb sync (\S+)", capsys.readouterr().err)[1])
    run_id = Path(config.run_dir, ".wandb-id").read_text()
    assert b"train/loss" in (folder / f"run-{run_id}.wandb").read_bytes()
