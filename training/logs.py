"""What every run reports: on the console, in `metrics.jsonl` and to TensorBoard."""

import json
import re
import shlex
import sys
import textwrap
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

import orjson
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from checkpoint import write_atomically
from checkpoint.run_folder import whole_lines
from config import RunError, notice, printable
from config.messages import write_line
from launch import Plan, addons
from training.callbacks import Callback
from training.metrics import Metrics

if TYPE_CHECKING:
    from training.trainer import Trainer

NOT_A_CURVE = re.compile(r"step|total_steps|speed/compile_seconds|(validation|tasks).*/(tokens|bytes|documents|items)")


def built_in_callbacks(plan: Plan, is_main: bool) -> list[Callback]:
    """Make the callbacks that the settings ask for. Only the first rank writes anything."""
    settings = plan.config.logging
    callbacks: list[Callback] = [Curves(plan), Console()] if is_main else []
    if settings.loss_log or settings.layer_norms or settings.profile_steps:
        from training.optional_logs import LayerNorms, LossLog, Profiler

        if settings.loss_log and is_main:
            callbacks.append(LossLog())
        if settings.layer_norms:
            callbacks.append(LayerNorms())
        if settings.profile_steps and is_main:
            callbacks.append(Profiler(*settings.profile_steps))
    return callbacks + addons.callbacks(plan, is_main)


class Curves(Callback):
    """Writes `metrics.jsonl`, and the metrics, samples and settings for TensorBoard."""

    def __init__(self, plan: Plan) -> None:
        folder = Path(plan.config.run_dir).expanduser()
        self.path = folder / "metrics.jsonl"
        self.tensorboard_dir = str(plan.config.logging.tensorboard_dir or folder / "tensorboard")
        self.prompts: dict[str, int] = {}  # each prompt's number in the tags

    def summary(self) -> dict[str, str]:
        """Give the command that shows the curves."""
        return {"tensorboard": shlex.join(["tensorboard", "--logdir", self.tensorboard_dir])}

    def on_start(self, trainer: "Trainer") -> None:
        """Remove the entries of the steps that will run again. A new run also validates its step 0 again."""
        first_new = trainer.step + 1 if trainer.step else 0
        kept = [line for line in whole_lines(self.path) if json.loads(line)["step"] < first_new]
        write_atomically(self.path, "".join(kept))
        # A new run needs `purge_step` too, since the server ignores the first such marker.
        self.writer = SummaryWriter(self.tensorboard_dir, purge_step=first_new)
        self.writer.add_text("settings", as_code(trainer.config.model_dump_json(indent=2)), trainer.step + 1)

    def on_log(self, trainer: "Trainer", metrics: Metrics) -> None:
        """Write the metrics as one line, in which NaN is null, and each of them as a scalar."""
        append_line(self.path, orjson.dumps(dict(metrics), option=orjson.OPT_SERIALIZE_NUMPY).decode())
        for name, value in metrics.items():
            if not NOT_A_CURVE.fullmatch(name):
                self.writer.add_scalar(name, value, metrics.step)
            title = trainer.method.overview.get(name)
            if title:
                if name == "train/loss" and trainer.config.training.softmax_sample:
                    title += " (an estimate while the softmax is sampled)"
                self.writer.add_scalar(title, value, metrics.step)
        self.writer.flush()

    on_validation = on_tasks = on_log

    def on_sample(self, trainer: "Trainer", prompt: str, text: str) -> None:
        """Write the sample, with long lines broken, since a code block does not wrap."""
        number = self.prompts.setdefault(prompt, len(self.prompts) + 1)
        lines = [textwrap.fill(line, 100, drop_whitespace=False) for line in printable(prompt + text).split("\n")]
        self.writer.add_text(f"samples/{number}", as_code("\n".join(lines)), trainer.step)
        self.writer.flush()

    def on_end(self, trainer: "Trainer") -> None:
        """Close the writer."""
        self.writer.close()


class Console(Callback):
    """Shows progress on standard error, and the final results on standard output."""

    def on_start(self, trainer: "Trainer") -> None:
        """Open a bar in a terminal or a notebook. A pipe gets plain lines."""
        can_redraw = sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")
        self.bar = tqdm(
            total=trainer.total_steps,
            initial=trainer.step,
            bar_format="{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}{postfix}",
            dynamic_ncols=True,
            disable=not can_redraw,
        )

    def on_step(self, trainer: "Trainer", metrics: Metrics) -> None:
        """Advance the bar."""
        self.bar.total = metrics.total_steps
        self.bar.update()

    def on_log(self, trainer: "Trainer", metrics: Metrics) -> None:
        """Show the loss, the speed, and how many steps were skipped."""
        speed = metrics.tokens_per_second
        time_left = tqdm.format_interval(metrics.tokens * max(0, 1 / trainer.progress.fraction - 1) / speed)
        status = f"{trainer.method.describe(metrics, 'train')}, {speed:,.0f} tokens/s, {time_left} left"
        if metrics["train/skipped_steps"]:
            status += f", {metrics['train/skipped_steps']:.0f} step(s) skipped for a non-finite gradient"
        if self.bar.disable:
            notice(f"step {metrics.step}/{metrics.total_steps}, {status}")
        self.bar.set_postfix_str(status)

    def on_validation(self, trainer: "Trainer", metrics: Metrics) -> None:
        """Print the validation scores."""
        scores = trainer.method.describe(metrics, "validation")
        write_line(f"step {metrics.step}: validation {scores}", sys.stdout if trainer.finished else sys.stderr)

    def on_tasks(self, trainer: "Trainer", metrics: Metrics) -> None:
        """Print each task's main score."""
        names = [name for name in metrics if re.fullmatch("tasks/[^/]+/(accuracy|exact_match|score)", name)]
        scores = ", ".join(f"{name.split('/')[1]} {metrics[name]:.3f}" for name in names)
        write_line(f"step {metrics.step}: accuracy on {scores}", sys.stdout if trainer.finished else sys.stderr)

    def on_sample(self, trainer: "Trainer", prompt: str, text: str) -> None:
        """Print the samples of the finished run."""
        if trainer.finished:
            write_line("Sample:\n" + textwrap.indent(prompt + text, "  | ", lambda _: True), sys.stdout)

    def on_end(self, trainer: "Trainer") -> None:
        """Name the best model, say whether a fine-tune did better, and how the run ended."""
        self.bar.close()
        best = trainer.folder.best_step()
        if best:
            notice(f"The best model is {trainer.folder.path / 'best'}: step {best}, by its validation loss.")
        before = trainer.progress.initial_validation_loss
        after = trainer.progress.validation_loss
        if trainer.step and before is not None and after is not None:
            verdict = "better" if after < before else "no better"
            notice(f"The model is now {verdict}. The validation loss went from {before:.4f} to {after:.4f}.")
        if trainer.finished:
            notice(f"The run is finished, at step {trainer.step}.")
        elif trainer.folder.checkpoint_path(trainer.step).exists():
            notice(f"Stopped and saved at step {trainer.step}. Run the same command to resume (without --stop-at).")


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


def as_code(text: str) -> str:
    """Put text into a code block, which is the only Markdown that TensorBoard shows as it is."""
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}\n{printable(text)}\n{fence}"
