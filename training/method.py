"""How a run learns and is validated. The loop is the same for every method."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from checkpoint import is_sharded
from config import GenerationConfig
from data import Batch, BatchStream, Cursor
from launch import Plan, World
from launch.data import open_batches
from model import LanguageModel, Objective
from model.interface import evaluating
from model.sampling import continue_prompts
from training.metrics import Metrics
from training.step import TrainStep
from training.validation import validate


class Method:
    """Learns by predicting the next token. An add-on's method is a subclass. All ranks make the same calls."""

    objective_class = Objective
    # TensorBoard opens on the group that sorts first, so these are written a second time under names that do.
    overview = {
        "train/loss": "Overview/1 training loss",
        "validation/loss": "Overview/2 validation loss",
        "speed/tokens_per_second": "Overview/3 tokens per second",
        "train/lr": "Overview/4 learning rate",
    }

    def __init__(self, plan: Plan, world: World, train_step: TrainStep, reward: Any = None) -> None:
        self.plan = plan
        self.world = world
        self.train_step = train_step
        self.reward = reward  # the Trainer's argument, for a method that learns from one

    def batches(self, cursors: Sequence[Cursor], step: int) -> BatchStream:
        """Open the batches that follow `step`, each with the cursors after it."""
        return open_batches(self.plan, self.world, cursors, step)

    def forward_backward(self, batch: Batch, step: int) -> dict[str, Any]:
        """Compute a step's gradients, and return its losses."""
        return self.train_step.forward_backward(batch, step)

    def update(self, lr_multiplier: float, weight_decay_multiplier: float) -> dict[str, Any]:
        """Step the optimizer, and return its metrics."""
        return self.train_step.update(lr_multiplier, weight_decay_multiplier)

    def count_tokens(self, before: Sequence[Cursor], after: Sequence[Cursor]) -> int:
        """Count the tokens read between two sets of cursors."""
        return sum(new.tokens - old.tokens for old, new in zip(before, after, strict=True))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Inside, the model can be called directly, without dropout or gradients, even if it is sharded."""
        objective = self.train_step.objective
        sharded: list[Any] = [module for module in objective.modules() if is_sharded(module)]
        if sharded:
            sharded[0].unshard()  # FSDP gathers the root in its forward, which generation bypasses
        try:
            with evaluating(objective, self.plan.precision.for_scoring):
                yield
        finally:
            for module in sharded:
                module.reshard()

    def validate(self) -> dict[str, float]:
        """Return the `validation/` metrics."""
        plan = self.plan
        objective = self.train_step.objective
        shape = (self.train_step.micro_batch_size, plan.config.model.seq_len)
        precision = plan.precision.for_scoring
        with self.evaluating():
            return validate(objective, plan.splits.validation, plan.tokenizer, shape, precision, self.world)

    def samples(self) -> list[tuple[str, str]]:
        """Return each sample prompt with its continuation. A plain module has no samples."""
        model = self.train_step.model
        if not isinstance(model, LanguageModel):
            return []
        settings = self.plan.config.generation
        if settings.seed is None:  # so that only the model differs between two validations
            settings = settings.model_copy(update={"seed": self.plan.config.seed})
        with self.evaluating():
            return self.sample(model, settings)

    def sample(self, model: LanguageModel, settings: GenerationConfig) -> list[tuple[str, str]]:
        """Continue the sample prompts."""
        prompts = self.plan.config.logging.sample_prompts
        return list(zip(prompts, continue_prompts(model, self.plan.tokenizer, prompts, settings), strict=True))

    def describe(self, metrics: Metrics, group: str) -> str:
        """Format the "train" or "validation" metrics for the console."""
        if group == "train":
            is_estimate = self.plan.length.stage_at(metrics.step).softmax_sample
            return f"loss {'about ' if is_estimate else ''}{metrics.loss:.3f}"
        words = f"loss {metrics['validation/loss']:.4f}, perplexity {metrics['validation/perplexity']:,.1f}"
        if "validation/bits_per_byte" in metrics:
            words += f", {metrics['validation/bits_per_byte']:.4f} bits per byte"
        return words

    def summary(self) -> dict[str, str]:
        """Return the lines that this method adds to the start-up summary, or replaces in it."""
        return {}
