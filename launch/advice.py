"""What a run and a dry run say of a plan: its figures, how it would be wasted, and which settings have no effect."""

import math
from collections.abc import Iterator

from config import Config, ModelConfig
from config.section import Section
from finetuning.grpo.questions import questions_of
from launch.disk import disk_warnings
from launch.plan import Plan
from launch.repeats import is_regularised, most_epochs, most_tokens
from launch.speed import describe_seconds

MANY_EPOCHS = 8
LEAST_MUON_LR = 0.002
ONLY_FOR_MUON = (
    "embedding_multiple",
    "head_multiple",
    "norm_multiple",
    "table_decay_multiple",
    "momentum",
    "muon_update",
)
SCHEDULES_THAT_USE = {
    "decay_share": {"wsd"},
    "final_share": {"wsd", "cosine"},
    "drop_at": {"step"},
    "drop_factor": {"step"},
}


def advice(plan: Plan) -> Iterator[str]:
    """Everything that the user should hear before the run starts, a sentence or two each."""
    yield from plan.description.reasons
    yield from _repeats(plan)
    yield from (f"Warning: {warning}" for warning in _waste(plan))
    yield from disk_warnings(plan.config, plan.costs, plan.length.steps)
    yield from (f"{key} has no effect, because {reason}." for key, reason in _ignored(plan))


def _repeats(plan: Plan) -> Iterator[str]:
    config, training, optimizer = plan.config, plan.config.training, plan.config.optimizer
    epochs = plan.length.tokens / (plan.epoch_tokens or math.inf)
    if is_regularised(config, epochs):
        yield (
            f"The run reads its data about {epochs:,.0f} times, so it is regularised: optimizer.weight_decay is "
            f"{optimizer.weight_decay}, optimizer.table_decay_multiple {optimizer.table_decay_multiple}, "
            f"training.input_noise {training.input_noise}, training.average_share {training.average_share}, and "
            f"data.shift_epochs {str(config.data.shift_epochs).lower()}."
        )
    elif epochs > MANY_EPOCHS and not (config.grpo or training.input_noise):
        yield (
            f"Warning: the run reads its data about {epochs:,.0f} times, and the model will start to memorise it. "
            "Add data, shorten the run, or use --config auto, which regularises such a run."
        )
    if _data_runs_out(plan):
        remedy = "" if training.init_from else ", or start from a trained model with training.init_from"
        yield (
            f"The data runs out before the time does, and the run keeps to {most_epochs(config)} epochs. More time "
            f"would not help. For a better model, add more text{remedy}."
        )


def _data_runs_out(plan: Plan) -> bool:
    return plan.length.tokens + plan.config.batch_tokens > most_tokens(plan.config, plan.epoch_tokens)


def _waste(plan: Plan) -> Iterator[str]:
    config, optimizer = plan.config, plan.config.optimizer
    if plan.start.given["optimizer.warmup_steps"] and (optimizer.warmup_steps or 0) >= plan.length.steps:
        yield (
            f"optimizer.warmup_steps is {optimizer.warmup_steps:,}, and the run has {plan.length.steps:,} steps, so "
            "the learning rate never reaches its peak. Leave the setting out."
        )
    from_scratch = not config.training.init_from and not config.training.resume_from
    if optimizer.name == "muon" and from_scratch and (plan.start.given["optimizer.lr"] or 1) < LEAST_MUON_LR:
        yield (
            f"optimizer.lr is {optimizer.lr}, which suits AdamW, but the optimizer is Muon, which needs about 0.02. "
            "Leave the setting out, or set optimizer.name to adamw."
        )
    if (size := config.model.parameter_count) and not 0.8 < plan.size / size < 1.25:
        yield (
            f"the model has about {plan.size:,} parameters, and not the {config.model.size} of model.size, which "
            "only fills in unset keys. Unset the other model settings, or change the vocabulary."
        )


def _ignored(plan: Plan) -> Iterator[tuple[str, str]]:
    config = plan.config
    if plan.tokenizer_was_given:
        for key in _changed(config.tokenizer, "vocab_size", "min_frequency", "sample_bytes"):
            if key != "vocab_size" or config.tokenizer.vocab_size != plan.tokenizer.vocab_size:
                yield f"tokenizer.{key}", f"the tokenizer exists already, with {plan.tokenizer.vocab_size:,} entries"
    if not config.tokenizer.file and config.tokenizer.special_tokens:
        yield "tokenizer.special_tokens", "tokenizer.file is not set"
    if config.optimizer.name == "adamw" or config.lora or config.grpo:
        for key in _changed(config.optimizer, *ONLY_FOR_MUON):
            yield f"optimizer.{key}", "the optimizer is not Muon"
    for key in _changed(config.optimizer, *SCHEDULES_THAT_USE):
        if not SCHEDULES_THAT_USE[key] & {config.optimizer.schedule, config.optimizer.weight_decay_schedule}:
            yield f"optimizer.{key}", f"the schedule is {config.optimizer.schedule}"
    if not config.training.tasks:
        for key in _changed(config.training, "tasks_every", "task_limit"):
            yield f"training.{key}", "training.tasks is empty"
    if config.grpo:
        unused = {"training": ("label_smoothing", "z_loss"), "data": ("validation_max_bytes", "validation_max_tokens")}
        for section, keys in unused.items():
            for key in _changed(getattr(config, section), *keys):
                yield f"{section}.{key}", "the run learns from rewards"
    if config.data.format != "chat":
        for key in _changed(config.data, "question_key", "reasoning_key", "reasoning_separator"):
            yield f"data.{key}", "data.format is not chat"


def _changed(section: Section, *keys: str) -> list[str]:
    return [key for key in keys if getattr(section, key) != type(section).model_fields[key].default]


def describe_batch(config: Config) -> str:
    """The batch in one line."""
    if config.grpo:
        return f"{config.training.batch_size} questions per step, with {config.grpo.group_size} replies to each"
    return f"{config.batch_tokens:,} tokens per step, in {config.training.batch_size} sequences"


def describe_shape(model: ModelConfig) -> str:
    """The architecture in one line."""
    heads = f"{model.q_head} query and {model.kv_head} key-value heads"
    return (
        f"{model.n_layers} layers, width {model.d_model}, {heads}, feed-forward {model.d_ff}, context {model.seq_len}"
    )


def describe_corpus(plan: Plan) -> str:
    """The size of the corpus, and how often the run reads it."""
    if not plan.epoch_tokens:
        return "of unknown size"
    epochs = plan.length.epochs or plan.length.tokens / plan.epoch_tokens
    if plan.config.grpo:
        return f"{sum(len(questions_of(corpus)) for corpus in plan.splits.train):,} questions, so {epochs:,.2f} epochs"
    return f"about {plan.epoch_tokens:,} tokens, so {epochs:,.2f} epochs"


def describe_time(plan: Plan | None, seconds: float) -> str:
    """The training time that `seconds` estimates, or that the settings ask for."""
    if plan and plan.config.grpo:
        return "depends on the replies. The counts of tokens are for replies that fill the context."
    if plan and (minutes := plan.config.training.max_minutes):
        if _data_runs_out(plan):
            return f"under {minutes:g} minutes of training, since the data runs out first"
        return f"about {minutes:g} minutes of training, as training.max_minutes says"
    return f"roughly {describe_seconds(seconds)} of training (an estimate)"
