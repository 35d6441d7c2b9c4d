"""A run folder: its lock, and which of its checkpoints to resume from and to keep."""

import json
import math
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from checkpoint.folder import MANIFEST, Checkpoint, DamagedCheckpoint, files_in, partial_path, write_atomically
from config import UserError, notice

MARKER = ".firstlight"
RUN_FILES = ("config.json", "run.json", "tokenizer.json", "metrics.jsonl", "loss.tsv", "profile.json")
TOKENIZER_NOTE = ".tokenizer-recipe.json"
START_FILES = (MARKER, ".lock", "tokenizer.json", TOKENIZER_NOTE)  # what is written before a run has begun
NO_CHECKPOINT_YET = "no checkpoint yet\n"


class RunFolder:
    """The folder that `run_dir` names. It need not exist yet."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()

    def checkpoint_path(self, step: int) -> Path:
        """Return where the checkpoint of this step belongs."""
        return self.path / "checkpoints" / f"step-{step:08d}"

    def checkpoint_paths(self) -> list[Path]:
        """List the checkpoints' folders, oldest first."""
        paths = (path for path in (self.path / "checkpoints").glob("step-*") if re.fullmatch(r"step-\d+", path.name))
        return sorted(paths, key=lambda path: int(path.name.removeprefix("step-")))

    def _claim(self, tokenizer_file: str | None) -> None:
        """Make this a run folder, unless that would overwrite files that no run wrote, or the logs of a lost run."""
        marker = self.path / MARKER
        has_begun = self.checkpoint_paths() or (marker.exists() and (self.path / "provenance.jsonl").exists())
        for name in () if has_begun else RUN_FILES:
            path = self.path / name
            is_named = tokenizer_file is not None and path.resolve() == Path(tokenizer_file).resolve()
            is_learned = name == "tokenizer.json" and (self.path / TOKENIZER_NOTE).exists()
            if path.exists() and not is_named and not is_learned:
                raise UserError(f"A run would overwrite {path}, which no run wrote. Choose another run_dir.")
        if not marker.exists():
            write_atomically(marker, NO_CHECKPOINT_YET)
        has_lost_checkpoints = not self.checkpoint_paths() and marker.read_text() != NO_CHECKPOINT_YET
        if has_lost_checkpoints and whole_lines(self.path / "metrics.jsonl"):
            raise UserError(
                f"{self.path} has the logs of a run, but no checkpoint in {self.path / 'checkpoints'}. Starting again "
                "would wipe the logs. Put the checkpoints back, remove the folder, or choose another run_dir."
            )

    @contextmanager
    def starting(self, tokenizer_file: str | None) -> Iterator[None]:
        """Claim and lock the folder while a run is set up. If the run is refused, nothing of it is left."""
        new_folders = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        new_files = [self.path / name for name in START_FILES if not (self.path / name).exists()]
        self._claim(tokenizer_file)
        with ExitStack() as stack:
            stack.enter_context(self.lock())  # outside the `try`, since another trainer's files must stay
            try:
                yield
            except UserError:
                stack.close()
                for file in new_files:
                    file.unlink(missing_ok=True)
                for folder in new_folders:
                    with suppress(OSError):  # it holds something else, such as a download
                        folder.rmdir()
                raise

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Lock the folder. The operating system releases the lock if the process dies."""
        try:
            held = FileLock(self.path / ".lock", thread_local=False).acquire(timeout=0)
        except Timeout:
            raise UserError(f"Another trainer is running in {self.path}. Stop it, or choose another run_dir.") from None
        with held:
            yield

    def newest(self, for_training: bool = True) -> Checkpoint | None:
        """Return the newest checkpoint that is whole."""
        paths = self.checkpoint_paths()
        for path in reversed(paths):
            try:
                checkpoint = Checkpoint(path)
                checkpoint.verify(for_training)
                return checkpoint
            except DamagedCheckpoint as error:
                if path == paths[0]:
                    raise UserError(f"{error} There is no earlier one. Restore it, or start anew elsewhere.") from None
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
        """List the checkpoints whose manifests can be read, oldest first."""
        readable = []
        for path in self.checkpoint_paths():
            with suppress(UserError):
                readable.append(Checkpoint(path))
        return readable

    def validation_losses(self) -> dict[int, float]:
        """Return the losses by step of the checkpoints that have the same validation data as the newest."""
        checkpoints = self.checkpoints()
        return self._losses_by_data(checkpoints)[checkpoints[-1].validation_key] if checkpoints else {}

    def best_step(self) -> int | None:
        """Return the step that `RUN/best` names, which has the lowest of `validation_losses`."""
        losses = self.validation_losses()
        return min(losses, key=losses.__getitem__, default=None)

    def _losses_by_data(self, checkpoints: list[Checkpoint]) -> dict[str, dict[int, float]]:
        # A run that ends or is stopped saves first and validates then, so only its log has that score.
        rows = [json.loads(line) for line in whole_lines(self.path / "metrics.jsonl") if '"validation/loss"' in line]
        logged = {row["step"]: row["validation/loss"] for row in rows}
        losses: dict[str, dict[int, float]] = defaultdict(dict)
        for checkpoint in checkpoints:
            loss = logged.get(checkpoint.step, checkpoint.manifest.get("validation_loss"))
            if loss is not None and math.isfinite(loss):
                losses[checkpoint.validation_key][checkpoint.step] = loss
        return losses

    def prune(self, keep_last: int) -> None:
        """Keep the newest, the best on each validation data, those with a label, and any that a user has added to."""
        write_atomically(self.path / MARKER, "has checkpoints\n")  # so that it never silently starts again without one
        checkpoints = self.checkpoints()
        try:
            best = {min(losses, key=losses.__getitem__) for losses in self._losses_by_data(checkpoints).values()}
        except OSError:
            return  # any of them may be the best. The log's writer reports the fault, and a save must not hide that.
        for checkpoint in checkpoints[:-keep_last]:
            path = checkpoint.path
            is_untouched = {MANIFEST, *checkpoint.manifest["files"]}.issuperset(files_in(path))
            if checkpoint.step not in best and not checkpoint.manifest["labels"] and is_untouched:
                shutil.rmtree(path.rename(partial_path(path)))  # renamed first, so that a kill leaves no half


def find_checkpoint(name: str | Path, for_training: bool = False) -> Checkpoint | None:
    """Return the verified checkpoint that its own folder, its run's or `RUN/best` names, or else None."""
    path = Path(name).expanduser()
    run = RunFolder(path.parent)
    if path.name == "best" and not path.exists() and run.checkpoint_paths():
        best = run.best_step()
        if best is None:
            raise UserError(f"No checkpoint of {run.path} has a validation score yet. For the newest, leave out /best.")
        path = run.checkpoint_path(best)
    if path.suffix in (".pt", ".pth") or (any(path.glob("*.pt")) and not any(path.glob("*.json"))):
        raise UserError(f"{name}: .pt files cannot be loaded, since they can run code. Name a run or an export.")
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
