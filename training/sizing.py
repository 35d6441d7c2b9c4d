"""From the time, the data and the device at hand to a model's size, context and batch. docs/sizing.md has the rule."""

import math
from dataclasses import dataclass

from config import Config, ModelConfig, UserError
from model import choose_precision
from training.parallel import World, local_rank
from training.shapes import count_parameters, shape_for
from training.system.speed import flops_per_token, matrix_parameters, typical_flops_per_second

TOKENS_PER_PARAMETER = 12  # of the blocks and the head, as in nanochat
SMALL_MODEL = 20_000_000  # such parameters. Below that, a model does best with fewer tokens for each.
FEWEST_TOKENS_PER_PARAMETER = 2  # where the data runs out before the time does
MOST_EPOCHS = 4
ANCHOR_TOKENS, ANCHOR_BATCH_TOKENS = 1.3e9, 2**19  # nanochat's run of depth 12
SIZES = [round(50_000 * 1.15**step) for step in range(100)]  # what `auto` chooses from


@dataclass(frozen=True)
class Budget:
    """What a run has to spend. None stands for no limit, or for an unknown one."""

    flops: float | None
    epoch_tokens: int | None


def flops_in_time(config: Config, world: World, flops_per_second: float | None) -> float | None:
    """Roughly the arithmetic that fits into `training.max_minutes`, by default at the device's typical speed."""
    if not config.training.max_minutes:
        return None
    if flops_per_second is None:
        precision = choose_precision(config.runtime, local_rank())
        flops_per_second = world.size * world.on_main(lambda: typical_flops_per_second(precision))
    return 60 * config.training.max_minutes * flops_per_second


def with_vocabulary(config: Config, budget: Budget) -> Config:
    """The settings with `tokenizer.vocab_size` filled in from `model.size`, unless it is set."""
    if "vocab_size" in config.tokenizer.model_fields_set:
        return config
    config = config.model_copy(deep=True)
    config.tokenizer.vocab_size = _vocabulary_for(choose_size(config, budget, vocab_size=None))
    return config


def choose_size(config: Config, budget: Budget, vocab_size: int | None) -> int:
    """The largest model that the budget can train well. Without a `vocab_size`, each size gets its own."""
    if config.model.parameter_count:
        return config.model.parameter_count
    if config.training.tokens_per_parameter:
        raise UserError("model.size is auto, which needs a length in training.max_minutes or training.max_tokens.")
    chosen = SIZES[0]
    for size in SIZES[1:]:
        vocabulary = vocab_size or _vocabulary_for(size)
        shape = _shape(config, size, vocabulary)
        parameters = matrix_parameters(shape) + vocabulary * shape.d_model
        ratio = TOKENS_PER_PARAMETER * min(1, parameters / SMALL_MODEL) ** (1 / 3)
        data = most_tokens(config, budget.epoch_tokens)
        wanted = min(ratio * parameters, data)
        if data < FEWEST_TOKENS_PER_PARAMETER * parameters or wanted > _tokens(config, budget, shape, vocabulary):
            break
        chosen = size
    return chosen


def most_tokens(config: Config, epoch_tokens: int | None) -> float:
    """`auto` keeps a run that is given in minutes to a few epochs."""
    if config.model.size == "auto" and config.training.max_minutes and epoch_tokens:
        return MOST_EPOCHS * epoch_tokens
    return math.inf


def apply_size(config: Config, budget: Budget, vocab_size: int) -> tuple[Config, list[str]]:
    """The settings with what follows from `model.size` filled in, and for `auto` the reasons."""
    shape = _shape(config, choose_size(config, budget, vocab_size), vocab_size)
    affordable = _tokens(config, budget, shape, vocab_size)
    tokens = min(affordable, most_tokens(config, budget.epoch_tokens))
    config = config.model_copy(update={"model": shape}, deep=True)
    if "batch_size" not in config.training.model_fields_set and not config.training.max_steps:
        scale = max(tokens, 1) / ANCHOR_TOKENS
        batch_tokens = ANCHOR_BATCH_TOKENS * min(scale**0.75, scale**0.383)
        config.training.batch_size = _power_of_two(batch_tokens / shape.seq_len, least=4, most=2**14)
    if config.model.size != "auto":
        return config, []

    if tokens < affordable:
        reason = f"The data runs out before the time does, so the run keeps to {MOST_EPOCHS} epochs. The model is"
    elif budget.flops:
        reason = f"The time allows roughly {budget.flops:.1e} FLOPs on this device, so the model is"
    else:
        reason = "For the given length, the model is"
    parameters = matrix_parameters(shape) + vocab_size * shape.d_model
    return config, [
        f"{reason} the largest that, at a typical speed, gets {tokens / parameters:.0f} tokens for each weight of its "
        "blocks and head.",
        "Unless set, the context follows from the width, the vocabulary from the size, and the batch from the length.",
    ]


def _tokens(config: Config, budget: Budget, shape: ModelConfig, vocab_size: int) -> float:
    """How many tokens a model of this shape would be trained on."""
    training = config.training
    if budget.flops:
        return budget.flops / flops_per_token(shape, vocab_size)
    if training.max_steps:
        return training.max_steps * training.batch_size * shape.seq_len
    if training.max_tokens:
        return training.max_tokens
    if training.tokens_per_parameter:
        return training.tokens_per_parameter * count_parameters(shape, vocab_size)
    return (training.num_epochs or 1) * (budget.epoch_tokens or 0)  # an unknown epoch is refused with the length


def _shape(config: Config, size: int, vocab_size: int) -> ModelConfig:
    """`auto` also sets the context, to about twice the width, which keeps attention a modest part of the work."""
    shape = shape_for(size, vocab_size, config.model)
    if config.model.size != "auto" or "seq_len" in config.model.model_fields_set:
        return shape
    return shape.model_copy(update={"seq_len": _power_of_two(1.8 * shape.d_model, least=128, most=2048)})


def _vocabulary_for(size: int) -> int:
    """The power of two that leaves the tables about half of a small model, and that is 32,768 from 124M on."""
    return _power_of_two(3 * math.sqrt(size), least=512, most=32_768)


def _power_of_two(value: float, least: int, most: int) -> int:
    return min(most, max(least, 2 ** round(math.log2(value))))
