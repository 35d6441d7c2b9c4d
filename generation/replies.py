"""Continuing texts as they come, and whole replies to many prompts in batches that fit the free memory."""

from collections.abc import Iterator, Sequence
from typing import Any

from config import GenerationConfig, UserError, require_list
from config.messages import progress_bar
from data import BadRecord
from generation.continuation import Continuation, Prompt, Reply
from generation.conversations import Row, located, read_turns, require_question
from launch.memory import free_memory
from model import LanguageModel
from model.sampling import grow, sample_seed
from tokenizer import Tokenizer
from tokenizer.chat import ChatEncoder, Message, TemplateError


def require_settings(settings: GenerationConfig | None) -> GenerationConfig:
    """Return a caller's settings, or the defaults for None."""
    if not isinstance(settings, GenerationConfig | None):
        raise UserError(f"The settings must be a GenerationConfig, not a {type(settings).__name__}.")
    return settings or GenerationConfig()


def stream_text(
    model: LanguageModel,
    tokenizer: Tokenizer,
    prompts: Sequence[list[int]],
    settings: GenerationConfig | None,
    heal: bool = False,
) -> Iterator[tuple[int, str]]:
    """Yield (index, text) until each sequence has reached an end token, a stop string or `max_new_tokens`."""
    settings = require_settings(settings)
    samples = []
    for index, ids in enumerate(require_list(prompts, "prompts")):
        if isinstance(ids, str | int) or not len(ids):
            raise UserError("Each of the prompts must be a list of ids, such as tokenizer.encode_prompt(text) gives.")
        samples.append(Continuation(tokenizer, Prompt(list(ids), heal), settings, sample_seed(settings, index)))
    for _ in grow(model, samples, settings, tokenizer.vocab_size):
        pieces = [sample.new_text() for sample in samples]
        yield from ((index, piece) for index, piece in enumerate(pieces) if piece)


def generate(
    model: LanguageModel,
    tokenizer: Tokenizer,
    prompts: Sequence[str],
    settings: GenerationConfig | None = None,
    heal: bool = True,
) -> list[str]:
    """Return the continuation of each prompt, in one batch. Without `heal`, it starts at a boundary between tokens."""
    encoded = [tokenizer.encode_prompt(prompt) for prompt in require_list(prompts, "prompts")]
    texts = [""] * len(encoded)
    for index, piece in stream_text(model, tokenizer, encoded, settings, heal):
        texts[index] += piece
    return texts


def reply(
    model: LanguageModel, tokenizer: Tokenizer, conversations: Sequence[Any], config: GenerationConfig | None = None
) -> list[str]:
    """Return the reply to each conversation, which is a question or a list of turns."""
    return [group[0].text for group in sample_replies(model, tokenizer, conversations, config)]


def sample_replies(
    model: LanguageModel,
    tokenizer: Tokenizer,
    conversations: Sequence[Any],
    config: GenerationConfig | None = None,
    samples: int = 1,
) -> list[list[Reply]]:
    """Return `samples` replies to each conversation, with their thoughts, ids and log-probabilities."""
    if samples < 1:
        raise UserError(f"samples must be 1 or more, but is {samples}.")
    encoder = ChatEncoder(tokenizer)
    prompts = []
    for index, conversation in enumerate(require_list(conversations, "conversations")):
        turns = [Message("user", conversation)] if isinstance(conversation, str) else conversation
        with located(f"conversations[{index}]"):
            if not isinstance(turns, Sequence):
                raise BadRecord("expected a question as a string, or a list of turns")
            prompts.append(chat_prompt(encoder, require_question(read_turns(turns, Row({}))), model.config.seq_len))
    return complete(model, tokenizer, prompts, require_settings(config), samples, "replies")


def chat_prompt(encoder: ChatEncoder, turns: Sequence[Message], seq_len: int) -> Prompt:
    """Return the turns in the chat template, with the opening of the reply. Raises `BadRecord`."""
    try:
        return Prompt(_require_room(encoder.encode_prompt(turns), seq_len), is_question=True, stop_ids=encoder.stop_ids)
    except TemplateError as error:
        raise BadRecord(str(error)) from None


def text_prompt(tokenizer: Tokenizer, text: str, seq_len: int) -> Prompt:
    """Return a text as a prompt to heal and to continue. Raises `BadRecord`."""
    return Prompt(_require_room(tokenizer.encode_prompt(text), seq_len), heal=True)


def _require_room(ids: list[int], seq_len: int) -> list[int]:
    if len(ids) >= seq_len:
        raise BadRecord(f"the prompt's {len(ids):,} tokens leave no room for a reply in a context of {seq_len:,}")
    return ids


def complete(
    model: LanguageModel,
    tokenizer: Tokenizer,
    prompts: Sequence[Prompt],
    settings: GenerationConfig,
    samples: int = 1,
    progress: str = "",
    indices: Sequence[int] | None = None,
) -> list[list[Reply]]:
    """Return `samples` replies to each prompt, or to those at `indices`. `progress` names a bar.

    A reply ends with the context, at the latest. Its random numbers follow from the seed and its prompt's index.
    """
    groups: dict[int, list[Reply]] = {index: [] for index in (range(len(prompts)) if indices is None else indices)}
    longest_first = sorted(groups, key=lambda index: -len(prompts[index].ids))  # for little padding
    waiting = [(index, sample) for index in longest_first for sample in range(samples)]
    with progress_bar(progress, len(waiting), "replies") as bar:
        while waiting:
            width = len(prompts[waiting[0][0]].ids)
            size = settings.batch_size or _fitting_batch_size(model, width, settings.max_new_tokens, samples)
            batch = []
            for index, sample in waiting[:size]:
                each = Continuation(tokenizer, prompts[index], settings, sample_seed(settings, index, sample))
                each.tokens_left = min(each.tokens_left, model.config.seq_len - len(each.context))
                batch.append(each)
            list(grow(model, batch, settings, tokenizer.vocab_size))
            for (index, _), each in zip(waiting, batch, strict=False):
                groups[index].append(each.reply())
            del waiting[:size]
            bar.update(len(batch))
    return list(groups.values())


def _fitting_batch_size(model: LanguageModel, width: int, max_new_tokens: int, samples: int) -> int:
    """Return how many replies to prompts of `width` tokens take half of the device's free memory."""
    shape = model.config
    positions = width + min(max_new_tokens, shape.seq_len)
    cache = 2 * shape.n_layers * shape.kv_head * shape.head_width * positions
    activations = (16 * shape.d_model + 2 * width) * width // samples + 8 * model.vocab_size  # the prompt, the logits
    fitting = free_memory(next(model.parameters()).device) // 2 // (4 * (cache + activations))  # in fp32
    return max(1, min(fitting, 2**15 // width * samples, 512))  # longer passes and larger batches gain nothing
