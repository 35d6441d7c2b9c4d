"""A run's data: opening it, finding the place in it, and streaming its batches."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from checkpoint import Checkpoint
from config import Config, UserError
from data import (
    BatchStream,
    Corpus,
    Cursor,
    Splits,
    download_missing,
    held_out_corpora,
    open_splits,
    validation_corpora,
)
from data.splits import identity
from launch.start import REMEDY, Start
from launch.world import World
from tokenizer import Tokenizer

if TYPE_CHECKING:
    from launch.plan import Plan


def open_data(config: Config, start: Start, world: World, documents: Iterable[Any] | None, write: bool) -> Splits:
    """Open the corpora. With `write`, missing files are downloaded first."""
    if write and documents is None:
        world.on_main(lambda: download_missing(config.data), long_wait=True)
    stored = start.checkpoint.description.train if start.checkpoint else []
    splits = open_splits(config.data, documents, stored=stored, tokenizer_file=config.tokenizer.file)
    if start.resumed and identity(stored) != identity(splits.state()):
        raise UserError(f"The data in data.train is not what {config.run_dir} was trained on. {REMEDY}")
    return splits


def starting_cursors(config: Config, start: Start, splits: Splits) -> list[Cursor]:
    """Return the place in each training corpus at which the run goes on."""
    if start.checkpoint is None:
        return [Cursor()] * len(splits.train)
    stored = [Cursor.from_json(corpus["cursor"]) for corpus in start.checkpoint.state["data"]]
    before, now = ((each.model.seq_len, each.seed) for each in (start.checkpoint.config, config))
    return splits.carry_over(start.checkpoint.description.train, stored, before, now)


def context_for_data(config: Config, splits: Splits, tokenizer: Tokenizer, longest: int) -> int | None:
    """Return a context of at most `longest` that holds each document whole, or None if documents may be divided."""
    return None


def open_batches(plan: "Plan", world: World, cursors: Sequence[Cursor], step: int) -> BatchStream:
    """Open the batches that follow `step`."""
    config = plan.config
    shape = (config.training.batch_size, config.model.seq_len)
    return BatchStream(plan.splits.train, plan.tokenizer, shape, config.seed, cursors, plan.length.epochs, None, True)


def open_validation(config: Config) -> list[Corpus]:
    """Open `data.validation`, as one corpus for each named set."""
    return validation_corpora(config.data.validation, config.data)


def validation_of(checkpoint: Checkpoint, config: Config) -> list[Corpus]:
    """Open a stored run's own validation corpora."""
    run = checkpoint.description
    if config.data.validation is not None:
        return open_validation(config)
    if run.documents_from_python:
        raise UserError("The run was validated on documents that its Trainer was given. Give --data or --task.")
    return held_out_corpora(config.data, run.train, run.config.tokenizer.file)
