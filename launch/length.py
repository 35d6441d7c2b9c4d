"""From the settings' length, in whatever unit, to steps and stages."""

import math
from bisect import bisect_right
from dataclasses import replace
from itertools import pairwise

from checkpoint import Checkpoint, Length, Stage
from config import Config, UserError
from config.settings import StageConfig
from launch.recipe import most_tokens

WHOLE_SOFTMAX_FROM = 0.88  # of the run. A model that only ever saw samples of the vocabulary would score worse.


def planned_tokens(config: Config, size: int, epoch_tokens: int | None, tokens_per_second: float) -> float:
    """Return the settings' length in tokens, for a model of `size` parameters."""
    training = config.training
    if training.max_minutes:
        return 60 * training.max_minutes * tokens_per_second
    if training.max_steps:
        return training.max_steps * config.batch_tokens
    if training.epochs:
        return training.epochs * (epoch_tokens or 0)
    return training.max_tokens or (training.tokens_per_parameter or 0) * size


def choose_length(
    config: Config, parent: Checkpoint | None, size: int, epoch_tokens: int | None, tokens_per_second: float
) -> Length:
    """Lay out a run's steps and stages. A branch's length counts its parent's part too."""
    training = config.training
    done = parent.description.length.tokens_at(parent.step) if parent else 0
    tokens = planned_tokens(config, size, epoch_tokens, tokens_per_second)
    if training.max_steps:  # stages may have other batches, so search for the most tokens that take these steps
        tokens = bisect_right(range(2**52), training.max_steps, key=lambda n: _lay_out(config, parent, n).steps) - 1
    elif training.epochs:  # an epoch is an estimate, so leave at least a step
        tokens = max(tokens, done + 1)
    elif parent and training.max_minutes and training.max_minutes == parent.config.training.max_minutes:
        tokens = parent.description.length.tokens
    elif training.max_minutes:
        left = tokens - (parent.state["progress"]["train_seconds"] * tokens_per_second if parent else 0)
        steps = min(round(left / config.batch_tokens), most_tokens(config, epoch_tokens) / config.batch_tokens)
        tokens = done + (max(1, int(steps)) * config.batch_tokens if left > 0 else 0)
    if not training.max_steps:
        tokens = _lay_out(config, parent, tokens).tokens  # whole steps, so that a branch finds the same stages
    length = _lay_out(config, parent, tokens)
    if parent and not length.stages:
        raise too_short_error(parent)
    for stage in length.stages:
        if config.model.seq_len % stage.seq_len:
            raise UserError(f"training.stages has a seq_len of {stage.seq_len}, which does not divide model.seq_len.")
    return replace(length, steps=training.max_steps or length.steps)


def stage_fractions(config: Config) -> list[tuple[float, Stage]]:
    """Return the fraction of the run at which each stage ends, and the stage, as yet without its first step."""
    training = config.training
    entries = [StageConfig(start=0), *(training.stages or [])]
    starts = {entry.start for entry in entries}
    if training.softmax_sample:
        starts.add(WHOLE_SOFTMAX_FROM)
    stages = []
    for start, end in pairwise([*sorted(starts), 1.0]):
        entry = [entry for entry in entries if entry.start <= start][-1]
        seq_len = entry.seq_len or config.model.seq_len
        sample = training.softmax_sample if start < WHOLE_SOFTMAX_FROM else None
        stages.append((end, Stage(0, seq_len, entry.batch_size or training.batch_size, entry.weights, sample or None)))
    return stages


def _lay_out(config: Config, parent: Checkpoint | None, tokens: float) -> Length:
    """Divide `tokens` among the stages, in whole steps."""
    sequence_tokens = config.batch_tokens // config.training.batch_size
    step = parent.step if parent else 0
    start_tokens = parent.description.length.tokens_at(step) if parent else 0
    done = start_tokens
    stages = []
    for end, stage in stage_fractions(config):
        batch_tokens = stage.batch_size * sequence_tokens
        count = math.ceil((round(end * tokens) - done) / batch_tokens)
        if end < 1 and done + count * batch_tokens >= round(tokens):  # the last stage must keep a step
            count -= 1
        if count > 0:
            stages.append(replace(stage, first_step=step + 1))
            step += count
            done += count * batch_tokens
    return Length(step, tuple(stages), sequence_tokens, config.training.epochs, start_tokens)


def too_short_error(parent: Checkpoint) -> UserError:
    """Make the error for a branch that has nothing left to do."""
    return UserError(f"{parent.path} is already at step {parent.step}, which a branch counts too. Set a longer run.")
