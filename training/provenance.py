"""What a run records of itself at each start: settings, tokenizer, code and library versions."""

import hashlib
import json
import os
import platform
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from checkpoint import write_atomically
from launch import Plan
from training.logs import append_line, timestamp

ROOT = Path(__file__).parents[1]
LIBRARIES = ("firstlight", "numpy", "tokenizers", "safetensors", "pydantic", "tensorboard", "datasets", "peft")
NOT_TRAINING_CODE = ("benchmarks", "experiments", "firstlight", "tests")
SOURCE_SUFFIXES = (".py", ".c", ".cpp", ".h", ".cu", ".cuh")
ORIGIN_FILE = ".origin.json"  # in a sweep's copy of the code: the git state that it was copied from


def code_hash() -> str:
    """Hash all the source that a run's results can depend on."""
    packages = [path.parent for path in sorted(ROOT.glob("*/__init__.py")) if path.parent.name not in NOT_TRAINING_CODE]
    files = [ROOT / "train.py", *(file for package in packages for file in sorted(package.rglob("*.py")))]
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()[:16]


def git(root: Path, *arguments: str) -> bytes | None:
    """Run git, and return its output. That is None if it fails, for an installed copy, or where git is missing."""
    if not (root / ".git").exists():
        return None
    command = ["git", "-c", "diff.autoRefreshIndex=false", *arguments]  # or else a diff would rewrite the index
    try:
        return subprocess.run(command, cwd=root, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None


def git_files(root: Path, *kinds: str) -> list[str]:
    """List the existing files that git does not ignore. The kinds are `--cached` for tracked ones, and `--others`."""
    names = os.fsdecode(git(root, "ls-files", "-z", "--exclude-standard", *kinds) or b"").split("\0")
    return [name for name in names if (root / name).is_file()]


def git_state(root: Path) -> dict[str, Any]:
    """Return what it takes to restore this code: the commit, the diff, and the text of each untracked source file."""
    if (root / ORIGIN_FILE).exists():
        return json.loads((root / ORIGIN_FILE).read_bytes())
    commit = git(root, "rev-parse", "HEAD")
    diff = git(root, "diff", "--no-ext-diff", "HEAD")
    untracked = [name for name in git_files(root, "--others") if name.endswith(SOURCE_SUFFIXES)]
    untracked = [name for name in untracked if "site-packages/" not in name]  # a virtual environment is not the user's
    return {
        "git_commit": commit.decode().strip() if commit else None,
        "git_diff": None if diff is None else diff.decode(errors="replace"),
        "git_untracked": {name: (root / name).read_text("utf-8", errors="replace") for name in untracked},
    }


def record_start(folder: Path, plan: Plan, step: int) -> None:
    """Add a line to `provenance.jsonl`, and then write the settings and the tokenizer."""
    versions = {"python": platform.python_version(), "torch": torch.__version__}  # its metadata may omit the build
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    record = {"time": timestamp(), "step": step, "command": sys.argv, "code": code_hash(), "versions": versions}
    append_line(folder / "provenance.jsonl", json.dumps(record | git_state(ROOT)))
    for name, content in plan.description.files().items():
        write_atomically(folder / name, content)
    users_file = plan.config.tokenizer.file
    if not (users_file and Path(users_file).resolve() == (folder / "tokenizer.json").resolve()):
        write_atomically(folder / "tokenizer.json", plan.tokenizer.definition)
