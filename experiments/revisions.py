"""`--against`: frozen copies of a git revision and of the working tree. Git is only ever asked to read."""

import hashlib
import io
import json
import subprocess
import sys
import tarfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from checkpoint import write_atomically
from config import UserError
from experiments.arms import Arm
from training import provenance
from training.provenance import NOT_TRAINING_CODE, ORIGIN_FILE, SOURCE_SUFFIXES, git, git_files, git_state

MOST_BYTES = 1_000_000  # a larger file in a package is a corpus or weights, and no part of the code
CHECK_SETTINGS = "import sys, json, config; config.run_command(lambda: config.get_config(json.load(sys.stdin)))"


@dataclass(frozen=True)
class Code:
    """The source at one moment, and where git says that it comes from."""

    files: dict[str, bytes]
    origin: dict[str, Any]

    def freeze(self, root: Path) -> Path:
        """Copy the files to a folder under `root` that is named for those that training can depend on."""
        ignored = (*NOT_TRAINING_CODE, "examples", "sweep.py")
        contents = [name.encode() + self.files[name] for name in sorted(self.files) if name.split("/")[0] not in ignored]
        folder = root.resolve() / "code" / hashlib.sha256(b"\0".join(contents)).hexdigest()[:8]
        if not (folder / ORIGIN_FILE).exists():  # which is written last
            # Without the first, git would list the copy among the user's untracked files.
            for name, content in ({".gitignore": b"*\n"} | self.files).items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
            write_atomically(folder / ORIGIN_FILE, json.dumps(self.origin))
        return folder


def _source_names(sizes: dict[str, int]) -> Iterable[str]:
    for name, size in sizes.items():
        is_in_package = f"{name.split('/')[0]}/__init__.py" in sizes
        is_source = name.endswith(SOURCE_SUFFIXES) or (is_in_package and size <= MOST_BYTES)
        if is_source and not name.startswith("tests/") and "site-packages/" not in name:
            yield name


def working_tree() -> Code:
    """Read the checkout as it is now, with its untracked files."""
    root = provenance.ROOT
    if git(root, "rev-parse", "--git-dir") is None:
        raise UserError(f"--against needs git, and {root} is no git checkout. Commit it, or compare with --arm.")
    sizes = {name: (root / name).stat().st_size for name in git_files(root, "--cached", "--others")}
    return Code({name: (root / name).read_bytes() for name in _source_names(sizes)}, git_state(root))


def revision(name: str) -> Code:
    """Read the code of a commit."""
    found = git(provenance.ROOT, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
    commit = found.decode().strip() if found else ""
    archive = git(provenance.ROOT, "archive", commit) if commit else None
    if not archive:
        raise UserError(f"--against {name}: {provenance.ROOT} has no such revision. `git log --oneline` lists them.")
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        sizes = {member.name: member.size for member in tar if member.isfile()}
        files = {name: tar.extractfile(name).read() for name in _source_names(sizes)}  # type: ignore[union-attr]
    return Code(files, {"git_commit": commit, "git_diff": "", "git_untracked": {}})


def arms_against(name: str, arms: Sequence[Arm], root: Path, settings: Iterable[dict[str, Any]]) -> list[Arm]:
    """Return the revision as the baseline, which must know all `settings`, and then `arms` on the working tree."""
    after = working_tree()
    before = revision(name)
    with TemporaryDirectory() as folder:
        code = before.freeze(Path(folder))
        command = [sys.executable, "-c", CHECK_SETTINGS]
        for each in settings:
            check = subprocess.run(command, cwd=code, input=json.dumps(each), capture_output=True, text=True)
            if check.returncode:
                raise UserError(
                    f"{name} cannot take these settings: {check.stderr.splitlines()[-1].removeprefix('error: ')}\n"
                    "Give a setting that only the working tree has in --arm 'NAME key=value'."
                )
    return [Arm(name, code=before.freeze(root)), *(replace(arm, code=after.freeze(root)) for arm in arms)]
