"""Everything that is settled before a model is built: where the run starts, its tokenizer, data and length."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from checkpoint import Checkpoint, RunFolder, find_checkpoint
from config import Config, UserError, notice
from data import Cursor, Splits, download_missing, open_splits
from interop import StoredModel, open_model
from tokenizer import Tokenizer
from training.compatibility import REMEDY, check_same_run, decisive_settings, inherit_shape
from training.optimizer import resolve_optimizer, with_defaults
from training.parallel import World
from training.vocabulary import check_same_tokenizer, find_tokenizer


@dataclass(frozen=True)
class Plan:
    config: Config  # with every default resolved
    given: dict[str, Any]  # the decisive settings, as the user gave them
    splits: Splits
    fingerprints: list[str]  # of the training corpora
    tokenizer: Tokenizer
    vocab_size: int
    total_steps: int  # an estimate, if the length is in epochs
    epochs: int | None
    base: StoredModel | None  # weights to start from
    checkpoint: Checkpoint | None  # a run to continue
    is_branch: bool  # the checkpoint is another run's

    def starting_cursors(self) -> list[Cursor]:
        """A corpus that the checkpoint knows goes on where it was. A new one starts at its beginning."""
        if self.checkpoint is None:
            return [Cursor()] * len(self.fingerprints)
        stored = self.checkpoint.state["data"]
        cursors = [Cursor.from_json(entry["cursor"]) for entry in stored]
        if stored_mixture(self.checkpoint) == (self.fingerprints, weights_of(self.splits)):
            return cursors
        # A new mixture counts its shares afresh.
        known = {entry["fingerprint"]: replace(cursor, tokens=0) for entry, cursor in zip(stored, cursors, strict=True)}
        if not known.keys() >= set(self.fingerprints):
            notice("Training data that the checkpoint does not know is read from its beginning.")
        return [known.get(fingerprint, Cursor()) for fingerprint in self.fingerprints]


def stored_mixture(checkpoint: Checkpoint) -> tuple[list[str], list[float]]:
    stored = checkpoint.state["data"]
    return [entry["fingerprint"] for entry in stored], [entry["weight"] for entry in stored]


def weights_of(splits: Splits) -> list[float]:
    return [corpus.weight for corpus in splits.train]


def make_plan(config: Config, world: World, documents: Iterable[Any] | None = None, write: bool = True) -> Plan:
    """With `write`, missing data is downloaded and a new tokenizer is saved."""
    checkpoint, is_branch = find_start(config, world)
    given, base, training = decisive_settings(config), None, config.training
    if checkpoint and not is_branch:
        given, shape = checkpoint.state["given"], checkpoint.config.model
    elif checkpoint:
        shape = inherit_shape(config.model, checkpoint.config.model, str(training.resume_from))
    elif training.init_from:
        base = open_model(training.init_from)
        shape = inherit_shape(config.model, base.shape, training.init_from)
    else:
        shape = config.model.resolved()
    config = config.model_copy(update={"model": shape})

    if write and documents is None:
        world.on_main(lambda: download_missing(config.data))
    splits = open_splits(config.data, documents)
    fingerprints = [corpus.fingerprint() for corpus in splits.train]
    for corpus in splits.validation:
        corpus.sample(100_000)  # a wrong key or an empty file should fail now, and not hours from now
    if checkpoint and not is_branch:
        check_same_data(checkpoint, splits, fingerprints, config.run_dir)

    if origin := checkpoint or base:
        tokenizer = origin.tokenizer
        check_same_tokenizer(config.tokenizer, origin, is_resume=bool(checkpoint) and not is_branch)
    else:
        tokenizer = world.on_main(lambda: find_tokenizer(config, splits, fingerprints, write))
    vocab_size = checkpoint.manifest["vocab_size"] if checkpoint else base.vocab_size if base else tokenizer.vocab_size

    total_steps, epochs = run_length(config, splits, tokenizer)
    if checkpoint:  # a continued run keeps the rates that it began with, whatever its length is now
        config.optimizer = with_defaults(config.optimizer, checkpoint.config.optimizer.model_dump())
    else:
        config.optimizer = resolve_optimizer(config, total_steps)
    return Plan(
        config, given, splits, fingerprints, tokenizer, vocab_size, total_steps, epochs, base, checkpoint, is_branch
    )


def run_length(config: Config, splits: Splits, tokenizer: Tokenizer) -> tuple[int, int | None]:
    """The steps, and the epochs if those are what ends the run."""
    training = config.training
    if training.max_steps:
        return training.max_steps, None
    batch_tokens = training.batch_size * config.model.seq_len
    if training.max_tokens:
        return -(-training.max_tokens // batch_tokens), None
    epochs = training.num_epochs or 1
    return -(-epochs * splits.estimate_tokens(tokenizer) // batch_tokens), epochs


def find_start(config: Config, world: World) -> tuple[Checkpoint | None, bool]:
    """The checkpoint to continue, and whether it is another run's. The run's own always comes first."""
    own, parent = world.on_main(RunFolder(config.run_dir).newest), config.training.resume_from
    if own:
        if parent and Path(parent).resolve() in (own.path.resolve(), Path(config.run_dir).resolve()):
            config = config.model_copy(deep=True)  # naming the run's own newest checkpoint is a plain resume
            config.training.resume_from = own.config.training.resume_from
        check_same_run(config, own, config.run_dir)
        return own, False
    if not parent:
        return None, False
    checkpoint = world.on_main(lambda: find_checkpoint(parent, for_training=True))
    if checkpoint is None:
        raise UserError(
            f"training.resume_from (or preload) is {parent!r}, which is neither a checkpoint nor a run folder. "
            "The .pt files of the script that Firstlight replaces cannot be continued."
        )
    if (config.optimizer.name, config.lora) != (checkpoint.config.optimizer.name, checkpoint.config.lora):
        raise UserError(f"optimizer.name and lora must be those of {parent}. To change them, use training.init_from.")
    return checkpoint, True


def check_same_data(checkpoint: Checkpoint, splits: Splits, fingerprints: list[str], run_dir: str) -> None:
    stored_fingerprints, weights = stored_mixture(checkpoint)
    if stored_fingerprints != fingerprints:
        raise UserError(
            f"The data in data.train, or its text_key or text_unit, is not what {run_dir} was trained on. {REMEDY}"
        )
    if weights != weights_of(splits):
        raise UserError(f"The weights in data.train were {weights}, and are now {weights_of(splits)}. {REMEDY}")
