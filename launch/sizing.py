"""From `model.size`, the time and the data to a shape, a vocabulary and a batch. docs/recipe.md has the rule."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from config import Config, ModelConfig, UserError
from launch.recipe import FRESH_EPOCHS, most_tokens
from model import GPT
from model.costs import Costs, count_costs
from model.variants import build_skeleton, count_size

WIDTHS = (16, 32, 48, 64, 96, 128, 160, 192, 256, 320, *range(384, 1536, 128), *range(1536, 16_385, 256))
TOKENS_PER_WEIGHT = 12  # of the blocks and the head, as in nanochat
SMALL_MODEL = 20_000_000  # weights. A smaller model does best with fewer tokens per weight.
FEWEST_TOKENS_PER_WEIGHT = 2  # where the data runs out before the time does
ANCHOR_TOKENS = 1.3e9  # nanochat's run of depth 12 has this length, and this batch:
ANCHOR_BATCH_TOKENS = 2**19
LEAST_STEPS_PER_EPOCH = 64  # of repeated data


@dataclass(frozen=True)
class Budget:
    """What a run has to spend. None stands for no limit, or for an unknown one."""

    flops: float | None  # in `max_minutes`
    epoch_tokens: int | None
    memory: int = 0  # the bytes of one device


def with_vocabulary(config: Config, budget: Budget) -> Config:
    """Fill in `tokenizer.vocab_size`, unless it is set."""
    config = config.model_copy(deep=True)
    if "vocab_size" not in config.tokenizer.model_fields_set:
        size = config.model.parameter_count
        config.tokenizer.vocab_size = _vocabulary_for(size) if size else _largest_affordable(config, budget, None)[1]
    return config


def with_shape(config: Config, budget: Budget, vocab_size: int) -> Config:
    """Fill in the `model` settings that are unset."""
    size = config.model.parameter_count
    shape = shape_for(size, vocab_size, config.model) if size else _largest_affordable(config, budget, vocab_size)[0]
    return config.model_copy(update={"model": shape})


def with_batch(config: Config, budget: Budget, costs: Costs, size: int) -> Config:
    """Fill in a `training.batch_size` that suits the length, unless it is set or the length is in steps."""
    if "batch_size" in config.training.model_fields_set or config.training.max_steps:
        return config
    tokens = min(
        _tokens(config, budget, config.model, costs.flops_per_token, size), most_tokens(config, budget.epoch_tokens)
    )
    scale = max(tokens, 1) / ANCHOR_TOKENS
    batch_tokens = ANCHOR_BATCH_TOKENS * min(scale**0.75, scale**0.383)
    if budget.epoch_tokens and tokens > FRESH_EPOCHS * budget.epoch_tokens and config.model.size == "auto":
        batch_tokens = min(batch_tokens, budget.epoch_tokens / LEAST_STEPS_PER_EPOCH)
    config = config.model_copy(deep=True)
    config.training.batch_size = _power_of_two(batch_tokens / config.model.seq_len, least=4, most=2**14)
    return config


def context_for(width: int) -> int:
    """Return a context of about twice the width, which keeps attention a modest part of the work."""
    return _power_of_two(1.8 * width, least=128, most=2048)


def shape_for(size: int, vocab_size: int, given: ModelConfig) -> ModelConfig:
    """Take the usual shape that is nearest to `size` parameters, and come closer by its depth and its feed-forward."""

    def excess(shape: ModelConfig) -> float:
        return math.log(_size_of(shape, vocab_size) / size)

    def nearest(shapes: list[ModelConfig]) -> ModelConfig:
        return min(shapes, key=lambda shape: abs(excess(shape)))

    shapes = []
    for shape in _usual_shapes(given):
        shapes.append(shape)
        if excess(shape) > 0:
            break
    shape = nearest(shapes[-2:])
    depths = sorted({max(1, round(shape.n_layers * factor)) for factor in (0.6, 0.75, 0.9, 1, 1.1, 1.25, 1.5)})
    shape = nearest([_with_unset(shape, given, n_layers=depth) for depth in depths])
    step = 64 if shape.d_model >= 128 else 16
    hidden_widths = [round(shape.d_model * factor / step) * step for factor in (3, 8 / 3, 3.5, 4)]
    return nearest([_with_unset(shape, given, d_ff=width) for width in hidden_widths])


def _largest_affordable(config: Config, budget: Budget, vocab_size: int | None) -> tuple[ModelConfig, int]:
    """Find the largest usual shape that the budget can train well. Without a `vocab_size`, each shape gets its own."""
    if config.training.tokens_per_parameter:
        raise UserError("model.size is auto, which needs a length in training.max_minutes or training.max_tokens.")
    data = most_tokens(config, budget.epoch_tokens)
    affordable: list[tuple[ModelConfig, int]] = []
    vocabulary = vocab_size or 512
    for shape in _usual_shapes(config.model):
        shape = _with_unset(shape, config.model, seq_len=context_for(shape.d_model))
        size = _size_of(shape, vocabulary)
        vocabulary = vocab_size or _vocabulary_for(min(size, budget.epoch_tokens or size))  # capped by the data
        layer = count_costs(_skeleton(shape, 1, vocabulary), shape.seq_len)  # a deep model is slow to count
        head = vocabulary * shape.d_model
        weights = shape.n_layers * layer.matrix_parameters + head
        flops = shape.n_layers * (layer.flops_per_token - 6 * head) + 6 * head
        wanted = min(data, weights * TOKENS_PER_WEIGHT * min(1, weights / SMALL_MODEL) ** (1 / 3))
        too_large = data < FEWEST_TOKENS_PER_WEIGHT * weights or wanted > _tokens(config, budget, shape, flops, size)
        if too_large and affordable:
            break
        affordable.append((shape, vocabulary))
    return affordable[-1]


def _usual_shapes(given: ModelConfig) -> Iterator[ModelConfig]:
    """Yield a well-proportioned shape for each width, from the smallest up, with the keys that the user has set."""
    found = False
    for width in [given.d_model] if "d_model" in given.model_fields_set else WIDTHS:
        if "q_head" in given.model_fields_set:
            q_head = given.q_head
            width = math.ceil(width / q_head / 8) * 8 * q_head
        else:
            usual = next(dim for least, dim in ((1536, 128), (384, 64), (64, 32), (32, 16), (0, 8)) if width >= least)
            q_head = max(1, width // (given.head_dim or usual))
        kv_head = min(count for count in range(1, q_head + 1) if q_head % count == 0 and 3 * count >= q_head)
        depth = max(1, round(4 * (width / 128) ** 0.613))  # through 4 layers at width 128, and 12 at 768
        shape = _with_unset(given, given, d_model=width, n_layers=depth, q_head=q_head, kv_head=kv_head)
        if shape.q_head % shape.kv_head == 0 and (shape.head_dim or shape.d_model % (2 * shape.q_head) == 0):
            found = True
            yield shape
    if not found:
        raise UserError("No shape for model.size fits the model.d_model, q_head and kv_head that are set. Unset some.")


def _size_of(shape: ModelConfig, vocab_size: int) -> int:
    one, two = (count_size(_skeleton(shape, layers, vocab_size)) for layers in (1, 2))
    return one + (two - one) * (shape.n_layers - 1)


def _skeleton(shape: ModelConfig, n_layers: int, vocab_size: int) -> GPT:
    return build_skeleton(shape.model_copy(update={"n_layers": n_layers}), vocab_size)


def _with_unset(shape: ModelConfig, given: ModelConfig, **values: int) -> ModelConfig:
    chosen = given.model_dump(exclude_unset=True, exclude_none=True)
    return shape.model_copy(update={key: value for key, value in values.items() if key not in chosen})


def _tokens(config: Config, budget: Budget, shape: ModelConfig, flops_per_token: int, size: int) -> float:
    """Return how many tokens such a model would be trained on."""
    training = config.training
    if budget.flops:
        return budget.flops / flops_per_token
    if training.max_steps:
        return training.max_steps * training.batch_size * shape.seq_len
    if training.tokens_per_parameter:
        return training.tokens_per_parameter * size
    return training.max_tokens or (training.num_epochs or 1) * (budget.epoch_tokens or 0)


def _vocabulary_for(size: int) -> int:
    """Return the power of two that leaves the tables about half of a small model, and is 32,768 from 124M on."""
    return _power_of_two(3 * math.sqrt(size), least=512, most=32_768)


def _power_of_two(value: float, least: int, most: int) -> int:
    return min(most, max(least, 2 ** round(math.log2(value))))
