"""Each run is a process of its own, on its own share of the machine, so that one failure ends only itself."""

import os
import subprocess
import sys
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch

from config import RunError
from config.signals import StopSignals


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


def run_job(settings: Path, code: Path, slot: Slot, signals: StopSignals) -> None:
    """Run the train.py in `code`, from our working directory. After a stop signal, wait until it has saved."""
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
