"""The likelihood of texts under a model. The options of an item share the computation of their prompt."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from config import require_list
from config.messages import progress_bar
from evaluation.items import Item
from generation.conversations import require_text
from model import LanguageModel, Precision
from model.interface import evaluating
from tokenizer import Tokenizer

BATCH_TOKENS = 2048
LOGIT_ROWS = 1024  # projected at a time, since the logits of a large batch would take gigabytes
PROMPT_MULTIPLE = 16  # Shared prompts are cut to a multiple of this, so that those of a batch need no padding.


class Request(NamedTuple):
    """A sequence of ids, of which the last `scored` are scored."""

    ids: np.ndarray
    scored: int


class Likelihood(NamedTuple):
    """The log-probability of a request's scored ids, and whether greedy decoding gives them."""

    nats: float
    is_greedy: bool


def encode_item(tokenizer: Tokenizer, item: Item, seq_len: int) -> list[Request]:
    """Return a request for each option, or none if a choice is too long. A long context loses its beginning."""
    context = item.contexts[0] + item.delimiter if item.is_core else item.contexts[0]
    is_running_text = not item.is_core and item.delimiter == " " and context.strip()
    start = [] if is_running_text and not tokenizer.conventions.prompt_has_bos else [tokenizer.bos_id]
    # Each option is encoded whole, as a token may span a context's end. Spaces before a choice belong to it.
    prompt, *options = ([*start, *ids] for ids in tokenizer.encode_batch([context.rstrip(), *item.options()]))
    if len(item.contexts) > 1:
        lengths = [_common_length([ids[:0:-1] for ids in options])] * len(options)
    elif item.is_core and len(options) > 1:
        lengths = [len(ids) - _common_length(options) for ids in options]
    else:
        unscored = max(_common_length([prompt, *options]), 1)
        lengths = [max(len(ids) - unscored, 1) for ids in options]
    window = seq_len if item.is_core else seq_len + 1  # CORE counts the last id, although it is never an input
    if max(lengths) >= window:
        return []
    return [Request(np.array(ids[-window:], np.int32), length) for ids, length in zip(options, lengths, strict=True)]


def predict(
    model: LanguageModel, tokenizer: Tokenizer, batch_tokens: int, name: str, items: Sequence[Item]
) -> list[tuple[int, int] | None]:
    """Return each item's chosen option, plain and normalised. A sole option that is missed is -1, and too long None."""
    groups = [encode_item(tokenizer, item, model.config.seq_len) for item in items]
    results = score_requests(model, groups, batch_tokens, name)
    return [_choose(*each) if each[1] else None for each in zip(items, groups, results, strict=True)]


def _choose(item: Item, requests: list[Request], results: list[Likelihood]) -> tuple[int, int]:
    if len(results) == 1:
        return (0, 0) if results[0].is_greedy else (-1, -1)
    nats = [result.nats for result in results]
    if item.is_core:
        # A choice with which all others begin has no token left to score. As in nanochat, it wins only if it is first.
        means = [total / each.scored if each.scored else math.nan for total, each in zip(nats, requests, strict=True)]
        best = means.index(max(means))
        return best, best
    return int(np.argmax(nats)), int(np.argmax(np.divide(nats, [len(choice) or 1 for choice in item.choices])))


def score_requests(
    model: LanguageModel, groups: Sequence[list[Request]], batch_tokens: int, name: str
) -> list[list[Likelihood]]:
    """Score each group of requests. `name` labels a progress bar."""
    results: list[list[Likelihood]] = [[] for _ in groups]
    with progress_bar(name, len(groups), "items") as bar:
        for shared, indices in _batches(groups, batch_tokens, model.cache_is_exact):
            likelihoods = iter(_score_batch(model, [groups[index] for index in indices], shared))
            for index in indices:
                results[index] = [next(likelihoods) for _ in groups[index]]
            bar.update(len(indices))
    return results


def _batches(groups: Sequence[list[Request]], batch_tokens: int, may_share: bool) -> Iterator[tuple[int, list[int]]]:
    """Yield the length of a shared prompt, and the indices of groups that have it and are about equally long."""
    by_shared = defaultdict(list)
    for index, group in enumerate(groups):
        if not group:
            continue
        shared = 0
        if may_share and len(group) > 1:  # the id before the first scored one is read with the choice
            shared = _common_length([ids[: len(ids) - max(scored, 1) - 1].tolist() for ids, scored in group])
        by_shared[shared - shared % PROMPT_MULTIPLE].append((max(len(ids) for ids, _ in group), index))
    for shared, entries in by_shared.items():
        entries.sort(reverse=True)
        most_options = max(len(groups[index]) for _, index in entries)
        while entries:
            longest = entries[0][0]
            count = max(1, batch_tokens // (shared + most_options * (longest - shared)))
            yield shared, [index for _, index in entries[:count]]
            del entries[:count]


def _score_batch(model: LanguageModel, groups: list[list[Request]], shared: int) -> list[Likelihood]:
    """Read the first `shared` ids once for each group, and the others once for each request."""
    requests = [request for group in groups for request in group]
    tokens = pad_sequence([torch.from_numpy(ids) for ids, _ in requests], batch_first=True)
    tokens = tokens.to(next(model.parameters()).device, torch.long)  # (request, time), padded on the right
    cache: list[Any] = []
    if shared:
        owners = [number for number, group in enumerate(groups) for _ in group]
        cache = model.new_cache(tokens.size(1))
        model.decode(tokens[[owners.index(number) for number in range(len(groups))], :shared], None, cache)
        cache = model.select_cache(cache, owners)
    cached = shared if cache else 0  # a model that cannot copy its cache reads the prompts again
    hidden = model.decode(tokens[:, cached:-1], None, cache or None)

    is_scored = torch.zeros(tokens.shape, dtype=torch.bool)
    for row, (ids, scored) in enumerate(requests):
        is_scored[row, len(ids) - scored : len(ids)] = True
    is_scored = is_scored.to(tokens.device)
    nats, is_greedy = _score_tokens(model, hidden[is_scored[:, cached + 1 :]], tokens[is_scored])
    lengths = [request.scored for request in requests]
    pieces = zip(nats.split(lengths), is_greedy.split(lengths), strict=True)
    return [Likelihood(each.sum().item(), bool(greedy.all())) for each, greedy in pieces]


def _score_tokens(model: LanguageModel, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """hidden (tokens, width) and targets (tokens,) -> each target's log-probability, and whether it is the likeliest"""
    nats, is_greedy = [], []
    for rows, wanted in zip(hidden.split(LOGIT_ROWS), targets.split(LOGIT_ROWS), strict=True):
        logits = model.project(rows).float()
        nats.append(-torch.nn.functional.cross_entropy(logits, wanted, reduction="none"))
        is_greedy.append(logits.argmax(dim=1) == wanted)
    return torch.cat(nats).cpu(), torch.cat(is_greedy).cpu()


def _common_length(sequences: list[list[int]]) -> int:
    return len(commonprefix(sequences))


def score(model: LanguageModel, tokenizer: Tokenizer, texts: Sequence[str]) -> list[float]:
    """Return each text's log-probability in nats, after the start token. A long one is scored a context at a time."""
    texts = [require_text(text, "texts") for text in require_list(texts, "texts")]
    seq_len = model.config.seq_len
    owners, groups = [], []
    for index, encoded in enumerate(tokenizer.encode_batch(texts)):
        ids = np.array([tokenizer.bos_id, *encoded], np.int32)
        for start in range(0, len(encoded), seq_len):
            window = ids[start : start + seq_len + 1]
            owners.append(index)
            groups.append([Request(window, len(window) - 1)])
    totals = [0.0] * len(texts)
    with evaluating(model, Precision(next(model.parameters()).device)):
        for index, (result,) in zip(owners, score_requests(model, groups, BATCH_TOKENS, "texts"), strict=True):
            totals[index] += result.nats
    return totals
