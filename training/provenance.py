"""What a run records of itself at each start: settings, tokenizer, code and library versions."""

import json
import platform
import subprocess
import sys
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

import torch

from checkpoint import write_atomically
from training.logs import append_line
from training.plan import Plan

ROOT = Path(__file__).parents[1]
LIBRARIES = ("firstlight", "numpy", "tokenizers", "safetensors", "pydantic", "tensorboard", "datasets", "peft")


def git(*arguments: str) -> str | None:
    """None for an installed copy, or where git is missing."""
    if not (ROOT / ".git").exists():
        return None
    try:
        return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, check=True).stdout.decode(
            errors="replace"
        )
    except (OSError, subprocess.CalledProcessError):
        return None


def version_of(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None


def record_start(folder: Path, plan: Plan, step: int) -> None:
    write_atomically(folder / "config.json", plan.config.model_dump_json(indent=2) + "\n")
    users_file = plan.config.tokenizer.file
    if not (users_file and Path(users_file).resolve() == (folder / "tokenizer.json").resolve()):
        write_atomically(folder / "tokenizer.json", plan.tokenizer.definition)
    commit = git("rev-parse", "HEAD")
    versions = {"python": platform.python_version(), "torch": torch.__version__}  # its metadata may omit the build
    record = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "step": step,
        "command": sys.argv,
        "git_commit": commit and commit.strip(),
        "git_diff": git("diff", "--no-ext-diff", "HEAD"),
        "versions": versions | {name: version_of(name) for name in LIBRARIES},
    }
    append_line(folder / "provenance.jsonl", json.dumps(record))
