"""The log files. On a resume, the entries after the checkpoint's step are removed, since those steps run again."""

import json
import re
import textwrap
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import orjson
from torch.utils.tensorboard import SummaryWriter

from checkpoint import write_atomically
from checkpoint.run_folder import whole_lines
from config import RunError, printable
from launch import Plan, addons
from training.callbacks import Callback
from training.console import Console
from training.metrics import Metrics

if TYPE_CHECKING:
    from training.trainer import Trainer

SAMPLE_COLUMNS = 100
CONSTANTS = ("/tokens", "/bytes", "/documents", "/items")  # constant counts, which are not plotted


def built_in_callbacks(plan: Plan, is_main: bool) -> list[Callback]:
    """Make the callbacks that the settings ask for. Only the first rank writes anything."""
    settings = plan.config.logging
    callbacks: list[Callback] = [MetricsFile(), TensorBoard(), Console()] if is_main else []
    if settings.loss_log and is_main:
        callbacks.append(LossLog())
    if settings.layer_norms or settings.profile_steps:
        from training.inspection import LayerNorms, Profiler

        if settings.layer_norms:
            callbacks.append(LayerNorms())
        if settings.profile_steps and is_main:
            callbacks.append(Profiler(*settings.profile_steps))
    return callbacks + addons.callbacks(plan, is_main)


def _last_kept(trainer: "Trainer") -> int:
    """Return the last step whose entries stay. A run that starts anew also validates its step 0 again."""
    return trainer.step or -1


def _keep_lines(path: Path, keep: Callable[[str], bool]) -> None:
    write_atomically(path, "".join(filter(keep, whole_lines(path))))


def timestamp() -> str:
    """Return the time now, as the logs write it."""
    return datetime.now(UTC).isoformat(timespec="seconds")


def append_line(path: Path, line: str) -> None:
    """Add a line to a log."""
    try:
        with open(path, "a", encoding="utf-8") as file:
            file.write(line + "\n")
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror}.") from error


class MetricsFile(Callback):
    """Writes `metrics.jsonl`, with one object for each logged step, validation and task score."""

    def on_start(self, trainer: "Trainer") -> None:
        """Remove the entries after the step that the run starts from."""
        self.path = trainer.folder.path / "metrics.jsonl"
        _keep_lines(self.path, lambda line: json.loads(line)["step"] <= _last_kept(trainer))

    def on_log(self, trainer: "Trainer", metrics: Metrics) -> None:
        """Append the metrics as one line."""
        append_line(self.path, orjson.dumps(dict(metrics), option=orjson.OPT_SERIALIZE_NUMPY).decode())  # NaN is null

    on_validation = on_tasks = on_log


class LossLog(Callback):
    """Writes `loss.tsv`, with one row for each logged step."""

    def on_start(self, trainer: "Trainer") -> None:
        """Remove the rows after the step that the run starts from."""
        self.path = trainer.folder.path / "loss.tsv"
        _keep_lines(self.path, lambda line: line.startswith("time") or int(line.split("\t")[1]) <= _last_kept(trainer))
        if not whole_lines(self.path):
            append_line(self.path, "time\tstep\tloss\tvalidation_loss")

    def on_log(self, trainer: "Trainer", metrics: Metrics) -> None:
        """Append a row with the training loss."""
        append_line(self.path, f"{timestamp()}\t{metrics.step}\t{metrics.loss:.6f}\t")

    def on_validation(self, trainer: "Trainer", metrics: Metrics) -> None:
        """Fill in the validation loss of this step's row."""
        lines = whole_lines(self.path)
        if lines[-1].split("\t")[1] != str(metrics.step):
            lines.append(f"{timestamp()}\t{metrics.step}\t\t")
        lines[-1] = lines[-1].rpartition("\t")[0] + f"\t{metrics['validation/loss']:.6f}\n"
        write_atomically(self.path, "".join(lines))


class TensorBoard(Callback):
    """Writes the metrics, the samples and the settings for TensorBoard."""

    def on_start(self, trainer: "Trainer") -> None:
        """Open the writer, and hide the events after the step that the run starts from."""
        self.prompts: dict[str, int] = {}  # the number of each
        # Also on a fresh run, since the server ignores the first such marker.
        self.writer = SummaryWriter(str(trainer.tensorboard_dir), purge_step=_last_kept(trainer) + 1)
        self.writer.add_text("settings", as_code(trainer.config.model_dump_json(indent=2)), trainer.step + 1)

    def on_log(self, trainer: "Trainer", metrics: Metrics) -> None:
        """Write each metric as a scalar."""
        overview = trainer.method.overview
        sampled = [stage for stage in trainer.plan.length.stages if stage.softmax_sample]
        if sampled and "train/loss" in overview:
            overview = overview | {"train/loss": overview["train/loss"] + " (an estimate while the softmax is sampled)"}
        for tag in metrics.keys() - {"step", "total_steps", "speed/compile_seconds"}:
            if tag.startswith(("validation/", "tasks/")) and tag.endswith(CONSTANTS):
                continue
            self.writer.add_scalar(tag, metrics[tag], metrics.step)
            if tag in overview:
                self.writer.add_scalar(overview[tag], metrics[tag], metrics.step)
        self.writer.flush()

    on_validation = on_tasks = on_log

    def on_sample(self, trainer: "Trainer", prompt: str, text: str) -> None:
        """Write the sample as text."""
        number = self.prompts.setdefault(prompt, len(self.prompts) + 1)
        self.writer.add_text(f"samples/{number}", as_code(_wrapped(prompt + text)), trainer.step)
        self.writer.flush()

    def on_end(self, trainer: "Trainer") -> None:
        """Close the writer."""
        self.writer.close()


def _wrapped(text: str) -> str:
    """Break long lines, since a code block does not wrap."""
    options: dict[str, Any] = {"expand_tabs": False, "replace_whitespace": False, "drop_whitespace": False}
    return "\n".join(textwrap.fill(line, SAMPLE_COLUMNS, **options) for line in text.split("\n"))


def as_code(text: str) -> str:
    """Put text into a code block, which is the only Markdown that TensorBoard shows as it is."""
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}\n{printable(text)}\n{fence}"
