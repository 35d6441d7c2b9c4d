"""Sends a run's numbers to Weights & Biases. It gets no path, and no text unless `logging.wandb_samples` is on."""

import os
import shlex
import uuid
from pathlib import Path
from typing import Any

from checkpoint import write_atomically
from config import Config, UserError, import_extra, notice, printable
from config.section import flatten
from training import Callback, Metrics, Trainer

# By default the client records the command line, paths, git's state, the packages, the machine and the console.
PRIVATE = {"console": "off", "host": "", "disable_git": True, "save_code": False, "x_save_requirements": False}
PRIVATE |= {"x_disable_meta": True, "x_disable_stats": True, "x_disable_machine_info": True}
WITHOUT_TEXT = ("model.", "optimizer.", "lora.", "grpo.", "runtime.")  # whose strings are all choices


class WeightsAndBiases(Callback):
    """Logs the metrics and the settings. One run folder is one run there, however often it resumes."""

    def __init__(self, config: Config) -> None:
        self.wandb: Any = import_extra("wandb", "logging.wandb")
        self.prompts: dict[str, int] = {}  # each prompt's number in the keys

    def on_start(self, trainer: Trainer) -> None:
        """Open the run, under the id that the run folder keeps. If the service does not answer, log to disk."""
        folder = trainer.folder.path
        if not (folder / ".wandb-id").exists():
            write_atomically(folder / ".wandb-id", uuid.uuid4().hex[:12])
        entity, _, project = str(trainer.config.logging.wandb).rpartition("/")
        options: Any = {"entity": entity or None, "project": project, "name": folder.resolve().name, "dir": folder}
        options["id"] = (folder / ".wandb-id").read_text().strip()
        options["settings"] = PRIVATE | {"init_timeout": float(os.environ.get("WANDB_INIT_TIMEOUT", 20))}
        try:
            self.run = self.wandb.init(**options, resume="allow")
        except self.wandb.errors.UsageError as error:
            raise UserError(f"logging.wandb cannot be used: {error} Or set WANDB_MODE=offline.") from None
        except self.wandb.errors.CommError:
            self.wandb.teardown()  # the failed attempt still holds the id
            self.run = self.wandb.init(**options, mode="offline")
            files = shlex.quote(str(Path(self.run.dir).parent))
            notice(f"Weights & Biases failed, so it is logged offline. Send it later: wandb sync {files}")
        public = {}
        for key, value in flatten(trainer.config.model_dump(mode="json")).items():
            if key.startswith(WITHOUT_TEXT) or (isinstance(value, int | float) and key.count(".") < 2):
                public[key] = value
        self.run.config.update(public, allow_val_change=True)
        # Our step is the x-axis. W&B's own cannot go back, and would drop the steps that run again after a kill.
        self.run.define_metric("*", step_metric="step")

    def on_log(self, trainer: Trainer, metrics: Metrics) -> None:
        """Log the metrics."""
        self.run.log(dict(metrics))

    on_validation = on_tasks = on_log

    def on_sample(self, trainer: Trainer, prompt: str, text: str) -> None:
        """Log the sample as a table, whose cells are shown as plain text."""
        if trainer.config.logging.wandb_samples:
            table = self.wandb.Table(["step", "prompt", "text"], [[trainer.step, printable(prompt), printable(text)]])
            number = self.prompts.setdefault(prompt, len(self.prompts) + 1)
            self.run.log({"step": trainer.step, f"samples/{number}": table})

    def on_end(self, trainer: Trainer) -> None:
        """Wait until everything is sent."""
        self.run.finish()
