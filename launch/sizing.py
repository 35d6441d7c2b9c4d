"""From `model.size`, the time and the data to a shape, a vocabulary and a batch. docs/recipe.md has the rule."""

import math
from bisect import bisect_right

from config import Config, ModelConfig, UserError
from launch.length import planned_tokens
from launch.recipe import FRESH_EPOCHS, most_tokens
from model.costs import count_costs
from model.variants import build_skeleton, count_size

WIDTHS = (16, 32, 48, 64, 96, 128, 160, 192, 256, 320, *range(384, 1536, 128), *range(1536, 16_385, 256))
TOKENS_PER_WEIGHT = 12  # of the blocks and the head, as in nanochat
SMALL_MODEL = 20_000_000  # weights. A smaller model does best with fewer tokens per weight.
FEWEST_TOKENS_PER_WEIGHT = 2  # where the data runs out before the time does
LEAST_STEPS_PER_EPOCH = 64  # of repeated data


def choose_size(
    config: Config, flops_per_second: float, epoch_tokens: int | None, vocab_size: int | None = None
) -> tuple[ModelConfig, int]:
    """Return the shape for `model.size`, and its vocabulary. `auto` is the largest that the run can train well."""
    size = config.model.parameter_count
    if size:
        vocabulary = vocab_size or _vocabulary_for(size)
        return shape_for(size, vocabulary, config.model), vocabulary
    if config.training.tokens_per_parameter:
        raise UserError("model.size is auto, which needs a length in training.max_minutes or training.max_tokens.")
    data = most_tokens(config, epoch_tokens)
    affordable: list[tuple[ModelConfig, int]] = []
    vocabulary = vocab_size or 512
    for shape in _usual_shapes(config.model):
        shape = _with_unset(shape, config.model, seq_len=context_for(shape.d_model))
        size = _size_of(shape, vocabulary)
        vocabulary = vocab_size or _vocabulary_for(min(size, epoch_tokens or size))
        one_layer = build_skeleton(shape.model_copy(update={"n_layers": 1}), vocabulary)  # which is quick to count
        costs = count_costs(one_layer, shape.seq_len)
        head = vocabulary * shape.d_model
        weights = shape.n_layers * costs.matrix_parameters + head
        flops = shape.n_layers * (costs.flops_per_token - 6 * head) + 6 * head
        candidate = config.model_copy(update={"model": shape})
        tokens = planned_tokens(candidate, size, epoch_tokens, flops_per_second / flops)
        wanted = min(data, weights * TOKENS_PER_WEIGHT * min(1, weights / SMALL_MODEL) ** (1 / 3))
        if affordable and (data < FEWEST_TOKENS_PER_WEIGHT * weights or tokens < wanted):
            break
        affordable.append((shape, vocabulary))
    return affordable[-1]


def choose_batch(config: Config, tokens: float, epoch_tokens: int | None) -> None:
    """Set the batch of a run that has a `model.size`, unless the user has, or the length is in steps."""
    if not config.model.size or "batch_size" in config.training.model_fields_set or config.training.max_steps:
        return
    tokens = min(tokens, most_tokens(config, epoch_tokens))
    scale = max(tokens, 1) / 1.3e9  # nanochat's run of depth 12 has this length, and a batch of 2**19 tokens
    batch_tokens = 2**19 * min(scale**0.75, scale**0.383)
    if epoch_tokens and tokens > FRESH_EPOCHS * epoch_tokens and config.model.size == "auto":
        batch_tokens = min(batch_tokens, epoch_tokens / LEAST_STEPS_PER_EPOCH)
    config.training.batch_size = _power_of_two(batch_tokens / config.model.seq_len, least=4, most=2**14)


def context_for(width: int) -> int:
    """Return a context of about twice the width, which keeps attention a modest part of the work."""
    return _power_of_two(1.8 * width, least=128, most=2048)


def shape_for(size: int, vocab_size: int, given: ModelConfig) -> ModelConfig:
    """Take the usual shape that is nearest to `size` parameters, and come closer by its depth and its feed-forward."""

    def nearest(shapes: list[ModelConfig]) -> ModelConfig:
        return min(shapes, key=lambda shape: abs(math.log(_size_of(shape, vocab_size) / size)))

    shapes = _usual_shapes(given)
    smaller = bisect_right(shapes, size, key=lambda shape: _size_of(shape, vocab_size))
    shape = nearest(shapes[max(0, smaller - 1) : smaller + 1])
    depths = sorted({max(1, round(shape.n_layers * factor)) for factor in (0.6, 0.75, 0.9, 1, 1.1, 1.25, 1.5)})
    shape = nearest([_with_unset(shape, given, n_layers=depth) for depth in depths])
    step = 64 if shape.d_model >= 128 else 16
    hidden_widths = [round(shape.d_model * factor / step) * step for factor in (3, 8 / 3, 3.5, 4)]
    return nearest([_with_unset(shape, given, d_ff=width) for width in hidden_widths])


def _usual_shapes(given: ModelConfig) -> list[ModelConfig]:
    """Return a well-proportioned shape for each width, from the smallest up, with the keys that the user has set."""
    shapes = []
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
            shapes.append(shape)
    if not shapes:
        raise UserError("No shape for model.size fits the model.d_model, q_head and kv_head that are set. Unset some.")
    return shapes


def _size_of(shape: ModelConfig, vocab_size: int) -> int:
    one, two = (count_size(build_skeleton(shape.model_copy(update={"n_layers": n}), vocab_size)) for n in (1, 2))
    return one + (two - one) * (shape.n_layers - 1)


def _with_unset(shape: ModelConfig, given: ModelConfig, **values: int) -> ModelConfig:
    chosen = given.model_dump(exclude_unset=True, exclude_none=True)
    return shape.model_copy(update={key: value for key, value in values.items() if key not in chosen})


def _vocabulary_for(size: int) -> int:
    """Return the power of two that leaves the tables about half of a small model, and is 32,768 from 124M on."""
    return _power_of_two(3 * math.sqrt(size), least=512, most=32_768)


def _power_of_two(value: float, least: int, most: int) -> int:
    return min(most, max(least, 2 ** round(math.log2(value))))
