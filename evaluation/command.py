"""Scoring stored models, as `evaluate.py` does."""

from collections.abc import Sequence
from typing import Any

from checkpoint import Checkpoint
from checkpoint.stored_model import StoredModel
from config import Config, UserError, get_config, require_list
from data import Corpus, Splits
from data.held_out import HeldOut, HeldOutCorpus, find_held_out
from data.migration import find_in_format_3
from data.opening import Opener
from data.splits import VERSION
from evaluation.likelihood import BATCH_TOKENS
from evaluation.scoring import Scorer
from evaluation.tasks import load_tasks, questions_in
from interop import open_model
from launch import addons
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
    """Score a model on data and tasks, or a run on its own validation data. The arguments are evaluate.py's flags."""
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
    data = require_list(data, "data")
    models = {name: open_model(name) for name in require_list(names, "names")}  # so a mistyped name fails at once
    configs = {name: _config(stored, data, require_list(overrides, "overrides")) for name, stored in models.items()}
    first = next((name for name, stored in models.items() if stored.checkpoint), names[0])
    loaded = load_tasks(tasks, limit, configs[first].data, shots)
    corpora = _open_corpora(models[first], configs[first], is_own=not data) if data or not tasks else []
    if corpora and corpora[0].format.config.grpo:  # such a run was validated on questions
        loaded = {corpus.name or "validation": list(corpus.documents())[:limit] for corpus in corpora}
        corpora = []
    if samples and not any(map(questions_in, loaded.values())):
        raise UserError("--samples is for tasks whose rows have no choices. Name one.")
    if any(corpus.holds_ids or corpus.config.validation_max_tokens for corpus in corpora):
        vocabularies = [stored.tokenizer.backend.get_vocab(with_added_tokens=False) for stored in models.values()]
        if vocabularies.count(vocabularies[0]) < len(models):
            raise UserError("Token files and data.validation_max_tokens give each tokenizer another text. Give --data.")

    results: dict[str, dict[str, Any]] = {}
    for name, stored in models.items():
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
    run = stored.checkpoint.config if stored.checkpoint else None
    settings: dict[str, Any] = {"model": stored.shape.model_dump(), "generation": stored.generation.model_dump()}
    settings["data"] = run.data.model_dump() if run else {}
    settings["runtime"] = {"precision": run.runtime.precision if run else "fp32"}
    own = settings["data"].get("validation")
    if data and data not in (own, [own]):  # a run's limits are for its own validation data
        settings["data"] |= {"validation": data, "validation_max_bytes": None, "validation_max_tokens": None}
    config = get_config(settings, overrides)
    if any(value != getattr(stored.shape, key) for key, value in config.model if key != "seq_len"):
        raise UserError("Of a stored model's settings, only model.seq_len can be changed.")
    return config


def _open_corpora(stored: StoredModel, config: Config, is_own: bool) -> list[Corpus]:
    """Open `data.validation`, or else what a run held out."""
    grpo = stored.checkpoint.config.grpo if stored.checkpoint and is_own else None
    if (grpo and grpo.reward != "exact_match") or not (stored.checkpoint or config.data.validation):
        raise UserError(f"Say what to score {stored.name} on, with --data or --task.")
    config = config.model_copy(update={"grpo": grpo})
    return (
        validation_of(stored.checkpoint, config)
        if stored.checkpoint
        else Opener(addons.record_format(config)).open_validation()
    )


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


def _find_again(corpus: Corpus, stored: dict[str, Any]) -> dict[str, HeldOut]:
    cuts = stored.get("held_out")
    find = find_held_out if stored.get("version") == VERSION else find_in_format_3
    found = find(corpus, corpus.documents(), cuts) if cuts else {}
    if not cuts or len(found) < len(cuts):
        raise UserError(f"{corpus.sources[0].name} has changed, and not all held-out documents can be found in it.")
    return found
