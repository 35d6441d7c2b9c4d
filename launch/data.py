"""A run's data: opening it, finding the place in it, and streaming its batches."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from config import Config, UserError
from data import BatchStream, Cursor, Splits, open_splits
from data.shards import Cache
from data.splits import VERSION
from launch import addons
from launch.start import REMEDY, Start
from launch.world import World
from tokenizer import Tokenizer

if TYPE_CHECKING:
    from launch.plan import Plan


def open_data(config: Config, start: Start, world: World, documents: Iterable[Any] | None, write: bool) -> Splits:
    """Open the corpora. With `write`, missing files are downloaded first."""
    record_format = addons.record_format(config)
    if write and config.data.origin and documents is None:
        from data.origin import download_missing

        world.on_main(lambda: download_missing(record_format), long_wait=True)
    stored = start.checkpoint.description.train if start.checkpoint else []
    if not stored and start.base and start.base.checkpoint:  # a fine-tune inherits only what was held out
        earlier = [entry for entry in start.base.checkpoint.description.train if entry.get("version") == VERSION]
        stored = [entry | {"commits": {}, "older": None} for entry in earlier]
    splits = open_splits(record_format, documents, stored)
    if start.resumed and splits.known != stored:
        raise UserError(
            f"The data in data.train, or its text_key, text_unit or separator, is not what {config.run_dir} was "
            f"trained on. {REMEDY}"
        )
    weights = {corpus.name: corpus.weight for corpus in splits.train}
    old_weights = [entry["weight"] for entry in stored]
    if start.resumed and old_weights != list(weights.values()):
        raise UserError(f"The weights in data.train were {old_weights}, and are now {[*weights.values()]}. {REMEDY}")
    for stage in config.training.stages or ():
        for name in (stage.weights or {}).keys() - weights.keys():
            raise UserError(f"training.stages weights the source {name!r}, but data.train has {', '.join(weights)}.")
        if not any((weights | (stage.weights or {})).values()):
            raise UserError("training.stages has a stage in which every source has the weight 0.")
    if start.tokenizer:
        for corpus in splits.token_corpora():
            corpus.check_tokenizer(start.tokenizer)
    return splits


def starting_cursors(config: Config, start: Start, splits: Splits) -> list[Cursor]:
    """Return where each training corpus goes on. One that the checkpoint does not know starts at its beginning."""
    if start.checkpoint is None:
        return [Cursor()] * len(splits.train)
    stored = start.checkpoint.description.train
    cursors = [Cursor.from_json(corpus["cursor"]) for corpus in start.checkpoint.state["data"]]
    if splits.known == stored and [each["weight"] for each in stored] == [each.weight for each in splits.train]:
        return cursors
    known = [cursors[stored.index(entry)] if entry else Cursor() for entry in splits.known]
    return [replace(cursor, tokens=0, owed=0) for cursor in known]  # a new mixture counts its shares afresh


def context_for_data(config: Config, splits: Splits, tokenizer: Tokenizer, longest: int) -> int | None:
    """Return a context of at most `longest` that holds each document whole, or None if documents may be divided."""
    if not splits.format.keeps_whole:
        return None
    documents = [document for sample in splits.samples.values() for document in sample]
    documents += [document for corpus in splits.validation for document in next(corpus.groups(corpus.documents()))]
    documents.sort(key=splits.format.length)
    needed = splits.format.encode(documents[-200:], tokenizer, None).lengths.max() - 1
    return min(longest, 64 * math.ceil(needed / 64))


def open_batches(plan: "Plan", world: World, cursors: Sequence[Cursor], step: int) -> BatchStream:
    """Open the batches that follow `step`. Every rank makes all of them, and the cache shares the work."""
    config = plan.config
    plan.splits.format.date = plan.description.date
    folder = Path(config.data.cache_dir or Path(config.run_dir, "cache")).expanduser()
    return BatchStream(
        plan.splits.train,
        plan.tokenizer,
        (config.training.batch_size, config.model.seq_len),
        config.seed,
        cursors,
        plan.length.epochs,
        cache=Cache(folder, config.data.cache_gb * 1e9) if config.data.cache_gb else None,
        stages=map(plan.length.stage_at, count(step + 1)),
    )
