"""The values of the settings that a run leaves unset. docs/recipe.md gives the rules and their reasons."""

import math
from typing import Any

from config import Config
from config.settings import StageConfig

# The run at which the learning rates were tuned. The exponents carry them from there to published large runs.
TUNED_WIDTH = 128
TUNED_BATCH_TOKENS = 4096
TUNED_STEPS = 244
LEAST_SAMPLED_VOCABULARY = 2048  # a smaller head is too little of a step to be worth sampling
FRESH_EPOCHS = 2  # up to here, repeated text is about as good as new
MOST_EPOCHS = 40
MOST_FINE_TUNING_EPOCHS = 4  # more would need a regularisation that wears away what the model has learned


def with_shortcuts(config: Config, vocab_size: int, is_gpt: bool, may_sample: bool) -> Config:
    """Fill in the stages and the sampled softmax, which make the steps of a run from scratch cheaper."""
    seq_len = config.model.seq_len
    is_pretraining = is_gpt and config.from_scratch and config.data.format == "text"
    stages = []
    if is_pretraining and seq_len >= 256 and seq_len % 4 == 0:
        stages = [StageConfig(start=0, seq_len=seq_len // 4), StageConfig(start=0.4)]
    sample = vocab_size // 2 if is_pretraining and may_sample and vocab_size >= LEAST_SAMPLED_VOCABULARY else 0
    return filled_in(config, {"training.stages": stages, "training.softmax_sample": sample})


def with_recipe(config: Config, steps: int, epochs: float) -> Config:
    """Fill in the settings that follow from the length of a run, which reads its data `epochs` times."""
    optimizer = _optimizer_defaults(config, steps)
    values = {f"optimizer.{key}": value for key, value in optimizer.items()}
    if config.model.size == "auto" and epochs > FRESH_EPOCHS and config.from_scratch:
        values |= _regularisation(config, steps, epochs, config.optimizer.lr or optimizer["lr"])
    interval = max(5, math.ceil(steps / 8))  # so that even a short run draws a curve
    values["training.validate_every"] = min(config.training.validate_every, interval)
    return filled_in(config, values)


def most_tokens(config: Config, epoch_tokens: int | None) -> float:
    """Return the cap on tokens for a `size=auto` run in minutes. Other runs, and branches, have none."""
    training = config.training
    if config.model.size == "auto" and training.max_minutes and epoch_tokens and not training.resume_from:
        return epoch_tokens * (MOST_FINE_TUNING_EPOCHS if training.init_from else MOST_EPOCHS)
    return math.inf


def filled_in(config: Config, values: dict[str, Any]) -> Config:
    """Return a copy in which each of these settings has its value, unless it was set."""
    config = config.model_copy(deep=True)
    for name, value in values.items():
        section_name, key = name.split(".")
        section = getattr(config, section_name)
        if key not in section.model_fields_set or getattr(section, key) is None:
            setattr(section, key, value)
    return config


def _optimizer_defaults(config: Config, steps: int) -> dict[str, Any]:
    length = (TUNED_STEPS / max(steps, 100)) ** 0.25  # longer runs take smaller steps, and average over more
    batch = (config.batch_tokens / TUNED_BATCH_TOKENS) ** 0.125
    width = (TUNED_WIDTH / config.model.d_model) ** 0.5
    is_fine_tune = config.training.init_from
    # A trained model gets lower rates, and more so in a short run, which has no time to mend what large steps do.
    fine_tuning = 0.2 * min(1.0, steps / 400) ** 0.5 if is_fine_tune else 1.0
    if config.optimizer_name != "muon":
        lr = 0.003 * (length * batch * width) * fine_tuning
        return {"lr": lr, "betas": (0.9, 0.95), "weight_decay": 0.1, "warmup_steps": steps // 20}
    head = 0.16 * batch * width
    return {
        "lr": 0.05 * length * fine_tuning,
        "head_multiple": head,
        "embedding_multiple": head if is_fine_tune else 7.0 * batch,  # trained embeddings and norms may have any scale
        "norm_multiple": head if is_fine_tune else length,
        "momentum": min(1 - 0.1 * length, 0.95),
        "muon_update": "refined",
        "betas": (min(1 - 0.4 * length, 0.8), 0.99),
        "weight_decay": 0.1,
        "warmup_steps": max(2, steps // 100),
    }


def _regularisation(config: Config, steps: int, epochs: float, lr: float) -> dict[str, Any]:
    """Choose the settings that keep a model from learning repeated text by heart."""
    decay_per_epoch = min(0.9 * math.sqrt(epochs), 3.0)  # of lr * weight_decay, at their peaks
    decay_per_step = min(decay_per_epoch * epochs / steps, 0.1)
    values = {
        "optimizer.weight_decay": float(f"{decay_per_step / lr:.2g}"),
        "training.input_noise": round(0.025 * math.log2(epochs / FRESH_EPOCHS), 3),
        "training.average_share": 0.3,
    }
    if config.optimizer.name == "muon":
        values["optimizer.table_decay_multiple"] = 1.0 if config.model.variant == "speedrun" else 0.3
    return values
