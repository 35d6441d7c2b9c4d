"""Scoring stored models, as `evaluate.py` does."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from checkpoint.stored_model import StoredModel
from config import Config, UserError, get_config, notice, require_list
from data import Corpus
from evaluation.answers import QuestionItem
from evaluation.likelihood import BATCH_TOKENS
from evaluation.scoring import Scorer
from evaluation.tasks import Task, load_tasks, questions_in
from generation.conversations import FieldNames
from interop import open_model
from launch.data import open_validation, validation_of
from launch.world import World
from model import Objective, choose_precision
from model.costs import count_parameters
from model.interface import evaluating
from tokenizer.chat import ChatEncoder
from training.validation import validate


def evaluate_model(
    name: str,
    data: Sequence[str] = (),
    tasks: Sequence[str] = (),
    limit: int | None = None,
    overrides: Sequence[str] = (),
    allow_changed_model: bool = False,
    samples: int | None = None,
    chat: bool | None = None,
    shots: int = 0,
) -> dict[str, Any]:
    """Score a model on data and tasks. With neither, a run is scored on its own validation data.

    Tasks without choices get pass@k from `samples` replies, and go through the chat template if `chat` says so, which
    by default it does for a chat model. `shots` solved examples precede each item of any task but CORE.
    """
    results = compare_models([name], data, tasks, limit, overrides, allow_changed_model, samples, chat, shots)[name]
    return {key: value for key, value in results.items() if key not in ("parameters", "seq_len")}


def compare_models(
    names: Sequence[str],
    data: Sequence[str] = (),
    tasks: Sequence[str] = (),
    limit: int | None = None,
    overrides: Sequence[str] = (),
    allow_changed_model: bool = False,
    samples: int | None = None,
    chat: bool | None = None,
    shots: int = 0,
) -> dict[str, dict[str, Any]]:
    """Return each model's results, with its `parameters` and `seq_len`. All read what the first run would read."""
    if shots < 0:
        raise UserError(f"--shots must be 0 or more, but is {shots}.")
    data = require_list(data, "data")
    models = {name: open_model(name) for name in require_list(names, "names")}  # so a mistyped name fails at once
    configs = {name: _config(stored, data, require_list(overrides, "overrides")) for name, stored in models.items()}
    first = next((name for name, stored in models.items() if stored.checkpoint), names[0])
    if tasks or data:
        loaded = load_tasks(tasks, limit, FieldNames.of(configs[first].data), shots)
        corpora = _open_text(models[first], configs[first]) if data else []
    else:
        loaded, corpora = _own_validation(models[first], configs[first], limit)
    _check_same_text(list(models.values()), corpora, configs[first])
    if samples and not any(map(questions_in, loaded.values())):
        raise UserError("--samples is for tasks whose rows have a question and an answer, and no choices. Name one.")
    if shots and not any(isinstance(task, list) for task in loaded.values() if tasks):
        raise UserError("--shots needs a --task other than core, whose tasks have their own numbers of examples.")

    results = {}
    for name, stored in models.items():
        if len(models) > 1:
            notice(f"Scoring {name}.")
        config = configs[name]
        seq_len = config.model.seq_len
        precision = choose_precision(config.runtime)
        model = stored.build(precision.device, allow_changed_model or config.training.allow_changed_model)
        model.config = config.model  # with the context that was asked for
        shape = (max(1, BATCH_TOKENS // seq_len), seq_len)
        metrics = validate(Objective(model).eval(), corpora, stored.tokenizer, shape, precision, World(), limit)
        date = stored.checkpoint.description.date if stored.checkpoint else None
        encoder = ChatEncoder(stored.tokenizer, date) if chat or (chat is None and stored.is_chat) else None
        scorer = Scorer(model, stored.tokenizer, config.generation, encoder, samples)
        results[name] = {"parameters": count_parameters(model), "seq_len": seq_len}
        results[name] |= {key.removeprefix("validation/"): value for key, value in metrics.items()}
        with evaluating(model, precision):
            results[name]["tasks"] = {label: scorer.score(label, task) for label, task in loaded.items()}
        del model, scorer  # before the next one is built
    return results


def _config(stored: StoredModel, data: list[str], overrides: list[str]) -> Config:
    """Start from a run's own way of reading and computing, so that the scores equal those of its validation."""
    settings: dict[str, Any] = {"model": stored.shape.model_dump(), "generation": stored.generation.model_dump()}
    settings |= {"data": {}, "runtime": {"precision": "fp32"}}
    if stored.checkpoint:
        run = stored.checkpoint.config
        settings |= {"data": run.data.model_dump(), "runtime": {"precision": run.runtime.precision}}
    if data and settings["data"].get("validation") not in (data, data[0] if len(data) == 1 else data):
        settings["data"] |= {"validation": data, "validation_max_bytes": None, "validation_max_tokens": None}
    config = get_config(settings, overrides)
    for key, value in config.model:
        if key != "seq_len" and value != getattr(stored.shape, key):
            raise UserError(f"model.{key} is fixed by the weights of {stored.name}. Only model.seq_len can be changed.")
    return config


def _open_text(stored: StoredModel, config: Config) -> list[Corpus]:
    if stored.checkpoint and stored.checkpoint.config.data.validation == config.data.validation:
        return validation_of(stored.checkpoint, config)
    return [] if config.data.validation is None else open_validation(config)


def _own_validation(stored: StoredModel, config: Config, limit: int | None) -> tuple[dict[str, Task], list[Corpus]]:
    """Return what a run was validated on: questions if it learned from rewards, and otherwise text."""
    grpo = stored.checkpoint.config.grpo if stored.checkpoint else None
    if grpo and grpo.reward != "exact_match":
        raise UserError(f"{stored.name} was not validated by exact match. Say what to score, with --task or --data.")
    corpora = _open_text(stored, config.model_copy(update={"grpo": grpo}))
    if not corpora:
        raise UserError(f"Say what to score {stored.name} on, with --data or --task.")
    if not grpo:
        return {}, corpora
    tasks: dict[str, Task] = {}
    for corpus in corpora:
        questions = islice(corpus.documents(), limit)
        tasks[corpus.name or "validation"] = [QuestionItem(each.turns, each.answer, each.row) for each in questions]
    return tasks, []


def _check_same_text(models: list[StoredModel], corpora: list[Corpus], config: Config) -> None:
    """Ids, and a limit that counts them, stand for another text under each vocabulary."""
    first, *others = (stored.tokenizer.backend.get_vocab(with_added_tokens=False) for stored in models)
    if not corpora or all(vocabulary == first for vocabulary in others):
        return
    if any(corpus.holds_token_ids for corpus in corpora):
        raise UserError("Models with different tokenizers cannot be compared on token files. Give --data as text.")
    if config.data.validation_max_tokens:
        raise UserError(
            "data.validation_max_tokens would give each tokenizer another text. "
            "Set it to null, and limit the text with data.validation_max_bytes or --limit."
        )
