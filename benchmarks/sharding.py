"""Memory for each rank under DDP and under FSDP2, through a start, a save and a resume."""

import argparse
import json
import os
import subprocess
import sys
import tempfile

from benchmarks.setting import ROOT, hardware, peak_memory, table
from checkpoint import local_part
from config import get_config
from training import Trainer

SETTINGS = [
    'model={"seq_len": 32, "d_model": 512, "n_layers": 24, "q_head": 8, "kv_head": 2, "d_ff": 1536}',
    "training.batch_size=4",
    "training.max_steps=100",
    "tokenizer.sample_bytes=500000",
]


def one_rank(run_dir: str, strategy: str, stop_at: str) -> None:
    """Train as one rank, and print its memory as JSON."""
    config = get_config("demo", [*SETTINGS, f"run_dir={run_dir}", f"runtime.strategy={strategy}"])
    trainer = Trainer(config, stop_at=int(stop_at))
    trainer.fit()
    weights = list(trainer.model.parameters())
    moments = [tensor for state in trainer.optimizer.state.values() for tensor in state.values()]
    tensors = [*weights, *(weight.grad for weight in weights), *moments]
    held = sum(local_part(tensor).nbytes for tensor in tensors)
    os.write(1, json.dumps({"held": held, "peak": peak_memory(trainer.plan.precision.device)}).encode() + b"\n")


def main() -> None:
    """Read the command line, and run."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", default="2")
    ranks, rows = parser.parse_args().ranks, []
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    torchrun += ["--nproc-per-node", ranks, "-m", "benchmarks.sharding", "child"]
    for strategy in ("ddp", "fsdp"):
        with tempfile.TemporaryDirectory() as folder:
            peaks = []
            for stop_at in ("1", "2"):
                command = [*torchrun, folder, strategy, stop_at]
                output = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
                reports = [json.loads(line) for line in output.splitlines()]
                peaks.append(max(report["peak"] for report in reports))
        rows.append((strategy, *(f"{size / 1e9:.2f} GB" for size in (reports[0]["held"], *peaks))))
    header = ("Strategy", "Weights, gradients, optimizer", "Peak: start and save", "Peak: resume and save")
    print(f"\n{ranks} ranks on {hardware()}\n\n{table(header, rows)}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["child"]:
        one_rank(*sys.argv[2:])
    else:
        main()
