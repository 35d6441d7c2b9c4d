"""The likelihood of texts under a model. The options of an item share the computation of their prompt."""

import math
from collections import defaultdict
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from config import require_list
from config.messages import progress_bar
from data.records import repair
from evaluation.items import Item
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


def encode_item(tokenizer: Tokenizer, item: Item, seq_len: int) -> list[Request]:
    """Return a request for each option, or none if a choice is too long. A long context loses its beginning."""
    context = item.contexts[0] + item.delimiter if item.is_core else item.contexts[0]
    is_running_text = not item.is_core and item.delimiter == " " and context.strip()
    start = [] if is_running_text and not tokenizer.conventions.prompt_has_bos else [tokenizer.bos_id]
    # Each option is encoded whole, as a token may span a context's end. Spaces before a choice belong to it.
    encoded = tokenizer.encode_batch([repair(text) for text in (context.rstrip(), *item.options())])
    prompt, *options = ([*start, *ids] for ids in encoded)
    if len(item.contexts) > 1:
        lengths = [len(commonprefix([ids[:0:-1] for ids in options]))] * len(options)
    elif item.is_core and len(options) > 1:
        lengths = [len(ids) - len(commonprefix(options)) for ids in options]
    else:
        unscored = max(len(commonprefix([prompt, *options])), 1)
        lengths = [max(len(ids) - unscored, 1) for ids in options]
    window = seq_len if item.is_core else seq_len + 1  # CORE counts the last id, although it is never an input
    if max(lengths) >= window:
        return []
    return [Request(np.array(ids[-window:], np.int32), length) for ids, length in zip(options, lengths, strict=True)]


def predict(model: LanguageModel, tokenizer: Tokenizer, batch_tokens: int, name: str, items: list[Item]) -> list[Any]:
    """Return each item's likeliest option or -1, plain and normalised by length, and whether it was too long."""
    groups = [encode_item(tokenizer, item, model.config.seq_len) for item in items]
    predictions = []
    for item, requests, sums in zip(items, groups, score_requests(model, groups, batch_tokens, name), strict=True):
        losses = [loss for loss, _ in sums]
        if len(sums) < 2:
            plain = normalized = 0 if sums and not sums[0][1] else -1
        elif item.is_core:
            # A choice with which all others begin has no token to score. As in nanochat, it wins only if it is first.
            means = [loss / (each.scored or math.nan) for loss, each in zip(losses, requests, strict=True)]
            plain = normalized = means.index(min(means))
        else:
            plain = int(np.argmin(losses))
            normalized = int(np.argmin(np.divide(losses, [len(choice) or 1 for choice in item.choices])))
        predictions.append((plain, normalized, not requests))
    return predictions


def score_requests(model: LanguageModel, groups: list[list[Request]], batch_tokens: int, name: str) -> list[Any]:
    """Return, for each request of each group, its summed loss and how many of its ids greedy decoding would miss."""
    by_shared = defaultdict(list)
    for index, group in enumerate(groups):
        shared = 0
        if model.cache_is_exact and len(group) > 1:  # the id before the first scored one is read with the choice
            shared = len(commonprefix([ids[: -max(scored, 1) - 1].tolist() for ids, scored in group]))
        if group:
            by_shared[shared - shared % PROMPT_MULTIPLE].append((max(len(ids) for ids, _ in group), index))
    results: list[Any] = [[] for _ in groups]
    with progress_bar(name, len(groups), "items") as bar:
        for shared, waiting in by_shared.items():
            waiting.sort(reverse=True)  # by length, for little padding
            most_options = max(len(groups[index]) for _, index in waiting)
            while waiting:
                count = max(1, batch_tokens // (shared + most_options * (waiting[0][0] - shared)))
                indices = [index for _, index in waiting[:count]]
                del waiting[:count]
                sums = iter(_score_batch(model, [groups[index] for index in indices], shared))
                for index in indices:
                    results[index] = [next(sums) for _ in groups[index]]
                bar.update(len(indices))
    return results


def _score_batch(model: LanguageModel, groups: list[list[Request]], shared: int) -> list[list[float]]:
    """Read the first `shared` ids once for each group, and the others once for each request."""
    requests = [request for group in groups for request in group]
    tokens = pad_sequence([torch.from_numpy(ids) for ids, _ in requests], batch_first=True)
    tokens = tokens.to(next(model.parameters()).device, torch.long)  # (request, time)
    cache = None
    if shared:
        owners = [number for number, group in enumerate(groups) for _ in group]
        cache = model.new_cache(tokens.size(1))
        model.decode(tokens[[owners.index(number) for number in range(len(groups))], :shared], None, cache)
        cache = model.select_cache(cache, owners) or None  # a cache that cannot be copied comes back empty
    start = shared if cache else 0
    hidden = model.decode(tokens[:, start:-1], None, cache)

    is_scored = torch.zeros(tokens.shape, dtype=torch.bool)
    for row, (ids, scored) in enumerate(requests):
        is_scored[row, len(ids) - scored : len(ids)] = True
    chunks = zip(hidden[is_scored[:, start + 1 :]].split(LOGIT_ROWS), tokens[is_scored].split(LOGIT_ROWS), strict=True)
    values = []
    for rows, targets in chunks:
        logits = model.project(rows).float()
        values.append(torch.stack((F.cross_entropy(logits, targets, reduction="none"), logits.argmax(1) != targets), 1))
    return [each.sum(0).tolist() for each in torch.cat(values).cpu().split([scored for _, scored in requests])]


def score(model: LanguageModel, tokenizer: Tokenizer, texts: Sequence[str]) -> list[float]:
    """Return each text's log-probability in nats, after the start token. A long one is scored a context at a time."""
    texts = [repair(text) for text in require_list(texts, "texts")]
    seq_len = model.config.seq_len
    owners = []
    groups = []
    for index, encoded in enumerate(tokenizer.encode_batch(texts)):
        ids = np.array([tokenizer.bos_id, *encoded], np.int32)
        for start in range(0, len(encoded), seq_len):
            window = ids[start : start + seq_len + 1]
            owners.append(index)
            groups.append([Request(window, len(window) - 1)])
    totals = [0.0] * len(texts)
    with evaluating(model, Precision(next(model.parameters()).device)):
        for index, sums in zip(owners, score_requests(model, groups, BATCH_TOKENS, "texts"), strict=True):
            totals[index] -= sums[0][0]
    return totals
