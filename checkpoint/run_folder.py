"""A run folder: its lock, and which of its checkpoints to resume from and to keep."""

import json
import math
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from checkpoint.folder import MANIFEST, Checkpoint, DamagedCheckpoint, partial_path, write_atomically
from config import UserError, notice

MARKER = ".firstlight"
RUN_FILES = ("config.json", "run.json", "tokenizer.json", "metrics.jsonl", "loss.tsv", "profile.json")
TOKENIZER_NOTE = ".tokenizer-recipe.json"
START_FILES = (MARKER, ".lock", "tokenizer.json", TOKENIZER_NOTE)  # what is written before a run has begun
NO_CHECKPOINT_YET = "no checkpoint yet\n"


class FolderInUse(UserError):
    """Another trainer holds the run folder's lock."""


class RunFolder:
    """The folder that `run_dir` names. It need not exist yet."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()

    def checkpoint_path(self, step: int) -> Path:
        """Where the checkpoint of this step belongs."""
        return self.path / "checkpoints" / f"step-{step:08d}"

    def checkpoint_paths(self) -> list[Path]:
        """The checkpoints' folders, oldest first."""
        paths = (path for path in (self.path / "checkpoints").glob("step-*") if re.fullmatch(r"step-\d+", path.name))
        return sorted(paths, key=lambda path: int(path.name.removeprefix("step-")))

    def claim(self, tokenizer_file: str | None) -> None:
        """Make this a run folder, unless that would overwrite files that no run wrote, or the logs of a lost run."""
        if not self.checkpoint_paths():
            self._check_nothing_is_overwritten(tokenizer_file)
            self._check_no_checkpoint_is_missing()
        self.path.mkdir(parents=True, exist_ok=True)
        if not (self.path / MARKER).exists():
            write_atomically(self.path / MARKER, NO_CHECKPOINT_YET)

    def note_checkpoint(self) -> None:
        """Remember that this run has had a checkpoint, so that it never silently starts again without one."""
        write_atomically(self.path / MARKER, "has checkpoints\n")

    @contextmanager
    def starting(self, tokenizer_file: str | None) -> Iterator[None]:
        """Claim and lock the folder while a run is set up. If the run is refused, nothing of it is left."""
        new_folders = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        new_files = [self.path / name for name in START_FILES if not (self.path / name).exists()]
        self.claim(tokenizer_file)
        try:
            with self.lock():
                yield
        except FolderInUse:
            raise
        except UserError:
            for file in new_files:
                file.unlink(missing_ok=True)
            for folder in new_folders:
                with suppress(OSError):  # it holds something else, such as a download
                    folder.rmdir()
            raise

    def _check_nothing_is_overwritten(self, tokenizer_file: str | None) -> None:
        if (self.path / MARKER).exists() and (self.path / "provenance.jsonl").exists():
            return  # a run began here, and was stopped before its first checkpoint
        for path in (self.path / name for name in RUN_FILES):
            is_named = tokenizer_file is not None and path.resolve() == Path(tokenizer_file).resolve()
            is_learned = path.name == "tokenizer.json" and (self.path / TOKENIZER_NOTE).exists()
            if path.exists() and not is_named and not is_learned:
                raise UserError(f"A run would overwrite {path}, which no run wrote. Choose another run_dir.")

    def _check_no_checkpoint_is_missing(self) -> None:
        marker, log = self.path / MARKER, self.path / "metrics.jsonl"
        if log.is_file() and log.stat().st_size and marker.read_text() != NO_CHECKPOINT_YET:
            raise UserError(
                f"{self.path} has the logs of a run, but no checkpoint in {self.path / 'checkpoints'}. Starting again "
                "would wipe the logs. Put the checkpoints back, remove the folder, or choose another run_dir."
            )

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Lock the folder. The operating system releases the lock if the process dies."""
        lock = FileLock(self.path / ".lock", thread_local=False)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise FolderInUse(
                f"Another trainer is running in {self.path}. Stop it, or choose another run_dir."
            ) from None
        try:
            yield
        finally:
            lock.release()

    def newest(self, for_training: bool = True) -> Checkpoint | None:
        """The newest checkpoint that is whole."""
        paths = self.checkpoint_paths()
        for path in reversed(paths):
            try:
                checkpoint = Checkpoint(path)
                checkpoint.verify(for_training)
                return checkpoint
            except DamagedCheckpoint as error:
                if path == paths[0]:
                    raise UserError(
                        f"{error} There is no earlier one. Restore it, or start in another run_dir."
                    ) from None
                notice(f"{error} Falling back to the one before.")
        return None

    def clear_after(self, step: int) -> None:
        """Remove unfinished writes, and set aside the damaged checkpoints whose steps will be run again."""
        for partial in (self.path / "checkpoints").glob(".step-*.partial"):
            shutil.rmtree(partial)
        for path in self.checkpoint_paths():
            if int(path.name.removeprefix("step-")) > step:
                names = (path.with_name(f"damaged-{attempt}-{path.name}") for attempt in count(1))
                path.rename(next(name for name in names if not name.exists()))

    def checkpoints(self) -> list[Checkpoint]:
        """The checkpoints whose manifests can be read, oldest first."""
        readable = []
        for path in self.checkpoint_paths():
            with suppress(UserError):
                readable.append(Checkpoint(path))
        return readable

    def validation_losses(self, reference: Checkpoint | None = None) -> dict[int, float]:
        """Return the losses by step of the checkpoints with the same validation data as `reference`, or the newest."""
        checkpoints = self.checkpoints()
        # A run that ends or is stopped saves first and validates then, so only its log has that score.
        rows = [json.loads(line) for line in whole_lines(self.path / "metrics.jsonl") if '"validation/loss"' in line]
        logged = {row["step"]: row["validation/loss"] for row in rows}
        losses = {}
        for checkpoint in checkpoints:
            loss = logged.get(checkpoint.step, checkpoint.manifest.get("validation_loss"))
            same_data = checkpoint.manifest.get("validation") == (reference or checkpoints[-1]).manifest.get(
                "validation"
            )
            if loss is not None and math.isfinite(loss) and same_data:
                losses[checkpoint.step] = loss
        return losses

    def best_step(self, reference: Checkpoint | None = None) -> int | None:
        """Return the step with the lowest of `validation_losses`. By default, it is the one that `RUN/best` names."""
        losses = self.validation_losses(reference)
        return min(losses, key=losses.__getitem__, default=None)

    def prune(self, keep_last: int) -> None:
        """Keep the newest, the best on each validation data, those with a label, and any that a user has added to."""
        by_data = {str(checkpoint.manifest.get("validation")): checkpoint for checkpoint in self.checkpoints()}
        try:
            best = {self.best_step(checkpoint) for checkpoint in by_data.values()}
        except OSError:
            return  # any of them may be the best. The log's writer reports the fault, and a save must not hide that.
        for checkpoint in self.checkpoints()[:-keep_last]:
            path, manifest = checkpoint.path, checkpoint.manifest
            present = {file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file()}
            if checkpoint.step not in best and not manifest["labels"] and present <= {MANIFEST, *manifest["files"]}:
                shutil.rmtree(path.rename(partial_path(path)))  # renamed first, so that a kill leaves no half


def find_checkpoint(name: str | Path, for_training: bool = False) -> Checkpoint | None:
    """A verified checkpoint, from its own folder, its run's, or `RUN/best`. None if `name` is none of these."""
    path = Path(name).expanduser()
    if path.name == "best" and not path.exists() and (run := RunFolder(path.parent)).checkpoint_paths():
        if (best := run.best_step()) is None:
            raise UserError(f"No checkpoint of {run.path} has a validation score yet. For the newest, leave out /best.")
        path = run.checkpoint_path(best)
    if path.suffix in (".pt", ".pth") or (path.is_dir() and any(path.glob("*.pt")) and not any(path.glob("*.json"))):
        raise UserError(
            f"{name}: .pt files cannot be loaded, since they can run code and may hold any model. "
            "Train anew, or name a Firstlight checkpoint or a transformers folder."
        )
    if (path / MANIFEST).exists() or (path / "state.json").exists():
        checkpoint = Checkpoint(path)
        checkpoint.verify(for_training)
        return checkpoint
    newest = RunFolder(path).newest(for_training)
    if newest is None and (path / MARKER).exists():
        raise UserError(f"The run {name} has no checkpoint yet.")
    return newest


def read_metrics(run_dir: Path) -> list[dict[str, Any]]:
    """Read the rows of a run's `metrics.jsonl`."""
    return [json.loads(line) for line in whole_lines(run_dir / "metrics.jsonl")]


def whole_lines(path: Path) -> list[str]:
    """Read a log's lines, without a last line that a kill cut short, or that a power cut left as zeros."""
    lines = path.read_text("utf-8").splitlines(keepends=True) if path.exists() else []
    return [line for line in lines if line.endswith("\n") and "\0" not in line]
