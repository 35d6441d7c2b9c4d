"""What a run prints: a summary, then a bar, or plain lines where there is no terminal."""

from __future__ import annotations

import shlex
import sys
import textwrap
from typing import TYPE_CHECKING

from tqdm import tqdm

from config import notice, printable
from training.callbacks import Callback
from training.metrics import Metrics

if TYPE_CHECKING:
    from training.trainer import Trainer

SLOW_DATA_SHARE = 0.1


def summary(trainer: Trainer, compilation: str) -> str:
    config, learner, plan = trainer.config, trainer.learner, trainer.plan
    total, trainable = (
        sum(tensor.numel() for tensor in group) for group in (trainer.model.parameters(), learner.parameters)
    )
    rows, ranks = config.training.batch_size, trainer.world.size
    length = f"{plan.epochs} epochs, about " if plan.epochs else ""
    lines = {
        "parameters": f"{total:,} total, {trainable:,} trainable",
        "vocabulary": f"{plan.tokenizer.vocab_size:,} entries",
        "device": str(trainer.precision.device)
        + (f", {ranks} ranks under {config.runtime.strategy}" if ranks > 1 else ""),
        "precision": trainer.precision.name,
        "batch": f"{rows * config.model.seq_len:,} tokens per step, in {rows} rows",
        "passes": f"{learner.passes} of {learner.pass_rows} rows, per step and rank",
        "length": f"{length}{plan.total_steps:,} steps",
        "compile": compilation,
        "tensorboard": tensorboard_command(trainer),
    }
    return "\n".join(f"{name:<12} {value}" for name, value in lines.items())


def tensorboard_command(trainer: Trainer) -> str:
    return shlex.join(["tensorboard", "--logdir", str(trainer.tensorboard_dir)])


class Console(Callback):
    def on_start(self, trainer: Trainer) -> None:
        self.bar = tqdm(
            total=trainer.total_steps,
            initial=trainer.step,
            bar_format="{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}{postfix}",
            dynamic_ncols=True,
            disable=not sys.stderr.isatty(),
        )
        self.skipped, self.advised = int(trainer.learner.skipped), False

    def on_step(self, trainer: Trainer, metrics: Metrics) -> None:
        self.bar.total = metrics.total_steps
        self.bar.update()

    def on_log(self, trainer: Trainer, metrics: Metrics) -> None:
        tokens_left = (metrics.total_steps - metrics.step) * metrics.tokens / metrics.step
        time_left = tqdm.format_interval(tokens_left / metrics.tokens_per_second)
        status = f"loss {metrics.loss:.3f}, {metrics.tokens_per_second:,.0f} tokens/s, {time_left} left"
        if self.bar.disable:
            notice(f"step {metrics.step}/{metrics.total_steps}, {status}")
        self.bar.set_postfix_str(status)
        if (skipped := int(metrics["train/skipped_steps"])) > self.skipped:
            notice(f"By step {metrics.step}: skipped {skipped - self.skipped} step(s) with a non-finite gradient.")
            self.skipped = skipped
        waiting = metrics["speed/data_wait_share"]
        if waiting > SLOW_DATA_SHARE and metrics.step > 10 and metrics.elapsed_seconds > 10 and not self.advised:
            notice(
                f"Training waits {waiting:.0%} of the time for data. Raise data.workers, add cores or use local files."
            )
            self.advised = True

    def on_validation(self, trainer: Trainer, metrics: Metrics) -> None:
        loss, perplexity, bits = (metrics[f"validation/{key}"] for key in ("loss", "perplexity", "bits_per_byte"))
        line = (
            f"step {metrics.step}: validation loss {loss:.4f}, perplexity {perplexity:,.1f}, {bits:.4f} bits per byte"
        )
        self.report(trainer, line)

    def on_tasks(self, trainer: Trainer, metrics: Metrics) -> None:
        scores = (f"{key.split('/')[1]} {metrics[key]:.3f}" for key in metrics if key.endswith("/accuracy"))
        self.report(trainer, f"step {metrics.step}: accuracy on " + ", ".join(scores))

    def on_sample(self, trainer: Trainer, prompt: str, text: str) -> None:
        if trainer.finished:
            self.report(trainer, "Sample:\n" + textwrap.indent(prompt + text, "  | ", lambda _: True))

    def report(self, trainer: Trainer, text: str) -> None:
        """The last figures are the run's result, and so go to standard output."""
        tqdm.write(printable(text), file=sys.stdout if trainer.finished else sys.stderr)

    def on_end(self, trainer: Trainer) -> None:
        self.bar.close()
        if trainer.finished:
            notice(f"The run is finished, at step {trainer.step}. To see its curves: {tensorboard_command(trainer)}")
        elif trainer.step == trainer.saver.saved_step and trainer.folder.checkpoint_path(trainer.step).exists():
            notice(f"Stopped and saved at step {trainer.step}. Run the same command to resume (without --stop-at).")
