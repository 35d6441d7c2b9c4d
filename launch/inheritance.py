"""What a run inherits from an earlier one. A setting that the user gives is never replaced.

A fine-tune (`init_from`) inherits the weights, the architecture, the tokenizer and the sampling settings.
A branch (`resume_from`) also inherits the recipe, the length, the optimizer's state and the place in the data.
A resume is a branch of itself, whose settings may not alter the run.
"""

from pathlib import Path
from typing import Any

from checkpoint import Checkpoint, Description, find_checkpoint
from checkpoint.stored_model import StoredModel
from config import Config, UserError, given_settings, parse_config
from config.settings import RUN_LENGTH_KEYS
from launch import addons
from launch.start import REMEDY, Start
from launch.vocabulary import is_same_tokenizer, names_a_tokenizer
from launch.world import World
from tokenizer import Tokenizer

NOT_IN_WEIGHTS = ("model.seq_len", "model.dropout")
SAMPLING = ("temperature", "top_k", "top_p", "repetition_penalty")
READING = {"data.validation", "data.text_key", "data.text_unit", "data.separator"}
# A resume may change these, and inherits them if they are left out.
INHERITED = {"runtime.precision", *READING, *(f"generation.{key}" for key in (*SAMPLING, "max_new_tokens", "stop"))}


def inherit(config: Config, world: World, own: Checkpoint | None, tokenizer: Any) -> tuple[Config, Start]:
    """Start from the run's `own` checkpoint, from one that the settings name, or from a given model's `tokenizer`."""
    if own:
        return _resume(config, own), Start(config, own.tokenizer, addons.open_model(config.run_dir, own), own)

    name = config.training.resume_from
    if name:
        parent = world.on_main(lambda: find_checkpoint(name, for_training=True))
        if parent is None:
            raise UserError(f"training.resume_from (or preload) is {name!r}, which is no checkpoint or run folder.")
        base = addons.open_model(name, parent)
        inherited = _branch(_fine_tune(config, base), parent.description)
        return inherited, Start(config, base.tokenizer, base, parent, is_branch=True)

    source = config.training.init_from
    if source:
        checkpoint = world.on_main(lambda: find_checkpoint(source))
        if checkpoint is None and world.size > 1:  # so that only one rank downloads
            world.on_main(lambda: addons.open_model(source, None).name, long_wait=True)
        base = addons.open_model(source, checkpoint)
        return _fine_tune(config, base), Start(config, base.tokenizer, base)

    _check_tokenizer(config, tokenizer)
    return config, Start(config, tokenizer)


def _fine_tune(config: Config, base: StoredModel) -> Config:
    """Take the base's architecture and sampling settings. The user's settings may only repeat its architecture."""
    _check_tokenizer(config, base.tokenizer, base.checkpoint.config.tokenizer.vocab_size if base.checkpoint else None)
    stored = base.shape.resolved().model_dump()
    chosen = config.model.model_dump(exclude_unset=True, exclude_none=True)
    is_longer = chosen.get("seq_len", 0) > stored["seq_len"]
    for key, value in chosen.items():
        if value == stored[key] or f"model.{key}" in NOT_IN_WEIGHTS or value == "auto":
            continue
        if key != "rope_theta":
            raise UserError(f"model.{key} is {value!r}, but {base.name} has {stored[key]!r}. Leave it out.")
        if not is_longer or value < stored[key]:
            raise UserError(f"model.rope_theta is {stored[key]}, and may only be raised, together with model.seq_len.")
    settings = given_settings(config)
    settings["model"] = stored | {"size": None} | chosen  # a size only guides planning, so it is not inherited
    settings["generation"] = base.generation.model_dump(include=set(SAMPLING)) | settings["generation"]
    return parse_config(settings, base.name)


def _branch(config: Config, parent: Description) -> Config:
    """Take the parent's recipe and length."""
    stored = parent.config
    left_out = ["model.", "training.skip_batches", *(f"training.{key}" for key in RUN_LENGTH_KEYS)]
    if config.data.train != stored.data.train:
        left_out.append("data.")
    names = {name for name in (*stored.must_match_on_resume(), *INHERITED) if not name.startswith(tuple(left_out))}
    config = _with_values_of(config, stored, names - _chosen_names(config))
    if (config.optimizer.name, config.lora, not config.grpo) != (stored.optimizer.name, stored.lora, not stored.grpo):
        raise UserError("A branch cannot change optimizer.name or lora, or add grpo. Use training.init_from.")
    if not any(getattr(config.training, key) for key in RUN_LENGTH_KEYS):
        config.training.num_epochs = parent.length.epochs
        config.training.max_tokens = None if parent.length.epochs else parent.length.tokens
    return config


def _resume(config: Config, checkpoint: Checkpoint) -> Config:
    """Take the run's stored settings, and refuse any that would alter it."""
    run = checkpoint.config
    stored = run.must_match_on_resume()
    now = config.must_match_on_resume()
    chosen = _chosen_names(config)
    parent = config.training.resume_from
    if parent and Path(parent).resolve() in (checkpoint.path.resolve(), Path(config.run_dir).resolve()):
        del now["training.resume_from"]  # a run may name itself

    changes = []
    for name, value in sorted(now.items()):
        at_first = checkpoint.description.given.get(name, value)
        # A migration may have added to the stored model.leave_out, so the user's original value also passes.
        is_unchanged = value == at_first and (name not in chosen or name == "model.leave_out")
        comes_with_weights = name.startswith("model.") and name not in (*NOT_IN_WEIGHTS, *chosen)
        if value == stored.get(name) or is_unchanged or (comes_with_weights and not config.from_scratch):
            continue
        shown = stored.get(name) if value == at_first else at_first
        changes.append(f"{name}: {shown!r} in the run, {value!r} now")
    if "data.validation" in chosen and (config.data.validation is None) != (run.data.validation is None):
        changes.append(f"data.validation: {run.data.validation!r} in the run, {config.data.validation!r} now")
    if changes:
        raise UserError("\n  ".join((f"These settings would alter the run in {config.run_dir}:", *changes, REMEDY)))
    file = config.tokenizer.file or ""  # one on the Hub may have changed, but the run has its own copy
    if not file.startswith("hf:") and not is_same_tokenizer(config.tokenizer, checkpoint.tokenizer, exactly=True):
        raise UserError(f"The tokenizer in {file} is not the one that the weights were trained with. {REMEDY}")
    return _with_values_of(config, run, stored.keys() | (INHERITED - chosen))


def _check_tokenizer(config: Config, tokenizer: Tokenizer, asked_size: int | None = None) -> None:
    """Refuse settings that ask for another tokenizer. `asked_size` is the base run's tokenizer.vocab_size."""
    settings = config.tokenizer
    remedy = "A model brings its tokenizer: leave the setting out."
    if not is_same_tokenizer(settings, tokenizer):
        raise UserError(f"The tokenizer in {settings.file} is not the one that the weights were trained with. {remedy}")
    sets_size = "vocab_size" in settings.model_fields_set and not names_a_tokenizer(settings)
    if sets_size and settings.vocab_size not in (tokenizer.vocab_size, asked_size):
        raise UserError(f"tokenizer.vocab_size is {settings.vocab_size}, and not {tokenizer.vocab_size}. {remedy}")


def _chosen_names(config: Config) -> set[str]:
    """Return the dotted names of what the user has set. A null counts only where it turns something off."""
    turns_off = ("optimizer.max_grad_norm", "generation.top_k", *READING)
    given = given_settings(config)
    for section, settings in list(given.items()):
        if isinstance(settings, dict):
            given |= {f"{section}.{key}": value for key, value in settings.items()}
    names = {name for name, value in given.items() if value is not None or name in turns_off}
    alternatives = {"data.text_unit", "data.separator"}  # either replaces the other
    return names | alternatives if names & alternatives else names


def _with_values_of(config: Config, source: Config, names: set[str]) -> Config:
    settings = given_settings(config)
    values = source.model_dump()
    for name in names:
        section, _, key = name.partition(".")
        if key:
            settings[section] = (settings.get(section) or {}) | {key: values[section][key]}
        else:
            settings[section] = values[section]
    return parse_config(settings, "the inherited settings")
