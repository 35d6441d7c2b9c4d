"""The training loop: step, log, validate, save, and stop. training/lifecycle.py has what comes before and after."""

import atexit
import math
import weakref
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from checkpoint import RunFolder
from config import Config, RunError, given_settings, parse_config
from config.signals import StopSignals
from data import BatchStream, stream_metrics
from launch import addons
from launch.world import join_world
from model import LanguageModel
from model.variants import ModelArgument
from training import lifecycle, schedule
from training.callbacks import Callback, Callbacks
from training.logs import built_in_callbacks
from training.method import Method
from training.metrics import Metrics, Progress, Stopwatch
from training.optimizer import OptimizerArgument
from training.saving import Saver
from training.step import TrainStep


class Trainer:
    """Starts the run that `config` describes, or resumes it from the newest checkpoint in its folder.

    `model` is a module from tokens to logits, or a function of the model settings and the vocabulary size.
    `optimizer` is an optimizer, or a function of the parameters. `documents` take the place of `data.train`.
    `reward` is a function of a task row and a reply without its reasoning.
    """

    def __init__(
        self,
        config: Config,
        callbacks: Sequence[Callback] = (),
        model: ModelArgument = None,
        optimizer: OptimizerArgument = None,
        documents: Iterable[Any] | None = None,
        stop_at: int | None = None,
        reward: Callable[[dict[str, Any], str], float] | None = None,
    ) -> None:
        settings = addons.with_reward(given_settings(config), reward)
        if isinstance(model, LanguageModel):
            settings["model"] = model.config.model_dump() | {"size": config.model.size}
        config = parse_config(settings, "settings")  # it may have been edited
        self.world = world = join_world(config.runtime)
        self.folder = RunFolder(config.run_dir)
        self.stop_at = math.inf if stop_at is None else stop_at
        self.latest: dict[str, Any] = {}  # the last value of each metric
        self.weights_are_sound = True

        with lifecycle.holding(self.folder.starting(config.tokenizer.file), world):
            self.plan = plan = lifecycle.plan_run(config, world, model, optimizer, documents)
            self.config = plan.config
            self.tokenizer = plan.tokenizer
            self.flops_per_token = round(plan.flops_per_token())
            self.model, self.probe, self.self_check = lifecycle.build_run_model(plan, model, world)
            method_class = addons.method_class(plan.config) or Method
            self.train_step = TrainStep(plan, world, self.model, optimizer, method_class.objective_class)
            self.optimizer = self.train_step.optimizer
            self.method = method_class(plan, world, self.train_step, reward)
            self.evaluating = self.method.evaluating  # the context in which a callback can call the model
            self.callbacks = Callbacks([*callbacks, *built_in_callbacks(plan, world.is_main)])
            self.saver = Saver(self.folder, self.train_step)
            self.stopwatch = Stopwatch(plan, world.size)
            self.progress = Progress(plan.cursors)
            if plan.start.checkpoint:
                from training.restoring import restore

                restore(self, plan.start.checkpoint)

    def fit(self) -> dict[str, Any]:
        """Run to the end, and return the last value of each metric."""
        for _ in self.steps():
            pass
        return dict(Metrics(self.latest))

    def steps(self) -> Generator[Metrics, None, None]:
        """Run, and yield each step's metrics. Any exit saves first, unless the weights are corrupt."""
        loop = self._loop()
        # Close an unfinished loop at exit, while the modules that saving needs are still loaded.
        atexit.register(_close, weakref.ref(loop))
        return loop

    def _loop(self) -> Generator[Metrics, None, None]:
        training = self.config.training
        signals = StopSignals()
        self._stop_requested = False
        with lifecycle.running(self, signals) as batches:
            if self.plan.start.base and self.step == 0:  # the model that a fine-tune has to beat
                self._score_tasks()
                self.validate()
            self.stopwatch.start(self.progress)
            while self._ranks_go_on(signals):
                # After a skipped step a checkpoint waits, so that a diverging run does not push out its good ones.
                if self.saver.reasons and not self.train_step.skipped_in_a_row:
                    self.save(wait=False)
                metrics = self._take_step(batches)
                self.callbacks.notify("on_step", self, metrics)
                self.latest |= metrics.data
                if self.should_log(self.step):
                    self.callbacks.notify("on_log", self, metrics)
                    self._check_divergence()
                if not self.finished and _is_due(self.step, training.tasks_every or training.validate_every):
                    self._score_tasks()
                if not self.finished and _is_due(self.step, training.validate_every):
                    self.validate()
                self.saver.finish_write(self, wait=False)
                yield metrics

            self._check_divergence()
            self.save()  # before the last evaluation, so that a failure there cannot lose it
            if (self.finished or self._stop_requested) and self.progress.validation_loss is None:
                self._score_tasks()
                self.validate()

    def _take_step(self, batches: BatchStream) -> Metrics:
        batch, cursors = self.stopwatch.wait_for(batches)
        before = self.progress
        step = self.step + 1
        # Seeded by the step, so that dropout needs no saved state.
        torch.manual_seed(hash((self.config.seed, step, self.world.rank)) % 2**63)
        losses = self.method.forward_backward(batch, step)

        self.weights_are_sound = False  # until the weights and the progress agree again
        update = self.method.update(
            schedule.lr_multiplier(step, before.fraction, self.config.optimizer),
            schedule.weight_decay_multiplier(before.fraction, self.config.optimizer),
        )
        tokens = before.tokens + self.method.count_tokens(before.cursors, cursors)
        self.advance(step=step, cursors=cursors, tokens=tokens, validation_loss=None)
        self.train_step.average.note_step(before.fraction, self.progress.fraction)
        self.weights_are_sound = True

        speed = self.stopwatch.measure(self.progress, end_lap=self.should_log(step))
        self.advance(train_seconds=speed["speed/train_seconds"])
        self.saver.note_step(before, self.progress)
        counts = {"step": step, "total_steps": self.total_steps, "train/tokens": tokens}
        return Metrics(counts | losses | update | speed | stream_metrics(self.plan.splits.train, cursors))

    def _ranks_go_on(self, signals: StopSignals) -> bool:
        """Signals, clocks and callbacks differ between ranks, but all ranks must save and stop together."""
        self._stop_requested, interrupted, overdue, failed = self.world.any(
            self._stop_requested, bool(signals.heard), self.saver.is_overdue(), self.callbacks.error is not None
        )
        if overdue:
            self.saver.reasons.add("interval")
        if failed:
            raise self.callbacks.error or RunError("A callback or a log failed on another rank, which names the cause.")
        return not (self.finished or self.step >= self.stop_at or self._stop_requested or interrupted)

    def _check_divergence(self) -> None:
        in_a_row = int(self.train_step.skipped_in_a_row)
        never_learned = self.finished and self.step > 1 and in_a_row == self.step
        if in_a_row >= self.config.training.max_skipped_steps or never_learned:
            self.weights_are_sound = False
            raise RunError(
                f"The gradient was not finite in {in_a_row} steps in a row, up to step {self.step}. Lower "
                "optimizer.lr or replace fp16 by bf16, in a new run or in a branch (training.resume_from)."
            )
        self.train_step.check_loss_scale()

    def _score_tasks(self) -> None:
        with self.stopwatch.paused():
            self.callbacks.notify("on_evaluate", self)

    @property
    def step(self) -> int:
        """The number of steps taken, including those before a resume."""
        return self.progress.step

    @property
    def total_steps(self) -> int:
        """The length of the run. For a length in epochs, it is an estimate that becomes exact by the end."""
        if self.finished:
            return self.step
        if self.plan.length.epochs is None or self.progress.fraction < 0.05:
            return max(self.step + 1, self.plan.length.steps)
        return max(self.step + 1, round(self.step / self.progress.fraction))

    @property
    def finished(self) -> bool:
        """Whether the run has reached its full length."""
        return self.progress.fraction >= 1

    def should_log(self, step: int) -> bool:
        """Say whether this step's metrics are read from the device and logged."""
        training = self.config.training
        is_last = self.finished if self.plan.length.epochs else step == self.plan.length.steps
        return step == 1 or is_last or _is_due(step, training.log_every) or _is_due(step, training.validate_every)

    def advance(self, **changes: Any) -> None:
        """Change fields of `progress`, and work out its fraction of the run again."""
        progress = replace(self.progress, **changes)
        self.progress = replace(progress, fraction=self.plan.length.fraction(progress.step, progress.epochs))

    def stop(self) -> None:
        """End the run after this step, with a checkpoint and a validation."""
        self._stop_requested = True

    def validate(self) -> None:
        """Score the validation data, and continue the sample prompts."""
        with self.stopwatch.paused():
            values = self.method.validate()
            if not values:  # an older run whose held-out text is gone
                return
            loss = values["validation/loss"]
            best = self.progress.best_validation_loss
            self.advance(validation_loss=loss if math.isfinite(loss) else math.inf)
            if self.step == 0:
                self.advance(initial_validation_loss=loss)
            elif loss < (math.inf if best is None else best):
                self.advance(best_validation_loss=loss)
                self.saver.reasons.add("best")
            self.latest |= values
            self.callbacks.notify("on_validation", self, Metrics({"step": self.step, **values}))
            if self.finished and not math.isfinite(loss):
                raise RunError("The run ended with a validation loss that is not finite. Lower optimizer.lr.")
            if self.step > 0 and math.isfinite(loss):
                for prompt, text in self.method.samples():
                    self.callbacks.notify("on_sample", self, prompt, text)

    def log_tasks(self, values: dict[str, float]) -> None:
        """Log the scores of tasks, whose names start with `tasks/`."""
        self.latest |= values
        self.callbacks.notify("on_tasks", self, Metrics({"step": self.step, **values}))

    def save(self, wait: bool = True) -> None:
        """Write a checkpoint of this step. Without `wait`, it is written in the background."""
        with self.stopwatch.paused():
            self.saver.save(self, wait)


def _close(reference: Callable[[], Any]) -> None:
    loop = reference()
    if loop and not loop.gi_running:
        loop.close()


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def train_model(config: Config) -> dict[str, Any]:
    """Run to the end, and return the last value of each metric."""
    return Trainer(config).fit()
