"""Everything that is settled before a model is built: where the run starts, its tokenizer, data and length."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from checkpoint import Checkpoint, RunFolder, find_checkpoint, write_atomically
from config import Config, TokenizerConfig, UserError, notice, read_json
from data import Cursor, Splits, download_missing, open_splits
from interop import StoredModel, open_model
from tokenizer import Tokenizer, adopt_tokenizer, train_tokenizer
from training.compatibility import REMEDY, check_same_run, decisive_settings, inherit_shape
from training.optimizer import resolve_optimizer, with_defaults
from training.parallel import World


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
        stored = self.checkpoint.state["data"] if self.checkpoint else []
        if [entry["fingerprint"] for entry in stored] == self.fingerprints:
            cursors = [Cursor.from_json(entry["cursor"]) for entry in stored]
        else:
            known = {entry["fingerprint"]: Cursor.from_json(entry["cursor"]) for entry in stored}
            cursors = [known.get(fingerprint, Cursor()) for fingerprint in self.fingerprints]
            if stored and not known.keys() >= set(self.fingerprints):
                notice("Training data that the checkpoint does not know is read from its beginning.")
        same_mixture = identify(stored) == list(zip(self.fingerprints, weights_of(self.splits), strict=True))
        return cursors if same_mixture else [replace(cursor, tokens=0) for cursor in cursors]


def identify(stored: list[dict[str, Any]]) -> list[tuple[str, float]]:
    return [(entry["fingerprint"], entry["weight"]) for entry in stored]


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
        world.on_main(lambda: open_model(str(training.init_from)) and None)  # one download for all ranks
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

    batch_tokens, epochs = training.batch_size * shape.seq_len, None
    if not (training.max_steps or training.max_tokens):
        epochs = training.num_epochs or 1
    tokens = epochs * splits.estimate_tokens(tokenizer) if epochs else training.max_tokens or 0
    total_steps = training.max_steps or -(-tokens // batch_tokens)
    # A continued run keeps the rates that it began with, whatever its length is now.
    stored_rates = checkpoint.config.optimizer.model_dump() if checkpoint else None
    optimizer = (
        with_defaults(config.optimizer, stored_rates) if stored_rates else resolve_optimizer(config, total_steps)
    )
    config = config.model_copy(update={"optimizer": optimizer})
    return Plan(
        config,
        given,
        splits,
        fingerprints,
        tokenizer,
        vocab_size,
        total_steps,
        epochs,
        base,
        checkpoint,
        is_branch,
    )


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
            f"training.resume_from (or preload) is {parent!r}, which is neither a checkpoint nor a run folder."
        )
    if (config.optimizer.name, config.lora) != (checkpoint.config.optimizer.name, checkpoint.config.lora):
        raise UserError(f"optimizer.name and lora must be those of {parent}. To change them, use training.init_from.")
    return checkpoint, True


def check_same_data(checkpoint: Checkpoint, splits: Splits, fingerprints: list[str], run_dir: str) -> None:
    stored = checkpoint.state["data"]
    if [entry["fingerprint"] for entry in stored] != fingerprints:
        raise UserError(
            f"The data in data.train, or its text_key or text_unit, is not what {run_dir} was trained on. {REMEDY}"
        )
    if (weights := [entry["weight"] for entry in stored]) != weights_of(splits):
        raise UserError(f"The weights in data.train were {weights}, and are now {weights_of(splits)}. {REMEDY}")


def check_same_tokenizer(config: TokenizerConfig, origin: Checkpoint | StoredModel, is_resume: bool) -> None:
    stored, remedy = origin.tokenizer, REMEDY if is_resume else "A model brings its tokenizer: leave the setting out."
    if config.file and (path := Path(config.file).expanduser()).exists():
        is_same_file = read_json(path).get("model") == json.loads(stored.definition)["model"] and not is_resume
        if not is_same_file and adopt_tokenizer(path, config.special_tokens).fingerprint != stored.fingerprint:
            raise UserError(
                f"The tokenizer in {config.file} is not the one that the weights were trained with. {remedy}"
            )
    elif "vocab_size" in config.model_fields_set and not is_resume:
        checkpoint = origin if isinstance(origin, Checkpoint) else origin.checkpoint
        if config.vocab_size not in (stored.vocab_size, checkpoint and checkpoint.config.tokenizer.vocab_size):
            raise UserError(
                f"tokenizer.vocab_size is {config.vocab_size}, but the model's is {stored.vocab_size}. {remedy}"
            )


def find_tokenizer(config: Config, splits: Splits, fingerprints: list[str], write: bool) -> Tokenizer:
    """The user's file, or the one that this run folder has already learned from this data, or a new one."""
    settings, folder = config.tokenizer, RunFolder(config.run_dir).path
    path = Path(settings.file).expanduser() if settings.file else None
    if path and path.exists():
        return adopt_tokenizer(path, settings.special_tokens)
    recipe = {"settings": settings.model_dump(), "data": fingerprints, "held_out": config.data.validation is None}
    note = folder / ".tokenizer-recipe.json"
    if not path and note.exists() and (folder / "tokenizer.json").exists():
        learned = adopt_tokenizer(folder / "tokenizer.json", {})
        if read_json(note) == recipe | {"tokenizer": learned.fingerprint}:
            return learned
    tokenizer = train_tokenizer(splits.tokenizer_sample(settings.sample_bytes), settings)
    if write:
        write_atomically(path or folder / "tokenizer.json", tokenizer.definition)
        write_atomically(note, json.dumps(recipe | {"tokenizer": tokenizer.fingerprint}))
    return tokenizer
