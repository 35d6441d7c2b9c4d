"""Where a run starts, and what it inherits from there.

    A fine-tune (`init_from`) inherits the weights, the architecture, the tokenizer and the sampling settings.
    A branch (`resume_from`) also inherits the recipe, the length, the optimizer's state and the place in the data.
    A resume is a branch of itself, whose settings may not alter the run.

A setting that the user gives is never replaced. Where it cannot hold, the run is refused.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from checkpoint import Checkpoint, Description, RunFolder, find_checkpoint
from checkpoint.stored_model import StoredModel
from config import Config, ModelConfig, UserError, given_settings, parse_config
from config.settings import RUN_LENGTH_KEYS
from data import without_unused_origin
from launch import addons
from launch.vocabulary import is_same_tokenizer, names_a_tokenizer
from launch.world import World
from model.variants import ModelArgument, construct_model
from tokenizer import Tokenizer

NOT_IN_WEIGHTS = ("seq_len", "dropout")  # the model settings on which no weight depends
SAMPLING = ("generation.temperature", "generation.top_k", "generation.top_p", "generation.repetition_penalty")
# A resume may change the settings in these two, and inherits them if they are left out.
KEPT = (*SAMPLING, "generation.max_new_tokens", "generation.stop", "runtime.precision")
READING = ("data.validation", "data.text_key", "data.text_unit", "data.separator")
NOT_FOR_A_BRANCH = ("model.", "training.skip_batches", *(f"training.{key}" for key in RUN_LENGTH_KEYS))
REMEDY = (
    "Restore what changed, or choose a new run_dir. There, training.init_from starts a new run from these weights, "
    "and training.resume_from continues this one under other settings."
)


@dataclass(frozen=True)
class Start:
    """What is there before a run's first step."""

    asked: Config  # the user's settings, before any was inherited or filled in
    tokenizer: Tokenizer | None = None  # if the weights bring one
    base: StoredModel | None = None  # the weights to load
    checkpoint: Checkpoint | None = None  # the run to continue
    is_branch: bool = False  # the checkpoint is another run's

    @property
    def resumed(self) -> Description | None:
        """The run's own description, if it has begun before."""
        return self.checkpoint.description if self.checkpoint and not self.is_branch else None

    def construct(self, shape: ModelConfig, vocab_size: int, given: ModelArgument = None) -> nn.Module:
        """Construct the run's model with its initial values, unless it was `given` to the trainer."""
        return self.base.construct(shape, given) if self.base else construct_model(shape, vocab_size, given)


def find_start(config: Config, world: World, model: object = None) -> tuple[Config, Start]:
    """Return the settings with all that they inherit, and the start. A run's own checkpoint comes first."""
    own = world.on_main(RunFolder(config.run_dir).newest)
    if own is None or own.config.data.validation is None:
        config = config.model_copy(update={"data": without_unused_origin(config.data)})
    if own:
        return _resumed_settings(config, own), Start(config, own.tokenizer, addons.open_checkpoint(own), own)

    name = config.training.resume_from
    if name:
        parent = world.on_main(lambda: find_checkpoint(name, for_training=True))
        if parent is None:
            raise UserError(f"training.resume_from (or preload) is {name!r}, which is no checkpoint or run folder.")
        base = addons.open_checkpoint(parent)
        inherited = _branch_settings(_with_model_of(base, config), parent.description)
        return inherited, Start(config, base.tokenizer, base, parent, is_branch=True)

    source = config.training.init_from
    if source:
        if world.size > 1:
            world.on_main(lambda: addons.open_model(source).name, long_wait=True)  # so that only one rank downloads
        base = addons.open_model(source)
        inherited = _inherit(_with_model_of(base, config), {"generation": base.generation.model_dump()}, SAMPLING)
        return inherited, Start(config, base.tokenizer, base)

    tokenizer = getattr(model, "tokenizer", None)
    if not isinstance(tokenizer, Tokenizer):
        return config, Start(config)
    _check_tokenizer(config, tokenizer)
    return config, Start(config, tokenizer)


def _resumed_settings(config: Config, checkpoint: Checkpoint) -> Config:
    """Return the run's stored settings, with those of `config` that may change. Any other difference is refused."""
    run = checkpoint.description
    if config.model.leave_out == run.given.get("model.leave_out"):  # to which a migration may have added
        config = config.model_copy(deep=True)
        config.model.leave_out = run.config.model.leave_out
    now = config.must_match_on_resume()
    stored = run.config.must_match_on_resume()
    chosen = _given_names(config)
    parent = config.training.resume_from
    if parent and Path(parent).resolve() in (checkpoint.path.resolve(), Path(config.run_dir).resolve()):
        del now["training.resume_from"]  # naming itself is a plain resume

    differences = []
    for key, value in sorted(now.items()):
        began_with = run.given.get(key, value)
        comes_with_weights = key.startswith("model.") and key.removeprefix("model.") not in NOT_IN_WEIGHTS
        may_be_left_out = began_with == value or (comes_with_weights and not config.from_scratch)
        if value == stored.get(key) or (key not in chosen and may_be_left_out):
            continue
        shown = stored.get(key) if began_with == value else began_with
        differences.append(f"  {key}: {shown!r} in the run, {value!r} now")
    if "data.validation" in chosen and (config.data.validation is None) != (run.config.data.validation is None):
        differences.append(
            f"  data.validation: {run.config.data.validation!r} in the run, {config.data.validation!r} now"
        )
    if differences:
        raise UserError("\n".join((f"These settings would alter the run in {config.run_dir}:", *differences, REMEDY)))
    file = config.tokenizer.file or ""  # one from the Hub may have changed, but the run has its own copy
    if not file.startswith("hf:") and not is_same_tokenizer(config.tokenizer, checkpoint.tokenizer, exactly=True):
        raise UserError(f"The tokenizer in {file} is not the one that the weights were trained with. {REMEDY}")
    resumed = _inherit(config, run.config.model_dump(), (*stored, *KEPT, *READING))
    resumed.training.resume_from = run.config.training.resume_from
    return resumed


def _branch_settings(config: Config, parent: Description) -> Config:
    """Give a branch its parent's recipe and length, except for what its own settings say."""
    keys = [*parent.config.must_match_on_resume(), *KEPT, *READING]
    keys = [key for key in keys if not key.startswith(NOT_FOR_A_BRANCH)]
    if config.data.train != parent.config.data.train:
        keys = [key for key in keys if not key.startswith("data.")]
    config = _inherit(config, parent.config.model_dump(), tuple(keys))
    stored = parent.config
    if (config.optimizer.name, config.lora, not config.grpo) != (stored.optimizer.name, stored.lora, not stored.grpo):
        raise UserError(
            f"optimizer.name, lora and whether there is a grpo section must be as in {config.training.resume_from}. "
            "To change them, use training.init_from."
        )
    if not any(getattr(config.training, key) for key in RUN_LENGTH_KEYS):
        config.training.num_epochs = parent.length.epochs
        config.training.max_tokens = None if parent.length.epochs else parent.length.tokens
    return config


def _with_model_of(base: StoredModel, config: Config) -> Config:
    """Take the base's `model` settings. The user's may repeat them, or extend the context, but not contradict them."""
    _check_tokenizer(config, base.tokenizer, base.checkpoint.config.tokenizer.vocab_size if base.checkpoint else None)
    stored = base.shape.resolved()
    chosen = config.model.model_dump(exclude_unset=True, exclude_none=True)
    is_longer = chosen.get("seq_len", 0) > stored.seq_len
    for key, value in chosen.items():
        if key in NOT_IN_WEIGHTS or value == getattr(stored, key) or (key, value) == ("size", "auto"):
            continue
        remedy = "Leave the setting out."
        if key == "rope_theta":
            if is_longer and value > stored.rotary_base:
                continue
            remedy = "It may only be raised, together with model.seq_len."
        raise UserError(f"model.{key} is {value!r}, but {base.name} has {getattr(stored, key)!r}. {remedy}")
    # A size is no part of the weights. It is a request to choose the batch and the length of one run.
    shape = ModelConfig.model_validate(stored.model_dump() | {"size": None} | chosen)
    return config.model_copy(update={"model": shape})


def _check_tokenizer(config: Config, tokenizer: Tokenizer, asked_size: int | None = None) -> None:
    """Refuse settings that ask for another tokenizer than the model's, which was trained for `asked_size` entries."""
    settings = config.tokenizer
    remedy = "A model brings its tokenizer: leave the setting out."
    if not is_same_tokenizer(settings, tokenizer):
        raise UserError(f"The tokenizer in {settings.file} is not the one that the weights were trained with. {remedy}")
    sets_size = "vocab_size" in settings.model_fields_set and not names_a_tokenizer(settings)
    if sets_size and settings.vocab_size not in (tokenizer.vocab_size, asked_size):
        raise UserError(
            f"tokenizer.vocab_size is {settings.vocab_size}, but the model's is {tokenizer.vocab_size}. {remedy}"
        )


def _given_names(config: Config) -> set[str]:
    """Return the names of the settings that were given. A null counts only where it turns something off."""
    turns_off = ("optimizer.max_grad_norm", "generation.top_k", *READING)
    names = set()
    for section, settings in given_settings(config).items():
        if isinstance(settings, dict):
            names |= {f"{section}.{key}" for key, value in settings.items() if value is not None}
            names |= {f"{section}.{key}" for key in settings}.intersection(turns_off)
        if settings is not None:
            names.add(section)
    if names & {"data.text_unit", "data.separator"}:  # either replaces the other
        names |= {"data.text_unit", "data.separator"}
    return names


def _inherit(config: Config, values: dict[str, Any], keys: tuple[str, ...]) -> Config:
    """Give each of the settings named in `keys` its value from `values`, unless the user has chosen one."""
    settings = given_settings(config)
    for name in set(keys) - _given_names(config):
        section, _, key = name.partition(".")
        if key:
            settings[section] = (settings.get(section) or {}) | {key: values[section][key]}
        else:
            settings[section] = values[section]
    return parse_config(settings, "the settings with those of the checkpoint")
