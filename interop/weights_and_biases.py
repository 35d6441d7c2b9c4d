"""Sending a run to Weights & Biases."""

import os
import shlex
import uuid
from pathlib import Path
from typing import Any

from checkpoint import write_atomically
from config import UserError, import_extra, notice, printable
from training.callbacks import Callback, Run
from training.metrics import Metrics

PATIENCE_SECONDS = 20.0  # at the start, unless WANDB_INIT_TIMEOUT is set


class WeightsAndBiases(Callback):
    """Logs the metrics, the samples and the settings. One run folder is one run there, however often it resumes."""

    def __init__(self, project: str) -> None:
        self.wandb: Any = import_extra("wandb", "logging.wandb")
        self.entity, _, self.project = project.rpartition("/")
        self.prompts: dict[str, int] = {}  # the number of each

    def on_start(self, trainer: Run) -> None:
        """Open the run, under the id that the run folder keeps. If the service does not answer, log to disk."""
        id_file = trainer.folder.path / ".wandb-id"
        if not id_file.exists():
            write_atomically(id_file, uuid.uuid4().hex[:12])
        options = {
            "entity": self.entity or None,
            "project": self.project,
            "id": id_file.read_text().strip(),
            "name": trainer.folder.path.resolve().name,
            "dir": trainer.folder.path,
            "settings": {
                "console": "off",  # or it would wrap the streams that the progress bar draws on
                "init_timeout": float(os.environ.get("WANDB_INIT_TIMEOUT", PATIENCE_SECONDS)),
            },
        }
        try:
            self.run = self.wandb.init(**options, resume="allow")
        except self.wandb.errors.UsageError as error:
            raise UserError(f"logging.wandb cannot be used: {error} Or set WANDB_MODE=offline.") from None
        except self.wandb.errors.CommError as error:
            self.wandb.teardown()  # the failed attempt still holds the id
            self.run = self.wandb.init(**options, mode="offline")
            reason, command = str(error).partition("\n")[0], ["wandb", "sync", str(Path(self.run.dir).parent)]
            notice(f"Weights & Biases failed ({reason}), so it is logged offline. Send it later: {shlex.join(command)}")
        self.run.config.update(trainer.config.model_dump(mode="json"), allow_val_change=True)
        # Our step is the x-axis. W&B's own cannot go back, and would drop the steps that run again after a kill.
        self.run.define_metric("*", step_metric="step")

    def on_log(self, trainer: Run, metrics: Metrics) -> None:
        """Log the metrics."""
        self.run.log(dict(metrics))

    on_validation = on_tasks = on_log

    def on_sample(self, trainer: Run, prompt: str, text: str) -> None:
        """Log the sample as a table, whose cells are shown as plain text."""
        table = self.wandb.Table(["step", "prompt", "text"], [[trainer.step, printable(prompt), printable(text)]])
        number = self.prompts.setdefault(prompt, len(self.prompts) + 1)
        self.run.log({"step": trainer.step, f"samples/{number}": table})

    def on_end(self, trainer: Run) -> None:
        """Wait until everything is sent."""
        self.run.finish()
