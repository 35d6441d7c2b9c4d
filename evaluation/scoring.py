"""Scoring task items by the likelihood of each choice, with lm-evaluation-harness's conventions."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from config import GenerationConfig, UserError, require_list
from config.messages import progress_bar
from data.records import repair
from evaluation.answers import Question, score_answers, standard_error
from evaluation.tasks import Item
from evaluation.validation import evaluating
from model import LanguageModel, Precision
from tokenizer import Tokenizer

BATCH_TOKENS = 2048


class Request(NamedTuple):
    """A context and one choice, as ids."""

    ids: list[int]
    choice_length: int  # how many of the last ids are the choice


def make_request(tokenizer: Tokenizer, context: str, choice: str, seq_len: int) -> Request:
    """Encode a context and a choice. A context that is too long loses its beginning."""
    if context.strip():
        # Encoded together, as in running text. Spaces that end the context belong to the choice.
        ids = tokenizer.encode_prompt(f"{context} {choice}")
        choice_length = len(ids) - len(tokenizer.encode_prompt(context.rstrip()))
    else:
        ids = [tokenizer.bos_id, *tokenizer.encode(f"{context} {choice}")]
        choice_length = len(ids) - 1
    return _fit(ids, choice_length, choice, seq_len)


def item_requests(tokenizer: Tokenizer, item: Item, seq_len: int) -> list[Request]:
    """A request for each choice."""
    if item.delimiter == " ":
        return [make_request(tokenizer, item.context, choice, seq_len) for choice in item.choices]
    # A token may span the context's end and a choice's start. So all choices are scored from where any differs.
    texts = [item.context, *(item.context + item.delimiter + choice for choice in item.choices)]
    context, *encoded = ([tokenizer.bos_id, *tokenizer.encode(text)] for text in texts)
    shared = len(os.path.commonprefix([context, *encoded]))
    return [_fit(ids, len(ids) - shared, choice, seq_len) for ids, choice in zip(encoded, item.choices, strict=True)]


def _fit(ids: list[int], choice_length: int, choice: str, seq_len: int) -> Request:
    if choice_length > seq_len:
        raise UserError(
            f"The choice {choice[:40]!r}... has {choice_length} tokens, and the model's context only {seq_len}."
        )
    return Request(ids[-seq_len - 1 :], max(choice_length, 1))


def score_requests(
    model: LanguageModel, requests: Sequence[Request], batch_tokens: int, name: str
) -> list[tuple[float, bool]]:
    """Each choice's log-likelihood, and whether greedy decoding gives it."""
    results = [(0.0, False)] * len(requests)
    waiting = sorted(range(len(requests)), key=lambda index: -len(requests[index].ids))  # for little padding
    with progress_bar(name, len(requests), "choices") as bar:
        while waiting:
            count = max(1, batch_tokens // len(requests[waiting[0]].ids))
            taken, waiting = waiting[:count], waiting[count:]
            batch = [requests[index] for index in taken]
            sequences = pad_sequence([torch.tensor(request.ids) for request in batch], batch_first=True)
            sequences = sequences.to(next(model.parameters()).device)  # (batch, time)
            spans = [range(len(ids) - choice_length, len(ids)) for ids, choice_length in batch]  # of the choices
            row = torch.tensor([number for number, span in enumerate(spans) for _ in span])
            column = torch.tensor([place for span in spans for place in span])
            logits = model.project(model.decode(sequences[:, :-1])[row, column - 1]).float()
            targets, lengths = sequences[row, column], list(map(len, spans))
            losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none").cpu().split(lengths)
            hits = (logits.argmax(dim=1) == targets).cpu().split(lengths)
            for index, loss, hit in zip(taken, losses, hits, strict=True):
                results[index] = (-loss.sum().item(), bool(hit.all()))
            bar.update(len(taken))
    return results


def score(model: LanguageModel, tokenizer: Tokenizer, texts: Sequence[str]) -> list[float]:
    """Each text's log-probability in nats, after the start token. A long text is scored one context at a time."""
    texts, seq_len = require_list(texts, "texts"), model.config.seq_len
    owners, requests, totals = [], [], [0.0] * len(texts)
    for index, text in enumerate(texts):
        ids = [tokenizer.bos_id, *tokenizer.encode(str(repair(text)))]
        for start in range(0, len(ids) - 1, seq_len):
            window = ids[start : start + seq_len + 1]
            owners.append(index)
            requests.append(Request(window, len(window) - 1))
    with evaluating(model, Precision(next(model.parameters()).device)):
        for index, (log_prob, _) in zip(owners, score_requests(model, requests, BATCH_TOKENS, "texts"), strict=True):
            totals[index] += log_prob
    return totals


def score_task(
    model: LanguageModel,
    tokenizer: Tokenizer,
    items: Sequence[Any],
    batch_tokens: int,
    name: str = "",
    settings: GenerationConfig | None = None,
    chat: bool = True,
    samples: int | None = None,
) -> dict[str, Any]:
    """A task's accuracies. Call it inside `evaluating`. The last three arguments are for `score_answers`.

    `predictions` holds each item's chosen index, or -1 for a missed single choice.
    """
    items = require_list(items, "items")
    if isinstance(items[0], Question):
        return score_answers(model, tokenizer, items, settings or GenerationConfig(), chat, samples, name)
    requests = [request for item in items for request in item_requests(tokenizer, item, model.config.seq_len)]
    results = iter(score_requests(model, requests, batch_tokens, name))
    predictions, normalised = [], []
    for item in items:
        likelihoods, greedy = zip(*(next(results) for _ in item.choices), strict=True)
        if len(item.choices) == 1:
            predictions.append(0 if greedy[0] else -1)
            normalised.append(predictions[-1])
        else:
            predictions.append(int(np.argmax(likelihoods)))
            normalised.append(int(np.argmax(np.divide(likelihoods, [len(choice) or 1 for choice in item.choices]))))
    metrics: dict[str, Any] = {"items": len(items)}
    for prefix, chosen in (("", predictions), ("normalized_", normalised)):
        is_right = [choice == item.answer for choice, item in zip(chosen, items, strict=True)]
        metrics[f"{prefix}accuracy"] = sum(is_right) / len(items)
        metrics[f"{prefix}standard_error"] = standard_error(is_right)
        metrics[f"{prefix}predictions"] = chosen
    return metrics
