"""Stop a run again and again, in every way, on one and on two ranks. It must end as an undisturbed one does."""

import argparse
import json
import multiprocessing
import os
import random
import runpy
import signal
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from tqdm import tqdm

from benchmarks.setting import ROOT
from checkpoint import Checkpoint, RunFolder, read_metrics

CHECKPOINT_EVERY = 3
SETTINGS = {
    "model": {"seq_len": 64, "d_model": 64, "n_layers": 2, "dropout": 0.1},
    "tokenizer": {"vocab_size": 512},
    "data": {"train": os.path.join(os.path.dirname(argparse.__file__), "email/*.py"), "text_unit": "paragraph"},
    "training": {"batch_size": 8, "max_steps": 10**5, "log_every": 1, "checkpoint_every": CHECKPOINT_EVERY},
    "runtime": {"device": "cpu", "compile": False},
    "generation": {"max_new_tokens": 4},
}
KILLS = ("kill -9", "kill -9 inside a save")
SIGNALS = {
    "Ctrl-C with a closed pipe": signal.SIGINT,
    "a closed terminal": signal.SIGHUP,
    "SIGTERM": signal.SIGTERM,
    "SIGUSR1": signal.SIGUSR1,
}
BROKEN_LOG = "a log that cannot be written"


def _run_rank(arguments: list[str], environment: dict[str, str], output: Connection) -> None:
    os.environ.update(environment)
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    sys.stdout = open(1, "w")  # noqa: SIM115 (for the life of the process)
    tqdm.set_lock(threading.RLock())  # its default is a semaphore, which each kill would leave behind
    sys.argv = arguments
    runpy.run_path(arguments[0], run_name="__main__")


class Attempt:
    """One start of train.py. Its processes have already imported torch, which would otherwise take most of the time."""

    def __init__(self, folder: RunFolder, ranks: int, *arguments: str) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["training", "torch._dynamo"])
        settings = folder.path.with_suffix(".json")
        settings.write_text(json.dumps(SETTINGS | {"run_dir": str(folder.path)}))
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(ranks)}
        self.output, writer = context.Pipe(duplex=False)
        command = [str(ROOT / "train.py"), "--config", str(settings), *arguments]
        self.processes: list[BaseProcess] = [
            context.Process(target=_run_rank, args=(command, shared | {"RANK": str(rank)}, writer))
            for rank in range(ranks)
        ]
        for process in self.processes:
            process.start()
        writer.close()

    def check_running(self) -> None:
        """Exit with the run's last output if it has ended by itself."""
        if not all(process.is_alive() for process in self.processes):
            sys.exit("The run ended by itself:\n" + os.read(self.output.fileno(), 2**16).decode()[-2000:])

    def finish(self) -> set[int | None]:
        """Wait for all ranks, and return their exit statuses."""
        while not self.output.closed and os.read(self.output.fileno(), 2**16):
            pass
        for process in self.processes:
            process.join()
        return {process.exitcode for process in self.processes}


def _newest_step(folder: RunFolder) -> int:
    for path in folder.checkpoint_paths():
        Checkpoint(path).verify()  # every one must be whole, and not just the newest
    return max((checkpoint.step for checkpoint in folder.checkpoints()), default=0)


def _logged_step(folder: RunFolder) -> int:
    return max((row["step"] for row in read_metrics(folder.path)), default=0)


def _stop_once(folder: RunFolder, ranks: int, way: str, rng: random.Random) -> None:
    """Start the run, stop it in this way, and check that it lost no more than that way may."""
    saved_before, logged_before = _newest_step(folder), _logged_step(folder)
    attempt, log = Attempt(folder, ranks), folder.path / "metrics.jsonl"
    while way != "kill -9" and _logged_step(folder) <= logged_before:  # a plain kill may also hit the start-up
        attempt.check_running()
        time.sleep(0.01)
    while way == "kill -9 inside a save" and not any(folder.path.glob("checkpoints/.*.partial")):
        attempt.check_running()
        time.sleep(0.0005)
    time.sleep(rng.uniform(0, {"kill -9": 2.0, "kill -9 inside a save": 0.008}.get(way, 0.2)))
    attempt.check_running()

    if way in KILLS:
        for process in attempt.processes:
            process.kill()
    elif way in SIGNALS:
        if "closed" in way:
            attempt.output.close()
        os.kill(rng.choice(attempt.processes).pid or 0, SIGNALS[way])
    else:
        os.link(log, kept := log.with_suffix(".kept"))
        (broken := log.with_suffix(".broken")).symlink_to(folder.path)
        broken.replace(log)
    statuses = attempt.finish()
    if way == BROKEN_LOG:
        kept.replace(log)

    saved, logged = _newest_step(folder), _logged_step(folder)
    if way in KILLS:  # one more checkpoint may have been on its way to the disk
        is_right = saved >= saved_before and logged - saved <= 2 * CHECKPOINT_EVERY
    else:
        is_right = saved >= logged and statuses == {1 if way == BROKEN_LOG else 0}
    if not is_right:
        sys.exit(f"After {way}: statuses {statuses}, saved {saved_before} before and {saved} now, logged {logged}.")


def _outcome(folder: RunFolder, ranks: int, last: int) -> tuple[Any, dict[int, float]]:
    Attempt(folder, ranks, "--stop-at", str(last)).finish()
    files = Checkpoint(folder.checkpoint_path(last)).manifest["files"]
    losses = {row["step"]: row["train/loss"] for row in read_metrics(folder.path) if "train/loss" in row}
    return (files["model.safetensors"], files["optimizer.safetensors"]), losses


def main() -> None:
    """Read the command line, and run the trials."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="stops for each number of ranks")
    stops, rng = parser.parse_args().kills, random.Random(0)
    os.environ["OMP_NUM_THREADS"] = "1"
    for ranks in (1, 2):
        ways = rng.choices([*KILLS, *KILLS, *SIGNALS, BROKEN_LOG], k=stops)
        with tempfile.TemporaryDirectory() as scratch:
            stopped, straight = RunFolder(f"{scratch}/stopped"), RunFolder(f"{scratch}/straight")
            for way in ways:
                _stop_once(stopped, ranks, way, rng)
            last = _newest_step(stopped) + 10
            (files, losses), (expected_files, expected_losses) = (
                _outcome(folder, ranks, last) for folder in (stopped, straight)
            )
        unlogged = len(expected_losses) - len(losses)  # a broken log misses the step at which it broke
        if (
            files != expected_files
            or not losses.items() <= expected_losses.items()
            or unlogged > ways.count(BROKEN_LOG)
        ):
            sys.exit("The stopped run differs from the undisturbed one.")
        print(f"{ranks} rank(s), {dict(Counter(ways))}: after {last} steps, all is bit-equal.", flush=True)


if __name__ == "__main__":
    main()
