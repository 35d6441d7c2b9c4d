"""The training loop: next batch, step, report, and now and then validate and save."""

import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from checkpoint import RunFolder
from config import Config, RunError, UserError, given_settings, notice, parse_config
from data import BatchStream, stream_metrics
from model import GPT, choose_precision
from training import hardware, schedule, state
from training.assessment import Assessor
from training.building import ModelArgument, build_objective
from training.callbacks import Callback, by_state_key
from training.console import Console, summary
from training.inspection import LayerNorms, MilestoneExports, Profiler
from training.learner import Learner, OptimizerArgument
from training.logs import LossLog, MetricsFile, TensorBoard, read_metrics
from training.metrics import Metrics, Progress, Stopwatch
from training.parallel import join_world, local_rank
from training.plan import make_plan
from training.provenance import record_start
from training.saving import Saver
from training.signals import stop_on_signals


class Trainer:
    """Starts the run that `config` describes, or resumes it from the newest checkpoint in its folder.

    `model` is a module from tokens to logits, or a function of the model settings and the vocabulary size.
    `optimizer` is one, or a function of the parameters. `documents` take the place of `data.train`.
    """

    def __init__(
        self,
        config: Config,
        callbacks: Sequence[Callback] = (),
        model: ModelArgument = None,
        optimizer: OptimizerArgument = None,
        documents: Iterable[Any] | None = None,
        stop_at: int | None = None,
    ) -> None:
        shape = {"model": model.config.model_dump()} if isinstance(model, GPT) else {}
        config = parse_config(given_settings(config) | shape, "settings")  # it may have been edited since loading
        self.precision = choose_precision(config.runtime, local_rank())
        self.world = join_world(self.precision.device)
        self.folder, self.stop_at = RunFolder(config.run_dir), stop_at
        self.tensorboard_dir = Path(config.logging.tensorboard_dir or self.folder.path / "tensorboard")
        self.is_compiled = self.stop_requested = self.signalled = self.interrupted = False
        self.latest: dict[str, Any] = {}  # the last value of each metric
        self.world.on_main(lambda: self.folder.claim(config.tokenizer.file))
        with self.exclusive():
            self.plan = plan = make_plan(config, self.world, documents)
            self.config, self.tokenizer = plan.config, plan.tokenizer
            objective = build_objective(plan, model, self.precision.device, self.world)
            self.learner = Learner(objective, optimizer, plan, self.precision, self.world)
            self.model, self.optimizer = self.learner.model, self.learner.optimizer
            self.callbacks = [*callbacks, *built_in_callbacks(self.config, self.world.is_main)]
            self.progress = Progress(plan.starting_cursors())
            self.restore()
            self.known_checkpoints = self.folder.checkpoint_paths()
        self.saver = Saver(self.folder, plan, self.learner)
        self.assessor = Assessor(plan, self.learner)
        self.flops_per_token = hardware.flops_per_token(self.config.model, plan.vocab_size)
        run_flops = self.flops_per_token * plan.total_steps * config.training.batch_size * self.config.model.seq_len
        self.compiles, self.compile_reason = hardware.choose_compilation(
            config.runtime.compile, self.precision.device, run_flops
        )

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def total_steps(self) -> int:
        """For a length in epochs, an estimate that becomes exact by the end."""
        if self.plan.epochs is None or self.progress.share < 0.05:
            return max(self.plan.total_steps, self.step + (not self.finished))
        return self.step if self.finished else max(self.step + 1, round(self.step / self.progress.share))

    @property
    def finished(self) -> bool:
        return self.progress.share >= 1

    def stop(self) -> None:
        """End the run after this step, with a checkpoint and a validation."""
        self.stop_requested = True

    def fit(self) -> dict[str, Any]:
        """Run to the end. Returns the last value of each metric."""
        for _ in self.steps():
            pass
        return dict(Metrics(self.latest))

    def steps(self) -> Generator[Metrics, None, None]:
        """Yields after each step. Leaving early saves a checkpoint."""
        with self.session() as stream:
            try:
                while not (self.finished or self.stop_requested or self.interrupted):
                    before = self.progress
                    metrics = self.train_step(stream)
                    self.report(metrics)
                    self.assess(last=False)
                    self.save_if_due(before)
                    yield metrics
            except (GeneratorExit, UserError):  # the caller has left, or the data is bad: the weights are sound
                self.save(wait=True)
                raise
            self.check_divergence()
            self.save(wait=True)
            if (self.finished or self.stop_requested) and self.progress.validation_loss is None:
                self.assess(last=True)

    def train_step(self, stream: BatchStream) -> Metrics:
        with self.stopwatch.waiting_for_data():
            batch, cursors = next(stream)
        before, step, settings = self.progress, self.step + 1, self.config.optimizer
        # Seeded by the step, so that dropout needs no saved state, on any number of ranks.
        torch.manual_seed(hash((self.config.seed, step, self.world.rank)) % 2**63)
        rate, decay = schedule.rate_share(step, before.share, settings), schedule.decay_share(before.share, settings)
        values = self.learner.step(batch, rate, decay)
        tokens = before.tokens + sum(new.tokens - old.tokens for old, new in zip(before.cursors, cursors, strict=True))
        self.advance(step=step, cursors=cursors, tokens=tokens, validation_loss=None)

        speed, waiting = self.stopwatch.rates(tokens, end_lap=self.is_logged(step))
        self.advance(train_seconds=self.stopwatch.seconds)
        values |= {
            "train/tokens": tokens,
            "speed/tokens_per_second": speed,
            "speed/utilisation": speed * self.flops_per_token / (self.peak_flops * self.world.size),
            "speed/data_wait_share": waiting,
            "speed/train_seconds": self.progress.train_seconds,
            "speed/compile_seconds": before.compile_seconds,
            "memory/bytes": hardware.memory_in_use(self.precision.device),
        }
        data = stream_metrics(self.plan.splits.train, cursors)
        return Metrics({"step": step, "total_steps": self.total_steps, **values, **data})

    def advance(self, **changes: Any) -> None:
        progress, epochs = replace(self.progress, **changes), self.plan.epochs
        self.progress = replace(
            progress, share=progress.epochs / epochs if epochs else progress.step / self.plan.total_steps
        )

    def is_logged(self, step: int) -> bool:
        training = self.config.training
        is_last = self.finished if self.plan.epochs else step == self.plan.total_steps
        return step == 1 or is_last or is_due(step, training.log_every) or is_due(step, training.validate_every)

    def report(self, metrics: Metrics) -> None:
        self.announce("on_step", metrics)
        self.latest |= metrics.entries
        if self.is_logged(self.step):
            self.announce("on_log", metrics)
            self.check_divergence()

    def check_divergence(self) -> None:
        in_a_row = int(self.learner.skipped_in_a_row)
        if in_a_row >= self.config.training.max_skipped_steps or (self.finished and in_a_row == self.step > 1):
            raise RunError(
                f"The gradient was not finite in {in_a_row} steps in a row, up to step {self.step}. The last good "
                "checkpoint is intact. Continue it with training.resume_from and a lower optimizer.lr or "
                "training.skip_batches, or look for the cause with runtime.detect_anomaly."
            )

    def assess(self, last: bool) -> None:
        """The last step's turn comes after its checkpoint, so that a failure here cannot lose it."""
        training = self.config.training
        validates = last or (not self.finished and is_due(self.step, training.validate_every))
        tasks_due = is_due(self.step, training.tasks_every) and not self.finished if training.tasks_every else validates
        if training.tasks and (last or tasks_due):
            with self.stopwatch.paused():
                self.publish("on_tasks", self.assessor.score_tasks())
        if validates:
            with self.stopwatch.paused():
                self.validate()

    def validate(self) -> None:
        figures = self.assessor.validate()
        loss, best = figures["validation/loss"], self.progress.best_validation_loss
        self.advance(validation_loss=loss if math.isfinite(loss) else math.inf)
        if loss < (math.inf if best is None else best):
            self.advance(best_validation_loss=loss)
            self.saver.reasons.add("best")
        self.publish("on_validation", figures)
        for prompt, text in self.assessor.samples() if math.isfinite(loss) else ():
            self.announce("on_sample", prompt, text)

    def publish(self, event: str, figures: dict[str, float]) -> None:
        self.latest |= figures
        self.announce(event, Metrics({"step": self.step, **figures}))

    def save_if_due(self, before: Progress) -> None:
        # Signals and clocks differ between ranks, so the ranks first agree.
        stop, interrupted, overdue = self.world.any(self.stop_requested, self.signalled, self.saver.is_overdue())
        self.stop_requested, self.interrupted = stop, interrupted or self.step == self.stop_at
        self.saver.note_step(before, self.progress, overdue)
        # After a skipped step a checkpoint waits, so that a diverging run does not push out its good ones.
        if self.saver.reasons and not self.finished and not self.learner.skipped_in_a_row:
            self.save(wait=False)
        self.announce_saves(wait=False)

    def save(self, wait: bool) -> None:
        with self.stopwatch.paused():
            states = {key: callback.state_dict() for key, callback in by_state_key(self.callbacks).items()}
            self.saver.save(self.progress, {key: value for key, value in states.items() if value}, wait)
        self.announce_saves(wait)

    def announce_saves(self, wait: bool) -> None:
        self.saver.collect(wait)
        while self.saver.written:
            path = self.saver.written.pop(0)
            if self.world.is_main:
                self.announce("on_save", path)

    def announce(self, event: str, *arguments: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, event)(self, *arguments)

    def restore(self) -> None:
        if (checkpoint := self.plan.checkpoint) is None:
            return
        state.restore(self.learner, checkpoint)
        for key, callback in by_state_key(self.callbacks).items():
            if key in checkpoint.state["callbacks"]:
                callback.load_state_dict(checkpoint.state["callbacks"][key])
        self.advance(**checkpoint.state["progress"])
        if self.plan.is_branch:
            self.advance(validation_loss=None, best_validation_loss=None)
            if self.finished:
                raise UserError(f"{checkpoint.path} is already at step {self.step}. Set a longer run to continue it.")
        elif self.finished:  # its last validation comes after its last checkpoint, so only the log has it
            rows = [row for row in read_metrics(self.folder.path) if row["step"] == self.step]
            self.latest = {key: value for row in rows for key, value in row.items()}
            self.advance(validation_loss=self.latest.get("validation/loss"))
            return
        notice(f"Resuming from step {self.step}: {checkpoint.path}")

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """The first rank holds the run folder's lock for all."""
        with ExitStack() as stack, hardware.explaining_out_of_memory():
            self.world.on_main(lambda: stack.enter_context(self.folder.lock()))
            yield

    @contextmanager
    def session(self) -> Iterator[BatchStream]:
        """All that has to be opened before the loop, and closed after it."""
        with self.exclusive(), ExitStack() as stack:
            self.world.on_main(self.prepare_folder)
            stack.callback(lambda: setattr(self, "known_checkpoints", self.folder.checkpoint_paths()))
            stack.callback(self.saver.collect, wait=True)
            stream = stack.enter_context(closing(self.open_stream()))
            self.stop_requested = self.signalled = False
            self.interrupted = self.stop_at is not None and self.step >= self.stop_at
            if not (self.finished or self.interrupted):
                self.warm_up(stream)
            stack.enter_context(stop_on_signals(lambda: setattr(self, "signalled", True)))
            self.stopwatch = Stopwatch(self.precision, self.progress)
            with self.stopwatch.paused():
                for callback in self.callbacks:
                    callback.on_start(self)
                    stack.callback(callback.on_end, self)
            yield stream

    def prepare_folder(self) -> None:
        if self.folder.checkpoint_paths() != self.known_checkpoints:
            raise UserError(f"{self.folder.path} has changed since this Trainer was made. Make a new one.")
        self.folder.clear_after(self.step)
        if not self.finished:
            record_start(self.folder.path, self.plan, self.step)

    def open_stream(self) -> BatchStream:
        config, ranks = self.config, self.world if self.world.size > 1 else None
        shape = (config.training.batch_size, config.model.seq_len)
        corpora, cursors = self.plan.splits.train, self.progress.cursors
        return BatchStream(corpora, self.tokenizer, shape, config.seed, cursors, self.plan.epochs, ranks)

    def warm_up(self, stream: BatchStream) -> None:
        notice(summary(self))
        if self.precision.device.type == "cpu":
            hardware.keep_freed_memory()
        self.peak_flops = hardware.peak_flops(self.precision)
        if self.plan.is_branch and self.saver.saved_step is None:
            for _, cursors in islice(stream, self.config.training.skip_batches):
                self.advance(cursors=cursors)
        stream.prefetch()
        if self.compiles and not self.is_compiled:
            self.advance(compile_seconds=self.progress.compile_seconds + self.learner.compile())
            self.is_compiled = True


def is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def built_in_callbacks(config: Config, is_main: bool) -> list[Callback]:
    logging = config.logging
    callbacks: list[Callback] = [LayerNorms()] if logging.layer_norms else []
    if is_main:
        callbacks += [MetricsFile(), TensorBoard(), Console()]
        callbacks += [LossLog()] if logging.loss_log else []
        callbacks += [Profiler(*logging.profile_steps)] if logging.profile_steps else []
        callbacks += [MilestoneExports()] if config.training.export_milestones else []
    return callbacks


def train_model(config: Config) -> dict[str, Any]:
    return Trainer(config).fit()
