"""One run in a process of its own, on its own share of the machine, so that a failure ends only itself."""

import json
import os
import subprocess
import sys
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from checkpoint import read_metrics, write_atomically
from checkpoint.folder import checksum
from config import Config, RunError, given_settings, notice
from config.signals import StopSignals
from training.provenance import ROOT


@dataclass(frozen=True)
class Result:
    """A finished run's curve, and its last figures by their names in results.json."""

    tokens: list[int]
    seconds: list[float]
    scores: list[float]  # bits per byte, or under `grpo` the reward
    final: dict[str, Any]


@dataclass(frozen=True)
class Slot:
    """The share of the machine that one process gets. By default, that is all of it."""

    cores: list[int] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)


def share_machine(jobs: int, device: str) -> list[Slot]:
    """Make up to `jobs` slots, each with cores of its own, and a card of its own if the runs use CUDA."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))
    cards = [str(index) for index in range(torch.cuda.device_count() if device in ("auto", "cuda") else 0)]
    if cards and os.environ.get("CUDA_VISIBLE_DEVICES"):
        cards = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[: len(cards)]
    has_one_device = device.startswith(("cuda:", "mps")) or (device == "auto" and torch.backends.mps.is_available())
    count = min(jobs, len(cores), len(cards) or jobs)
    if has_one_device or count == 1:
        return [Slot()]
    threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(max(1, torch.get_num_threads() // count))}
    return [
        Slot(cores[index::count], threads | ({"CUDA_VISIBLE_DEVICES": cards[index]} if cards else {}))
        for index in range(count)
    ]


def run_one(config: Config, code: Path = ROOT, slot: Slot | None = None, signals: StopSignals | None = None) -> Result:
    """Train with the train.py in `code`, unless the run has finished with these settings and this tokenizer."""
    folder = Path(config.run_dir)
    marker = folder / ".finished"
    settings = json.dumps(given_settings(config), indent=2)
    tokenizer = Path(config.tokenizer.file or "").expanduser()  # which this very run may be about to make
    if not marker.exists() or marker.read_text() != settings + (checksum(tokenizer) if tokenizer.is_file() else ""):
        notice(f"== {folder}")
        write_atomically(folder.with_suffix(".json"), settings)
        run_job(folder.with_suffix(".json"), code, slot or Slot(), signals or StopSignals())
    result = _read_result(config)
    write_atomically(marker, settings + (checksum(tokenizer) if tokenizer.is_file() else ""))
    return result


def run_job(settings: Path, code: Path, slot: Slot, signals: StopSignals) -> None:
    """Run train.py from our working directory. After a stop signal, wait until it has saved."""
    child = [sys.executable, "-P", str(Path(__file__).with_name("child.py")), str(os.getpid())]
    command = [*child, str(code / "train.py"), "--config", str(settings)]
    path = os.pathsep.join(filter(None, (str(code), os.environ.get("PYTHONPATH"))))
    environment = os.environ | slot.environment | {"PYTHONPATH": path}
    log = settings.with_suffix(".log") if slot.cores else None  # the lines of several processes would mingle
    with log.open("wb") if log else nullcontext(2) as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
    if slot.cores and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(process.pid, slot.cores)
    while process.returncode is None and not signals.heard:
        with suppress(subprocess.TimeoutExpired):
            process.wait(timeout=0.1)
    process.terminate()
    if process.wait():
        last_line = log.read_text("utf-8", errors="replace").strip().splitlines()[-1:] if log else []
        raise RunError(": ".join([f"train.py exited with status {process.returncode}", *last_line]))


def _read_result(config: Config) -> Result:
    folder = Path(config.run_dir)
    steps: dict[int, dict[str, Any]] = {}
    for row in read_metrics(folder):
        steps.setdefault(row["step"], {}).update(row)
    score = "reward" if config.grpo else "bits_per_byte"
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
