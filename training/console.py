"""What a run prints as it goes: a bar, or plain lines where there is no terminal."""

import sys
import textwrap
from typing import TYPE_CHECKING

from tqdm import tqdm

from config import notice
from config.messages import write_line
from training.callbacks import Callback
from training.metrics import Metrics

if TYPE_CHECKING:
    from training.trainer import Trainer


class Console(Callback):
    """Shows progress on standard error, and the final results on standard output."""

    def on_start(self, trainer: "Trainer") -> None:
        """Open the bar in a terminal or a notebook, both of which obey a carriage return."""
        can_redraw = sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")
        self.bar = tqdm(
            total=trainer.plan.length.steps,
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
        tokens_left = metrics.tokens * max(0, 1 / trainer.progress.fraction - 1)
        time_left = tqdm.format_interval(tokens_left / metrics.tokens_per_second)
        status = (
            f"{trainer.method.describe(metrics, 'train')}, {metrics.tokens_per_second:,.0f} tokens/s, {time_left} left"
        )
        if metrics["train/skipped_steps"]:
            status += f", {metrics['train/skipped_steps']:.0f} step(s) skipped for a non-finite gradient"
        if self.bar.disable:
            notice(f"step {metrics.step}/{metrics.total_steps}, {status}")
        self.bar.set_postfix_str(status)

    def on_validation(self, trainer: "Trainer", metrics: Metrics) -> None:
        """Print the validation scores."""
        _report(trainer, f"step {metrics.step}: validation {trainer.method.describe(metrics, 'validation')}")

    def on_tasks(self, trainer: "Trainer", metrics: Metrics) -> None:
        """Print each task's main score."""
        keys = [key for key in metrics if key.count("/") == 2 and key.endswith(("/accuracy", "/exact_match", "/score"))]
        scores = ", ".join(f"{key.split('/')[1]} {metrics[key]:.3f}" for key in keys)
        _report(trainer, f"step {metrics.step}: accuracy on {scores}")

    def on_sample(self, trainer: "Trainer", prompt: str, text: str) -> None:
        """Print the samples of the finished run."""
        if trainer.finished:
            _report(trainer, "Sample:\n" + textwrap.indent(prompt + text, "  | ", lambda _: True))

    def on_end(self, trainer: "Trainer") -> None:
        """Name the best model, and say how to see the curves or how to resume."""
        self.bar.close()
        losses = trainer.folder.validation_losses()
        if losses:
            step = min(losses, key=losses.__getitem__)
            notice(
                f"The best model is {trainer.folder.path / 'best'}: step {step}, validation loss {losses[step]:.4f}."
            )
        before = trainer.progress.initial_validation_loss
        after = trainer.progress.validation_loss
        if before is not None and after is not None:
            verdict = "better" if after < before else "no better"
            notice(f"The model is now {verdict}. The validation loss went from {before:.4f} to {after:.4f}.")
        if trainer.finished:
            notice(f"The run is finished, at step {trainer.step}. To see its curves: {trainer.tensorboard_command}")
        elif trainer.folder.checkpoint_path(trainer.step).exists():
            notice(f"Stopped and saved at step {trainer.step}. Run the same command to resume (without --stop-at).")


def _report(trainer: "Trainer", text: str) -> None:
    """The last metrics are the run's result, and so go to standard output."""
    write_line(text, sys.stdout if trainer.finished else sys.stderr)
