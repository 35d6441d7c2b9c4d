"""The one sampling loop: a batch of sequences that grow a token at a time, through the key-value cache."""

import random
from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from config import GenerationConfig, RunError
from model.interface import LanguageModel, evaluating


class Sample:
    """One growing sequence. It has random numbers of its own, so its tokens do not depend on its batch."""

    allowed: list[int] | None = None  # a subclass may restrict the next token to these

    def __init__(self, prompt: Sequence[int], max_new_tokens: int, stop_ids: Container[int], seed: str | None) -> None:
        self.context = list(prompt)
        self.tokens_left = max_new_tokens
        self.stop_ids = stop_ids
        self.random = random.Random(seed)
        self.ids: list[int] = []  # the new ones, with the token that ended them
        self.log_probs: list[float] = []  # before temperature and filters
        self.stopped = False

    @property
    def finished(self) -> bool:
        """Whether it has stopped, or been cut off."""
        return self.stopped or self.tokens_left <= 0

    def add(self, token: int, log_prob: float) -> None:
        """Record the next token."""
        self.ids.append(token)
        self.log_probs.append(log_prob)
        self.tokens_left -= 1
        self.stopped = token in self.stop_ids


def sample_seed(settings: GenerationConfig, prompt: int, sample: int = 0) -> str | None:
    """Return the seed for one sample of one prompt, or None if the settings have no seed."""
    return None if settings.seed is None else f"{settings.seed}/{prompt}/{sample}"


def choose_tokens(logits: Tensor, samples: Sequence[Sample], settings: GenerationConfig) -> Tensor:
    """logits (batch, vocab_size) -> the next ids (batch, 1)"""
    logits = logits.clone()
    for row, sample in enumerate(samples):
        if settings.repetition_penalty != 1:
            seen = logits[row, sample.context]
            logits[row, sample.context] = seen * settings.repetition_penalty ** -seen.sign()
        if sample.allowed:
            kept = logits[row, sample.allowed]
            logits[row] = -torch.inf
            logits[row, sample.allowed] = kept
    if settings.temperature == 0:
        return logits.argmax(dim=1, keepdim=True)
    logits = (logits - logits.amax(dim=1, keepdim=True)) / settings.temperature  # cannot overflow
    candidates = torch.arange(logits.size(1), device=logits.device).expand_as(logits)
    if settings.top_k or settings.top_p < 1:
        logits, candidates = logits.topk(min(settings.top_k or logits.size(1), logits.size(1)))
    cumulative = logits.softmax(dim=1).cumsum(dim=1)
    last = (cumulative[:, :-1] < settings.top_p).sum(dim=1, keepdim=True)  # the candidate that completes top-p
    noise = torch.tensor([[1 - sample.random.random()] for sample in samples], device=logits.device)  # in (0, 1]
    chosen = torch.searchsorted(cumulative, noise * cumulative.gather(1, last))
    return candidates.gather(1, chosen.minimum(last))


@torch.no_grad()  # unlike `with`, it restores the caller's grad mode at each `yield`
def grow(model: LanguageModel, samples: Sequence[Sample], settings: GenerationConfig, vocab_size: int) -> Iterator:
    """Add a token below `vocab_size` to each unfinished sample, and yield, until all are finished."""
    seq_len = model.config.seq_len
    steps = max((sample.tokens_left for sample in samples), default=0)
    cache: list[Any] = []
    is_padded = False
    with evaluating(model):
        while samples:
            contexts = [sample.context for sample in samples]
            for ids in contexts:
                if len(ids) > seq_len:  # keep the first token and the newest, 3/4 of seq_len in all
                    del ids[1 : len(ids) - max(seq_len * 3 // 4 - 1, 0)]
                    cache = []
            if not model.cache_is_exact:  # one at a time, since padding may mislead such a model too
                logits = torch.cat([_next_logits(model, [ids], None, None) for ids in contexts])
            elif cache:
                positions = [[len(ids) - 1] for ids in contexts] if is_padded else None
                logits = _next_logits(model, [ids[-1:] for ids in contexts], positions, cache)
            else:
                logits, cache, is_padded = _prefill(model, contexts, steps)

            logits = logits[:, :vocab_size].float()
            if not logits.amax(dim=1).isfinite().all():
                raise RunError("The model's logits are not finite. Its weights have diverged, or fp16 has overflowed.")
            tokens = choose_tokens(logits, samples, settings)
            log_probs = logits.log_softmax(dim=1).gather(1, tokens)
            for sample, token, log_prob in zip(samples, tokens[:, 0].tolist(), log_probs[:, 0].tolist(), strict=True):
                sample.context.append(token)
                sample.add(token, log_prob)
            yield

            # The last rows take the places of the finished ones, so that little of the cache moves.
            kept = [row for row, sample in enumerate(samples) if not sample.finished]
            rows = [kept.pop() if samples[row].finished else row for row in range(len(kept))]
            if cache and 0 < len(rows) < len(samples):
                cache = model.select_cache(cache, rows)
            samples = [samples[row] for row in rows]


def _prefill(model: LanguageModel, contexts: list[list[int]], steps: int) -> tuple[Tensor, list[Any], bool]:
    """Run each distinct context once. Return the logits, a cache with room for `steps`, and whether it is padded."""
    distinct: dict[tuple[int, ...], int] = {}
    rows = [distinct.setdefault(tuple(ids), len(distinct)) for ids in contexts]
    width = max(map(len, distinct))
    shortest = min(map(len, distinct))
    is_padded = shortest < width
    tokens = [[0] * (width - len(ids)) + list(ids) for ids in distinct]
    # Each pad has position 0, as a document of its own, so no later token sees it.
    positions = [[0] * (width - len(ids)) + list(range(len(ids))) for ids in distinct]
    cache = model.new_cache(width + min(steps, model.config.seq_len - shortest))
    logits = _next_logits(model, tokens, positions if is_padded else None, cache)
    if len(distinct) < len(rows):
        cache = model.select_cache(cache, rows)
    return logits[rows], cache, is_padded


def _next_logits(model: LanguageModel, tokens: list, positions: list | None, cache: list | None) -> Tensor:
    device = next(model.parameters()).device
    places = torch.tensor(positions, device=device) if positions else None
    return model.project(model.decode(torch.tensor(tokens, device=device), places, cache)[:, -1])


def continue_prompts(model: LanguageModel, tokenizer: Any, prompts: list[str], settings: GenerationConfig) -> list[str]:
    """Return the text that follows each prompt, up to an end token or a stop string."""
    encoded = [tokenizer.encode_prompt(prompt) for prompt in prompts]
    samples = []
    for index, ids in enumerate(encoded):
        samples.append(Sample(ids, settings.max_new_tokens, tokenizer.stop_ids, sample_seed(settings, index)))
    for _ in grow(model, samples, settings, tokenizer.vocab_size):
        pass
    texts = []
    for prompt, sample in zip(encoded, samples, strict=True):
        ids = sample.ids[:-1] if sample.stopped else sample.ids
        text = tokenizer.decode(prompt + ids)[len(tokenizer.decode(prompt)) :]  # alone, a leading space may be lost
        texts.append(min((text.partition(stop)[0] for stop in settings.stop), key=len, default=text))
    return texts
