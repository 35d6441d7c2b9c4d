"""Whole replies to many prompts, in batches. Each sample has noise of its own, so it does not depend on its batch."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from config import GenerationConfig, UserError, require_list
from config.messages import progress_bar
from data.readers import BadRecord
from generation.decoder import Decoder
from generation.healing import MOST_TAKEN_BACK
from generation.prompts import Prompt, encode_conversation
from generation.sampling import choose_tokens
from generation.text import Continuation
from model import LanguageModel
from model.interface import without_dropout
from tokenizer import ChatEncoder, Tokenizer

CACHE_BYTES, MOST_SEQUENCES = 2**30, 512  # of one batch, unless `generation.batch_size` is set
MOST_PROMPT_TOKENS = 2**15  # since a batch's prompts are read in one pass


@dataclass
class Reply:
    """One sample of a model's reply."""

    text: str = ""  # with the think tokens spelled out
    thought: str = ""
    answer: str = ""  # what follows the thought
    cut_off: bool = True  # by `max_new_tokens` or by the end of the context
    ids: list[int] = field(default_factory=list)  # with the token that ended it
    log_probs: list[float] = field(default_factory=list)  # of each id, in nats, before temperature and filters


def reply(
    model: LanguageModel, tokenizer: Tokenizer, conversations: Sequence[Any], config: GenerationConfig | None = None
) -> list[str]:
    """The reply to each conversation, which is a question or a list of turns."""
    return [group[0].text for group in sample_replies(model, tokenizer, conversations, config)]


def sample_replies(
    model: LanguageModel,
    tokenizer: Tokenizer,
    conversations: Sequence[Any],
    config: GenerationConfig | None = None,
    samples: int = 1,
) -> list[list[Reply]]:
    """`samples` replies to each conversation, with their thoughts, ids and log-probabilities."""
    encoder, prompts = ChatEncoder(tokenizer), []
    for index, conversation in enumerate(require_list(conversations, "conversations")):
        try:
            prompts.append(encode_conversation(encoder, conversation, model.config.seq_len))
        except BadRecord as problem:
            raise UserError(f"conversations[{index}]: {problem}.") from None
    return complete(model, tokenizer, prompts, config or GenerationConfig(), samples, progress="replies")


def complete(
    model: LanguageModel,
    tokenizer: Tokenizer,
    prompts: Sequence[Prompt],
    settings: GenerationConfig,
    samples: int = 1,
    first: int = 0,
    progress: str = "",
) -> list[list[Reply]]:
    """`samples` replies to each prompt, which must leave room for one. `progress` is the name of a bar to show.

    A prompt's noise follows from the seed and its number, which counts from `first`.
    """
    if samples < 1:
        raise UserError(f"samples must be 1 or more, but is {samples}.")
    seed = secrets.randbits(63) if settings.seed is None else settings.seed
    steps = min(settings.max_new_tokens, model.config.seq_len) + MOST_TAKEN_BACK
    groups: list[list[Reply]] = [[] for _ in prompts]
    with without_dropout(model), progress_bar(progress, len(prompts) * samples, "replies") as bar:
        for batch in _batches(model, [len(prompt.ids) for prompt in prompts], samples, steps, settings.batch_size):
            seeds = ([seed, first + index, sample] for index, sample in batch)
            noise = 1 - np.stack([np.random.default_rng(each).random(steps, np.float32) for each in seeds])
            replies = _complete_batch(model, tokenizer, [prompts[index] for index, _ in batch], settings, noise)
            for (index, _), each in zip(batch, replies, strict=True):
                groups[index].append(each)
            bar.update(len(batch))
    return groups


def _batches(
    model: LanguageModel, lengths: list[int], samples: int, steps: int, batch_size: int | None
) -> Iterator[list[tuple[int, int]]]:
    """Pairs of a prompt's index and a sample's. The longest prompts come first, so that there is little padding."""
    shape = model.config
    token_bytes = 2 * 4 * shape.n_layers * shape.kv_head * shape.head_width  # keys and values, in fp32
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    pairs, start = [(index, sample) for index in order for sample in range(samples)], 0
    while start < len(pairs):
        width = lengths[pairs[start][0]]
        fitting = min(CACHE_BYTES // (token_bytes * (width + steps)), MOST_PROMPT_TOKENS // width * samples)
        size = batch_size or min(max(fitting, 1), MOST_SEQUENCES)
        yield pairs[start : start + size]
        start += size


@torch.inference_mode()
def _complete_batch(
    model: LanguageModel, tokenizer: Tokenizer, prompts: list[Prompt], settings: GenerationConfig, noise: np.ndarray
) -> list[Reply]:
    """`noise` is (prompts, steps)."""
    streams = [Continuation(tokenizer, ids, settings.stop, heal) for ids, heal in prompts]
    replies = [Reply(ids=stream.ids) for stream in streams]
    rooms = [min(settings.max_new_tokens, model.config.seq_len - len(prompt.ids)) for prompt in prompts]
    decoder = Decoder(model, [stream.prompt for stream in streams], noise.shape[1], tokenizer.vocab_size)
    search_end = tokenizer.special_ids.get("<search_end>")  # which ends a reply, as in a `Chat` that cannot search
    for column in torch.from_numpy(noise).to(decoder.device).split(1, dim=1):
        active, logits = decoder.active, decoder.logits()
        allowed = decoder.restrict(logits, lambda index: streams[index].allowed)
        tokens = choose_tokens(allowed, decoder.seen[active], settings, column[active])
        log_probs = logits.log_softmax(dim=1).gather(1, tokens)
        finished = set()
        for index, token, log_prob in zip(active, tokens[:, 0].tolist(), log_probs[:, 0].tolist(), strict=True):
            each, stream = replies[index], streams[index]
            each.text += stream.add(token)
            if stream.ids:  # until then, it has only repeated the end of a healed prompt
                each.log_probs.append(log_prob)
            each.cut_off = not (stream.finished or token == search_end)
            if not each.cut_off or len(stream.ids) == rooms[index]:
                finished.add(index)
        decoder.append(tokens[:, 0])
        decoder.drop(finished)
        if not decoder.active:
            break
    for prompt, each, stream in zip(prompts, replies, streams, strict=True):
        each.text += stream.finish()
        opened = tokenizer.decode(prompt.ids[-4:]).rstrip().endswith("<think>")  # as some templates do themselves
        each.thought, each.answer = split_thought("<think>" * opened + each.text)
    return replies


def split_thought(text: str) -> tuple[str, str]:
    """A reply's thought and its answer. A thought that is never closed leaves no answer."""
    thought, closed, answer = text.partition("</think>")
    if not (closed or text.lstrip().startswith("<think>")):
        return "", text.strip()
    return thought.strip().removeprefix("<think>").strip(), answer.strip()
