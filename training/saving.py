"""When checkpoints are due, and their writing in the background."""

import json
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from checkpoint import RunFolder, write_checkpoint
from checkpoint.probe import custom_class
from launch import Plan
from model import LanguageModel
from training.metrics import Progress
from training.schedule import decay_starts
from training.state import snapshot
from training.step import TrainStep

NEVER_PRUNED = {"milestone", "before_decay"}
WAIT_FOR_FAILING_RANKS = timedelta(seconds=30)


class Saver:
    """Collects the reasons for a checkpoint, and writes one at a time."""

    def __init__(self, folder: RunFolder, plan: Plan, train_step: TrainStep, probe: str) -> None:
        self.folder = folder
        self.plan = plan
        self.train_step = train_step
        self.probe = probe
        self.settings = plan.config.training
        self.world = train_step.world
        self.known_checkpoints = folder.checkpoint_paths()
        self.saved_step = plan.start.checkpoint.step if plan.start.checkpoint and plan.start.resumed else None
        self.reasons: set[str] = set()  # for a checkpoint that has not been written yet
        self._saved_at = time.monotonic()
        self._thread = ThreadPoolExecutor(1, "save", initializer=_use_device, initargs=(plan.precision.device,))
        self._writing: Future[Path] | None = None
        self._written: list[Path] = []

    def is_overdue(self) -> bool:
        """Say whether, by this rank's clock, the last checkpoint is older than `training.checkpoint_minutes`."""
        minutes = self.settings.checkpoint_minutes
        return minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes

    def note_step(self, before: Progress, after: Progress) -> None:
        """Note the reasons for a checkpoint that this step has brought."""
        every = self.settings.checkpoint_every
        if every and after.step % every == 0:
            self.reasons.add("interval")
        # Data that is smaller than a batch ends an epoch in every step, which is no reason to save.
        if int(after.epochs) > int(before.epochs) and after.epochs - before.epochs < 1:
            self.reasons.add("epoch")
        if self._milestones(after) > self._milestones(before) or after.fraction >= 1:
            self.reasons.add("milestone")
        if decay_starts(before.fraction, after.fraction, self.plan.config.optimizer):
            self.reasons.add("before_decay")

    def save(self, progress: Progress, callback_states: dict[str, Any], wait: bool) -> None:
        """Write a checkpoint, unless this step has one. Under FSDP, all ranks must call this."""
        self.wait()
        if progress.step in (0, self.saved_step):
            return
        plan = self.plan
        train_step = self.train_step
        labels = sorted(self.reasons & NEVER_PRUNED)
        self.reasons = set()
        self.saved_step = progress.step
        self._saved_at = time.monotonic()
        if not (self.world.is_main or train_step.is_sharded):
            return
        tensors, step_state = snapshot(train_step)
        state = {
            "progress": progress.to_json(),
            "data": [{"cursor": cursor.to_json()} for cursor in progress.cursors],
            "train_step": step_state,
            "callbacks": callback_states,
        }
        texts = plan.description.files() | plan.tokenizer.files()
        texts |= {"state.json": json.dumps(state, indent=2), "probe.json": self.probe}
        if isinstance(train_step.model, LanguageModel):
            texts |= train_step.model.checkpoint_files()
        manifest = {
            "step": progress.step,
            "vocab_size": getattr(train_step.model, "vocab_size", plan.description.vocab_size),
            "custom_model": custom_class(train_step.model),
            "labels": labels,
            "validation_loss": progress.validation_loss,
            "validation": plan.description.validation,
        }
        if wait:  # on this thread, since none can be started while Python exits
            self._written.append(self._write(tensors, texts, manifest))
        else:
            self._writing = self._thread.submit(self._write, tensors, texts, manifest)

    def wait(self) -> None:
        """Wait for the write in the background, and raise its error."""
        if self._writing:
            writing = self._writing
            self._writing = None
            self._written.append(writing.result())

    def finish(self) -> None:
        """Wait for the last write, and note which checkpoints the folder then has."""
        try:
            self.wait()
        finally:
            self.known_checkpoints = self.folder.checkpoint_paths()

    def take_written(self) -> list[Path]:
        """Return the checkpoints completed since the last call."""
        if self._writing and self._writing.done():
            self.wait()
        written = self._written
        self._written = []
        return written

    def can_save_after_error(self) -> bool:
        """Say whether all ranks of a sharded model are here to save, since an error may have reached only this one."""
        if not self.train_step.is_sharded:
            return True
        wait([self._writing] if self._writing else [])
        try:
            dist.monitored_barrier(self.world.save_group, WAIT_FOR_FAILING_RANKS)
        except RuntimeError:
            return False
        return True

    def remedy_for_divergence(self) -> str:
        """Say what the user can do, which depends on whether there is a checkpoint to go back to."""
        self.wait()
        anomaly = "To look for the cause, set runtime.detect_anomaly."
        if self.plan.precision.name == "fp16":
            anomaly += " A model whose values are beyond fp16's range needs bf16 as its runtime.precision."
        if self.saved_step is None:
            return f"This run has no checkpoint yet. Start it again with a lower optimizer.lr. {anomaly}"
        return (
            f"The checkpoint of step {self.saved_step} is intact. Continue it, or an earlier one, in a new run_dir "
            f"with training.resume_from, and a lower optimizer.lr or training.skip_batches. {anomaly}"
        )

    def _milestones(self, progress: Progress) -> int:
        percent = self.settings.checkpoint_percent
        return int(progress.fraction * 100 / percent + 1e-9) if percent else 0

    def _write(self, tensors: dict[str, Any], texts: dict[str, str], manifest: dict[str, Any]) -> Path:
        path = self.folder.checkpoint_path(manifest["step"])
        write_checkpoint(path, tensors, texts, manifest, self.world.save_group if self.train_step.is_sharded else None)
        if self.world.is_main:
            self.folder.prune(self.settings.keep_last)
        return path


def _use_device(device: torch.device) -> None:
    """A new thread starts on GPU 0, where the distributed checkpoint's writer would open a context from every rank."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
