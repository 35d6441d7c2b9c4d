"""Kill one rank of a run on two torchrun agents, which stand for two nodes, and count how often the run recovers."""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

from benchmarks.setting import ROOT
from checkpoint import read_metrics

STEPS = 60
SETTINGS = {
    "model": {"seq_len": 32, "d_model": 32, "n_layers": 1},
    "tokenizer": {"vocab_size": 300},
    "data": {"train": os.path.join(os.path.dirname(argparse.__file__), "email/*.py"), "text_unit": "paragraph"},
    "training": {"batch_size": 4, "max_steps": STEPS, "log_every": 1, "checkpoint_every": 4},
    "runtime": {"device": "cpu", "compile": False, "rank_timeout_seconds": 60},
    "generation": {"max_new_tokens": 1},
}


def recovers(folder: Path, victim: int) -> bool:
    """Whether the run reaches its end after the rank of agent `victim` is killed."""
    run_dir, settings = folder / "run", folder / "settings.json"
    settings.write_text(json.dumps(SETTINGS | {"run_dir": str(run_dir)}))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        endpoint = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=3", "--rdzv-backend=c10d"]
    command += [f"--rdzv-endpoint={endpoint}", "--local-addr=127.0.0.1", "train.py", f"--config={settings}"]
    with ExitStack() as stack:
        log = stack.enter_context(open(folder / "log", "w"))
        agents = [stack.enter_context(subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log)) for _ in range(2)]
        for agent in agents:
            stack.callback(agent.terminate)
        while len(read_metrics(run_dir)) < 10:
            if agents[0].poll() is not None:
                sys.exit("The run ended before the kill:\n" + (folder / "log").read_text()[-2000:])
            time.sleep(0.005)
        psutil.Process(agents[victim].pid).children()[0].kill()
        try:
            statuses = [agent.wait(300) for agent in agents]
        except subprocess.TimeoutExpired:
            return False
    resumed = "Resuming from step" in (folder / "log").read_text()
    return statuses == [0, 0] and resumed and read_metrics(run_dir)[-1]["step"] == STEPS


def main() -> None:
    """Read the command line, and run the trials."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=10)
    trials, recovered = parser.parse_args().trials, 0
    for trial in range(trials):
        with tempfile.TemporaryDirectory() as folder:
            if recovers(Path(folder), victim=trial % 2):
                recovered += 1
            else:
                print(Path(folder, "log").read_text()[-4000:], file=sys.stderr)
        print(f"{recovered} of {trial + 1} runs recovered.", flush=True)
    sys.exit(recovered < trials)


if __name__ == "__main__":
    main()
