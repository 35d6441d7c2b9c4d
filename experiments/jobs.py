"""One run in a process of its own, on its own share of the machine, so that a failure ends only itself."""

import json
import os
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch

from checkpoint import read_metrics, write_atomically
from checkpoint.folder import checksum
from config import Config, RunError, given_settings, notice
from config.signals import StopSignals
from training.provenance import ROOT

Share = dict[str, str]  # the environment variables that confine a run. With none, it has the whole machine.


class Result(NamedTuple):
    """A finished run has a curve, and its last figures by their names in results.json."""

    tokens: list[int]
    seconds: list[float]
    scores: list[float]  # bits per byte, or under `grpo` the reward
    final: dict[str, Any]


def share_machine(jobs: int, device: str) -> list[Share]:
    """Make up to `jobs` shares, each with cores of its own, and a card of its own if the runs use CUDA."""
    cores = sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))
    cards = torch.cuda.device_count() if device in ("auto", "cuda") else 0
    count = min(jobs, len(cores), cards or jobs)
    if count == 1 or device.startswith(("cuda:", "mps")) or (device == "auto" and torch.backends.mps.is_available()):
        return [{}]
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, torch.get_num_threads() // count))
    shares = [{"CORES": str(cores[index::count]), "OMP_NUM_THREADS": threads} for index in range(count)]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    for index, share in enumerate(shares[:cards]):
        share["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index] if visible else str(index)
    return shares


def run_one(config: Config, code: Path = ROOT, share: Share | None = None, stop: StopSignals | None = None) -> Result:
    """Train with the train.py in `code`, unless the run has finished with these settings and this tokenizer."""
    folder = Path(config.run_dir)
    marker = folder / ".finished"
    settings = json.dumps(given_settings(config), indent=2)
    tokenizer = Path(config.tokenizer.file or "").expanduser()  # which this very run may be about to make

    def inputs() -> str:
        return settings + (checksum(tokenizer) if tokenizer.is_file() else "")

    if not marker.exists() or marker.read_text() != inputs():
        notice(f"== {folder}")
        write_atomically(folder.with_suffix(".json"), settings)
        run_job(folder.with_suffix(".json"), code, share or {}, stop or StopSignals())
    result = read_result(folder)
    write_atomically(marker, inputs())
    return result


def run_job(settings: Path, code: Path, share: Share, stop: StopSignals) -> None:
    """Run train.py from our working directory. After a stop signal, wait until it has saved."""
    child = Path(__file__).with_name("child.py")
    command = [sys.executable, "-P", child, os.getpid(), code / "train.py", "--config", settings]
    path = os.pathsep.join(filter(None, (str(code), os.environ.get("PYTHONPATH"))))
    environment = os.environ | share | {"PYTHONPATH": path}
    log = settings.with_suffix(".log")
    with log.open("wb") if share else nullcontext(2) as output:  # the lines of several processes would mingle
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, env=environment)
    if share and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(process.pid, json.loads(share["CORES"]))
    while process.poll() is None and not stop.heard:
        time.sleep(0.1)
    process.terminate()
    if process.wait():
        raise RunError(f"train.py exited with status {process.returncode}" + (f". See {log}" if share else ""))


def read_result(folder: Path) -> Result:
    """Read the validations and the costs of a finished run."""
    steps: dict[int, dict[str, Any]] = {}
    for row in read_metrics(folder):
        steps.setdefault(row["step"], {}).update(row)
    score = "reward" if any("validation/reward" in row for row in steps.values()) else "bits_per_byte"
    rows = [row for row in steps.values() if row.get(f"validation/{score}") is not None and "train/tokens" in row]
    if not rows or rows[-1]["step"] != rows[-1]["total_steps"]:
        raise RunError(f"{folder} has no validation/{score} at its last step")
    tokens = [row["train/tokens"] for row in rows]
    seconds = [row["speed/train_seconds"] for row in rows]
    scores = [row[f"validation/{score}"] for row in rows]
    final = json.loads((folder / ".costs.json").read_bytes())
    final |= {
        score: scores[-1],
        "steps": rows[-1]["step"],
        "tokens": tokens[-1],
        "flops": tokens[-1] * final["flops_per_token"],
        "seconds": seconds[-1],
        "step_seconds": seconds[-1] / rows[-1]["step"],
        "tokens_per_second": tokens[-1] / seconds[-1],
        "epochs": max((value for name, value in rows[-1].items() if name.endswith("/epochs")), default=0),
        "validation_bytes": rows[-1].get("validation/bytes", 0),
    }
    return Result(tokens, seconds, scores, final)
