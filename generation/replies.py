"""Whole replies to many prompts, in batches that fit the device's free memory."""

from collections.abc import Sequence
from typing import Any

from config import GenerationConfig, UserError, require_list
from config.messages import progress_bar
from data import BadRecord
from generation.continuation import Continuation, Prompt, Reply
from generation.conversations import as_turns
from generation.text import require_settings
from launch.memory import free_memory
from model import LanguageModel
from model.sampling import grow, sample_seed
from tokenizer import Tokenizer
from tokenizer.chat import ChatEncoder, Message, TemplateError

MOST_SEQUENCES = 512  # in one batch
MOST_PROMPT_TOKENS = 2**15  # since a batch's prompts are read in one pass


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
        try:
            prompts.append(encode_conversation(encoder, as_turns(conversation), model.config.seq_len))
        except BadRecord as problem:
            raise UserError(f"conversations[{index}]: {problem}.") from None
    return complete(model, tokenizer, prompts, require_settings(config), samples, progress="replies")


def encode_conversation(encoder: ChatEncoder, turns: Sequence[Message], seq_len: int) -> Prompt:
    """Return the turns in the chat template, with the opening of the reply. Raises `BadRecord`."""
    try:
        return Prompt(_require_room(encoder.encode_prompt(turns), seq_len), is_question=True, stop_ids=encoder.stop_ids)
    except TemplateError as error:
        raise BadRecord(str(error)) from None


def encode_text(tokenizer: Tokenizer, text: str, seq_len: int, heal: bool = True, is_question: bool = False) -> Prompt:
    """Return a text as a prompt to continue. Raises `BadRecord`."""
    return Prompt(_require_room(tokenizer.encode_prompt(text), seq_len), heal, is_question)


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
    first: int = 0,
    progress: str = "",
) -> list[list[Reply]]:
    """Return `samples` replies to each prompt. They end with the context, at the latest.

    A prompt's random numbers follow from the seed and its number, which counts from `first`. `progress` names a bar.
    """
    groups: list[list[Reply]] = [[] for _ in prompts]
    longest_first = sorted(range(len(prompts)), key=lambda index: -len(prompts[index].ids))  # for little padding
    waiting = [(index, sample) for index in longest_first for sample in range(samples)]
    with progress_bar(progress, len(waiting), "replies") as bar:
        while waiting:
            width = len(prompts[waiting[0][0]].ids)
            size = settings.batch_size or _fitting_batch_size(model, width, settings.max_new_tokens, samples)
            batch = []
            for index, sample in waiting[:size]:
                each = Continuation(tokenizer, prompts[index], settings, sample_seed(settings, first + index, sample))
                each.tokens_left = min(each.tokens_left, model.config.seq_len - len(each.context))
                batch.append(each)
            for _ in grow(model, batch, settings, tokenizer.vocab_size):
                pass
            for (index, _), each in zip(waiting, batch, strict=False):
                groups[index].append(each.reply())
            del waiting[:size]
            bar.update(len(batch))
    return groups


def _fitting_batch_size(model: LanguageModel, width: int, max_new_tokens: int, samples: int) -> int:
    """Return how many replies to prompts of `width` tokens take half of the device's free memory."""
    shape = model.config
    positions = width + min(max_new_tokens, shape.seq_len)
    cache = 2 * shape.n_layers * shape.kv_head * shape.head_width * positions
    activations = 16 * shape.d_model * width // samples + 8 * model.vocab_size  # of the prompt, and of the logits
    fitting = free_memory(next(model.parameters()).device) // 2 // (4 * (cache + activations))  # in fp32
    return max(1, min(fitting, MOST_PROMPT_TOKENS // width * samples, MOST_SEQUENCES))
