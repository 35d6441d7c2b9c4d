"""One checkpoint: a folder that is complete in itself, and that exists either whole or not at all."""

import hashlib
import json
import os
import shutil
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from checkpoint.description import Description, Length, Stage
from checkpoint.tensors import stored_shapes, write_tensors
from config import Config, RunError, UserError, parse_config, read_json
from tokenizer import Tokenizer

FORMAT_VERSION = 4
MANIFEST = "manifest.json"


class DamagedCheckpoint(UserError):
    """A file is missing, or is not what was written."""


class Checkpoint:
    """A checkpoint folder of any format version. Its files are read when they are first needed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.manifest = read_json(path / MANIFEST)
        except UserError as error:
            raise DamagedCheckpoint(f"The checkpoint {path} is damaged. {error}") from None
        self.version: int = self.manifest.get("format_version", 0)
        if self.version not in range(1, FORMAT_VERSION + 1):
            raise UserError(f"{path} has format version {self.version}. Use the release that wrote it, or a later one.")
        missing = {"step", "files", "labels", "vocab_size"} - self.manifest.keys()
        if missing:
            raise DamagedCheckpoint(f"The checkpoint {path} is damaged: its manifest lacks {min(missing)}.")
        self.step: int = self.manifest["step"]
        self.validation_key = str(self.manifest.get("validation"))  # equal where the validation data is

    def verify(self, for_training: bool = True) -> None:
        """Compare the files with their checksums. The optimizer's are needed only for training."""
        for name, expected in self.manifest["files"].items():
            if for_training or not name.startswith("optimizer"):
                file = self.path / name
                if not file.is_file() or checksum(file) != expected:
                    problem = "fails its checksum" if file.is_file() else "is missing"
                    raise DamagedCheckpoint(f"The checkpoint {self.path} is damaged: {name} {problem}.")

    @cached_property
    def config(self) -> Config:
        """The run's settings, with every default resolved."""
        path = self.path / "config.json"
        return parse_config(read_json(path), str(path), self.version)

    @cached_property
    def description(self) -> Description:
        """All that was decided at the run's start."""
        run = self.state.get("run") or read_json(self.path / "run.json")
        stages = tuple(Stage(**stage) for stage in run["length"]["stages"])
        length = Length(**run["length"] | {"stages": stages})
        return Description(self.config, **run | {"length": length})

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The run's tokenizer."""
        return Tokenizer.load(self.path)

    @cached_property
    def state(self) -> dict[str, Any]:
        """All that a resume needs besides tensors: the progress, the place in the data, and more."""
        state = read_json(self.path / "state.json")
        if self.version < FORMAT_VERSION:
            from checkpoint.migration import upgrade

            upgrade(state, self)
        return state

    def shapes(self, kind: str) -> dict[str, tuple[int, ...]]:
        """Return the stored tensors' shapes by name. `kind` is `model` or `optimizer`."""
        return stored_shapes(self.path / kind)


def checksum(path: Path) -> str:
    """Compute a file's SHA-256."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def files_in(folder: Path) -> list[str]:
    """Return the relative paths of all files under a folder."""
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())


def _flush_to_disk(path: Path) -> None:
    if os.name == "posix":  # Windows can flush neither a folder nor a file that is open for reading
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def partial_path(path: Path) -> Path:
    """Return the hidden name under which a file or folder is written before it is renamed."""
    return path.with_name(f".{path.name}.partial")


def write_atomically(path: Path, text: str) -> None:
    """Write a text file so that a kill leaves either the old content or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path(path).write_text(text, encoding="utf-8")
    _flush_to_disk(partial_path(path))
    partial_path(path).replace(path)


def write_checkpoint(path: Path, tensors: dict, texts: dict[str, str], manifest: dict, group: Any = None) -> None:
    """Write under another name, flush, then rename. With a process `group`, each rank calls this."""
    partial = partial_path(path)
    is_main = group is None or group.rank() == 0
    try:
        partial.mkdir(parents=True, exist_ok=True)
        for kind, named in tensors.items():
            write_tensors(partial / kind, named, group)
        if not is_main:
            return
        for name, text in texts.items():
            (partial / name).write_text(text, encoding="utf-8")
        files = {name: checksum(partial / name) for name in files_in(partial)}
        manifest = {"format_version": FORMAT_VERSION, **manifest, "files": files}
        (partial / MANIFEST).write_text(json.dumps(manifest, indent=2))
        for written in (*partial.rglob("*"), partial):
            _flush_to_disk(written)
        partial.rename(path)
        _flush_to_disk(path.parent)
    except (OSError, SafetensorError) as error:
        if is_main:
            shutil.rmtree(partial, ignore_errors=True)
        raise RunError(
            f"Cannot write the checkpoint {path}: {error}. Earlier checkpoints are whole. "
            "If the disk is full, free some space; the same command then resumes."
        ) from error
