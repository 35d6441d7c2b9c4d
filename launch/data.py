"""A run's data: opening it, finding the place in it, and streaming its batches."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from checkpoint import Checkpoint
from config import Config, UserError
from data import BatchStream, Corpus, Cursor, Splits, open_splits
from data.held_out import HeldOut, HeldOutCorpus, find_held_out
from data.opening import Opener
from data.origin import download_missing
from data.shards import Cache
from data.splits import VERSION, Entry
from launch import addons
from launch.start import REMEDY, Start
from launch.world import World
from tokenizer import Tokenizer

if TYPE_CHECKING:
    from launch.plan import Plan


def open_data(config: Config, start: Start, world: World, documents: Iterable[Any] | None, write: bool) -> Splits:
    """Open the corpora. With `write`, missing files are downloaded first."""
    record_format = addons.record_format(config)
    if write and documents is None:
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


def open_validation(config: Config) -> list[Corpus]:
    """Open `data.validation`, as one corpus for each named set."""
    return Opener(addons.record_format(config)).open_validation()


def validation_of(checkpoint: Checkpoint, config: Config) -> list[Corpus]:
    """Open a stored run's own validation corpora. If its training data has changed, they are looked for in it."""
    run = checkpoint.description
    record_format = addons.record_format(config)
    record_format.date = run.date
    if config.data.validation is not None:
        return Opener(record_format, run.train[0].get("commits")).open_validation()
    try:
        if run.documents_from_python or run.config.data.validation is not None:
            raise UserError("It was validated on documents from Python, or on a file of its own.")
        splits = Splits(record_format, None, run.train)
        if splits.known == run.train:
            splits.hold_out()
        elif len(splits.train) == len(run.train):
            for corpus, entry in zip(splits.train, run.train, strict=True):
                name = corpus.name if len(run.train) > 1 else ""
                splits.validation.append(HeldOutCorpus(corpus, name, _find_again(corpus, entry)))
        if not splits.validation:
            raise UserError("It has not recorded what it held out, or had other sources.")
    except UserError as error:
        raise UserError(f"The run's held-out data is not at hand. {error} Give --data to score other text.") from None
    return splits.validation


def _find_again(corpus: Corpus, stored: Entry) -> dict[str, HeldOut]:
    from data.migration import find_in_format_3

    cuts = stored.get("held_out")
    find = find_held_out if stored.get("version") == VERSION else find_in_format_3
    found = find(corpus, corpus.documents(), cuts) if cuts else {}
    if not cuts or len(found) < len(cuts):
        raise UserError(f"{corpus.sources[0].name} has changed, and not all held-out documents can be found in it.")
    return found
