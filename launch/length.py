"""From the settings' length, in whatever unit, to steps and stages."""

import math
from bisect import bisect_right
from dataclasses import replace
from itertools import pairwise

from checkpoint import Checkpoint, Length, Stage
from config import Config, UserError
from config.settings import StageConfig

WHOLE_SOFTMAX_FROM = 0.88  # of the run. A model that only ever saw samples of the vocabulary would score worse.


def choose_length(config: Config, parent: Checkpoint | None, tokens: float) -> Length:
    """Lay out a run of `training.max_steps`, or else of `tokens`. Both include a branch's `parent`."""
    steps = config.training.max_steps
    if steps:
        tokens = bisect_right(range(2**52), steps, key=lambda tokens: _lay_out(config, parent, tokens).steps) - 1
    else:
        tokens = _lay_out(config, parent, tokens).tokens  # whole steps, so that a branch finds the same stages
    length = _lay_out(config, parent, tokens, steps)
    if parent and not length.stages:
        raise too_short_error(parent)
    for stage in length.stages:
        if config.model.seq_len % stage.seq_len:
            raise UserError(
                f"training.stages has a seq_len of {stage.seq_len}, which does not divide model.seq_len, "
                f"{config.model.seq_len}."
            )
    return length


def stage_fractions(config: Config) -> list[tuple[float, Stage]]:
    """Return each stage, as yet without its first step, and the fraction of the run at which it ends."""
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


def _lay_out(config: Config, parent: Checkpoint | None, tokens: float, steps: int | None = None) -> Length:
    """Divide `tokens` among the stages, in whole steps."""
    sequence_tokens = config.batch_tokens // config.training.batch_size
    step = parent.step if parent else 0
    start_tokens = parent.description.length.tokens_at(step) if parent else 0
    done = start_tokens
    stages = []
    for end, stage in stage_fractions(config):
        count = math.ceil((round(end * tokens) - done) / (stage.batch_size * sequence_tokens))
        if count > 0:
            stages.append(replace(stage, first_step=step + 1))
            step += count
            done += count * stage.batch_size * sequence_tokens
    return Length(steps or step, tuple(stages), sequence_tokens, config.training.epochs, start_tokens)


def too_short_error(parent: Checkpoint) -> UserError:
    """Make the error for a branch that has nothing left to do."""
    progress = parent.state["progress"]
    return UserError(
        f"{parent.path} is already at step {parent.step}, after {progress['tokens']:,} tokens and "
        f"{progress['train_seconds'] / 60:.2g} minutes. A branch's length counts those too. Set a longer run."
    )
