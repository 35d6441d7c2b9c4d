"""`--against`: frozen copies of a git revision and of the working tree. Git is only ever asked to read."""

import hashlib
import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import Any

from checkpoint import write_atomically
from config import UserError
from training import provenance
from training.provenance import NOT_TRAINING_CODE, ORIGIN_FILE, SOURCE_SUFFIXES, git, git_files, git_state

CHECK_SETTINGS = "import sys, json, config; config.run_command(lambda: config.get_config(json.load(sys.stdin)))"


def freeze_revision(name: str, root: Path, settings: dict[str, Any]) -> Path:
    """Copy the code of a commit to a folder under `root`, and refuse it if it cannot take these settings."""
    found = git(provenance.ROOT, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
    if not found:
        raise UserError(f"--against {name}: {provenance.ROOT} has no such revision, or is no git checkout.")
    commit = found.decode().strip()
    archive = zipfile.ZipFile(io.BytesIO(git(provenance.ROOT, "archive", "--format=zip", commit) or b""))
    sizes = {entry.filename: entry.file_size for entry in archive.infolist() if not entry.is_dir()}
    files = {file: archive.read(file) for file in _source_names(sizes)}
    code = freeze(files, {"git_commit": commit, "git_diff": "", "git_untracked": {}}, root)
    command = [sys.executable, "-c", CHECK_SETTINGS]
    check = subprocess.run(command, cwd=code, input=json.dumps(settings), capture_output=True, text=True)
    if check.returncode:
        raise UserError(f"{name} cannot take these settings, so move them to an --arm: {check.stderr.strip()}")
    return code


def working_tree() -> tuple[dict[str, bytes], dict[str, Any]]:
    """Return the checkout's code as it is now, with its untracked files, and its state in git."""
    root = provenance.ROOT
    sizes = {name: (root / name).stat().st_size for name in git_files(root, "--cached", "--others")}
    return {name: (root / name).read_bytes() for name in _source_names(sizes)}, git_state(root)


def freeze(files: dict[str, bytes], origin: dict[str, Any], root: Path) -> Path:
    """Write the files to a folder under `root` that is named for their content, and return it."""
    content = b"\0".join(name.encode() + files[name] for name in sorted(files))
    folder = root.resolve() / "code" / hashlib.sha256(content).hexdigest()[:8]
    if not (folder / ORIGIN_FILE).exists():  # which is written last
        for name, content in ({".gitignore": b"*\n"} | files).items():  # or git would list the copy as untracked
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        write_atomically(folder / ORIGIN_FILE, json.dumps(origin))
    return folder


def _source_names(sizes: dict[str, int]) -> list[str]:
    """Choose the files that training can depend on. A large one in a package is a corpus or weights."""
    names = []
    for name, size in sizes.items():
        top = name.split("/")[0]
        is_source = name.endswith(SOURCE_SUFFIXES) or (f"{top}/__init__.py" in sizes and size <= 1_000_000)
        if is_source and top not in (*NOT_TRAINING_CODE, "examples", "sweep.py") and "site-packages/" not in name:
            names.append(name)
    return names
