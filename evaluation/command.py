"""What `evaluate.py` does."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from checkpoint import Description
from config import Config, DataConfig, UserError, get_config, notice, printable, require_list
from config.messages import markdown_table
from data import Corpus, OrderedBatches, Splits, held_out_corpora, validation_corpora
from evaluation.answers import Question
from evaluation.scoring import BATCH_TOKENS, score_task
from evaluation.tasks import load_tasks
from evaluation.validation import evaluating, score_corpus, summarise
from interop import StoredModel, open_model
from model import Objective, choose_precision
from model.costs import count_parameters
from tokenizer.chat import PLAIN_TEMPLATE


def evaluate_model(
    name: str,
    data: Sequence[str] = (),
    tasks: Sequence[str] = (),
    limit: int | None = None,
    overrides: Sequence[str] = (),
    allow_changed_model: bool = False,
    samples: int | None = None,
    chat: bool | None = None,
) -> dict[str, Any]:
    """Score a model on data and tasks. With neither data nor tasks, a run is scored on its own validation data.

    Tasks without choices get pass@k from `samples` replies. `chat` says whether their questions go through the chat
    template, which by default they do for a chat model.
    """
    data, tasks, overrides = _lists(data=data, tasks=tasks, overrides=overrides)
    stored = open_model(name)
    config = get_config(_starting_settings(stored, data), overrides)
    items, corpora = _open(name, stored, config, data, tasks, limit)
    return _score(stored, config, corpora, items, limit, allow_changed_model, samples, chat)[0]


def compare_models(
    names: Sequence[str],
    data: Sequence[str] = (),
    tasks: Sequence[str] = (),
    limit: int | None = None,
    overrides: Sequence[str] = (),
    allow_changed_model: bool = False,
    samples: int | None = None,
    chat: bool | None = None,
) -> dict[str, dict[str, Any]]:
    """Each model's results, with its `parameters` and `seq_len`. All read the text that the first run would read."""
    names, data, tasks, overrides = _lists(names=names, data=data, tasks=tasks, overrides=overrides)
    models = {name: open_model(name) for name in names}  # so that a mistyped name fails before any scoring
    configs = {name: get_config(_starting_settings(stored, data), overrides) for name, stored in models.items()}
    first = next((name for name, stored in models.items() if stored.checkpoint), names[0])
    items, corpora = _open(first, models[first], configs[first], data, tasks, limit)
    _check_same_text(list(models.values()), corpora)
    results = {}
    for name, stored in models.items():
        notice(f"Scoring {name}.")
        scores, parameters = _score(stored, configs[name], corpora, items, limit, allow_changed_model, samples, chat)
        results[name] = {"parameters": parameters, "seq_len": configs[name].model.seq_len, **scores}
    if len({scores.get("bytes") for scores in results.values()}) > 1:
        notice("The models were scored on different bytes, since their contexts or chat templates cut the text apart.")
    return results


def _lists(**arguments: Sequence[str]) -> list[list[str]]:
    return [require_list(values, name) for name, values in arguments.items()]


def _check_same_text(models: list[StoredModel], corpora: list[Corpus]) -> None:
    """Ids, and a limit that counts them, stand for another text under each vocabulary."""
    first, *others = (stored.tokenizer.backend.get_vocab(with_added_tokens=False) for stored in models)
    if all(vocabulary == first for vocabulary in others):
        return
    if any(corpus.holds_token_ids for corpus in corpora):
        raise UserError("Models with different tokenizers cannot be compared on token files. Give --data as text.")
    if any(corpus.config.validation_max_tokens for corpus in corpora):
        raise UserError(
            "data.validation_max_tokens would give each tokenizer another text. "
            "Set it to null, and limit the text with data.validation_max_bytes or --limit."
        )


def _open(
    name: str, stored: StoredModel, config: Config, data: Sequence[str], tasks: Sequence[str], limit: int | None
) -> tuple[dict[str, list[Any]], list[Corpus]]:
    """The items of each task, and the text. A run that learned from rewards was validated on questions."""
    run = stored.checkpoint.description if stored.checkpoint else None
    if tasks or data or not (run and run.config.grpo):
        return load_tasks(tasks, limit), [] if tasks and not data else _open_text(name, stored, config)
    if run.documents_from_python or run.config.grpo.reward != "exact_match":
        raise UserError(f"{name} was not validated by exact match on a file. Say what to score, with --task or --data.")
    from finetuning.grpo.questions import open_questions, questions_of

    splits = open_questions(run.config.model_copy(update={"data": config.data}), stored.tokenizer, run.train)
    return {corpus.name or "validation": questions_of(corpus)[:limit] for corpus in splits.validation}, []


def _open_text(name: str, stored: StoredModel, config: Config) -> list[Corpus]:
    run = stored.checkpoint.description if stored.checkpoint else None
    if run and run.config.data.validation == config.data.validation:
        corpora = _own_validation(name, run, config.data)
    elif config.data.validation is not None:
        corpora = validation_corpora(config.data.validation, config.data)
    else:
        raise UserError(f"Say what to score {name} on, with --data or --task.")
    if config.data.validation_max_bytes:
        notice(f"Scoring at most {config.data.validation_max_bytes:,} bytes, as data.validation_max_bytes says.")
    if config.data.validation_max_tokens:
        notice(f"Scoring at most {config.data.validation_max_tokens:,} tokens, as data.validation_max_tokens says.")
    return corpora


def _own_validation(name: str, run: Description, data: DataConfig) -> list[Corpus]:
    """A run's validation data, read as the run read it."""
    if data.validation is None and run.documents_from_python:
        raise UserError(
            f"{name} was validated on some of the documents that its Trainer was given, which the run does not store. "
            "Say what to score it on, with --data or --task."
        )
    if data.validation is None:
        return held_out_corpora(data, run.train, run.config.tokenizer.file)
    corpora = validation_corpora(data.validation, data, stored=run.train)
    if data == run.config.data and run.validation not in (None, Splits([], corpora).validation_state()):
        notice(f"The data in data.validation has changed since {name} was trained, so its scores are not the run's.")
    return corpora


def _score(
    stored: StoredModel,
    config: Config,
    corpora: list[Corpus],
    items: dict[str, list[Any]],
    limit: int | None,
    allow_changed_model: bool,
    samples: int | None,
    chat: bool | None,
) -> tuple[dict[str, Any], int]:
    """The results, and the number of parameters."""
    for key, value in config.model:
        if key != "seq_len" and value != getattr(stored.model_config, key):
            notice(f"model.{key} has no effect here. Of the model settings, only model.seq_len can be changed.")
    if samples and not any(isinstance(each[0], Question) for each in items.values()):
        raise UserError("--samples is for tasks whose rows have a question and an answer, and no choices. Name one.")
    precision, seq_len = choose_precision(config.runtime), config.model.seq_len
    model = stored.build(precision.device, allow_changed_model or config.training.allow_changed_model)
    shape = (max(1, BATCH_TOKENS // seq_len), seq_len)
    scores = {}
    for corpus in corpora:
        batches = OrderedBatches(corpus, stored.tokenizer, shape, limit)
        scores[corpus.name] = score_corpus(Objective(model).eval(), batches, precision)
    asking = (config.generation, _is_chat_model(stored) if chat is None else chat, samples)
    with evaluating(model, precision):
        task_scores = {
            task: score_task(model, stored.tokenizer, items[task], BATCH_TOKENS, task, *asking) for task in items
        }
    return {**(summarise(scores) if scores else {}), "tasks": task_scores}, count_parameters(model)


def _is_chat_model(stored: StoredModel) -> bool:
    """A run that was trained on chats, or any other model that brings a chat template."""
    if stored.checkpoint:
        return stored.checkpoint.config.data.format == "chat"
    has_file = Path(stored.name, "chat_template.jinja").exists()
    return has_file or stored.tokenizer.conventions.chat_template != PLAIN_TEMPLATE


def _starting_settings(stored: StoredModel, data: Sequence[str]) -> dict[str, Any]:
    """A run's own way of reading and computing, so that the scores equal those of its validation."""
    config: Config | None = stored.checkpoint.config if stored.checkpoint else None
    settings: dict[str, Any] = {
        "model": stored.model_config.model_dump(),
        "data": {"train": "unused"},
        "runtime": {"precision": "fp32"},
        "generation": stored.generation.model_dump(),
    }
    if config:
        settings |= {"data": config.data.model_dump(), "runtime": {"precision": config.runtime.precision}}
    if data and settings["data"].get("validation") not in (data, data[0] if len(data) == 1 else data):
        settings["data"] |= {"validation": data, "validation_max_bytes": None, "validation_max_tokens": None}
    return settings


def format_results(results: dict[str, Any]) -> str:
    """The results of `evaluate_model` as lines for the terminal."""
    metrics = {key: value for key, value in results.items() if key != "tasks"}
    lines = [f"{key:<16} {value:{',' if isinstance(value, int) else '.4f'}}" for key, value in metrics.items()]
    with_choices = {name: task for name, task in results["tasks"].items() if "accuracy" in task}
    if with_choices:
        lines.append(f"{'task':<16} {'items':>6}  {'accuracy':<15}  length-normalised")
    for name, task in with_choices.items():
        cells = (f"{task[f'{kind}accuracy']:.4f} ± {task[f'{kind}standard_error']:.4f}" for kind in ("", "normalized_"))
        lines.append(f"{name:<16} {task['items']:>6}  " + "  ".join(cells))
    for name, task in results["tasks"].items():
        if name not in with_choices:
            lines += _format_answers(name, task)
    return printable("\n".join(lines))


def _format_answers(name: str, task: dict[str, Any]) -> list[str]:
    asked = "through the chat template" if task["chat"] else "as plain text"
    return [
        f"{name}: {task['items']:,} questions, asked {asked}",
        *(f"  {key:<14} {text}" for key, text in _answer_scores(task, digits=4).items()),
        f"  {'length':<14} {task['reply_tokens']:.1f} tokens a reply",
        f"  {'thinking':<14} {task['thinking_fraction']:.1%} of the replies, for {task['thought_tokens']:.1f} tokens",
        f"  {'cut off':<14} {task['cut_off_fraction']:.1%} of the replies, by the context or by "
        f"generation.max_new_tokens={task['max_new_tokens']}",
    ]


def _answer_scores(task: dict[str, Any], digits: int) -> dict[str, str]:
    keys = (key for key in task if f"{key}_standard_error" in task)
    return {key: f"{task[key]:.{digits}f} ± {task[f'{key}_standard_error']:.{digits}f}" for key in keys}


def format_comparison(results: dict[str, dict[str, Any]]) -> str:
    """The results of `compare_models` as a Markdown table. It omits the loss, which depends on the tokenizer."""
    table = []
    for name, scores in results.items():
        row = {"model": name, "parameters": f"{scores['parameters']:,}", "context": f"{scores['seq_len']:,}"}
        for key in scores:
            if (prefix := key.removesuffix("perplexity")) != key:
                bits = scores.get(f"{prefix}bits_per_byte")  # a tokenizer that loses text has none
                row[f"{prefix}bits per byte"] = "none" if bits is None else f"{bits:.4f}"
        for task, score in scores["tasks"].items():
            if "exact_match" in score:
                row |= {f"{task} {key}": text for key, text in _answer_scores(score, digits=3).items()}
                row |= {f"{task} {kind}": f"{score[f'{kind}_fraction']:.0%}" for kind in ("thinking", "cut_off")}
                continue
            row[f"{task} accuracy"] = f"{score['accuracy']:.3f} ± {score['standard_error']:.3f}"
            row[f"{task} normalised"] = f"{score['normalized_accuracy']:.3f}"
        table.append(row)
    return markdown_table([list(table[0]), *(list(row.values()) for row in table)])
