"""Continuing texts, of any length. Beyond the context, the model sees their first token and their newest ones."""

from collections.abc import Iterator, Sequence

from config import GenerationConfig, UserError, require_list
from generation.continuation import Continuation, Prompt
from model import LanguageModel
from model.sampling import grow, sample_seed
from tokenizer import Tokenizer


def require_settings(settings: GenerationConfig | None) -> GenerationConfig:
    """Return a caller's settings, or the defaults for None."""
    if not isinstance(settings, GenerationConfig | None):
        kind = type(settings).__name__
        raise UserError(f"The settings must be a GenerationConfig, not a {kind}: GenerationConfig(temperature=0).")
    return settings or GenerationConfig()


def stream_prompts(
    model: LanguageModel, tokenizer: Tokenizer, prompts: Sequence[Prompt], settings: GenerationConfig
) -> Iterator[tuple[int, str]]:
    """Yield a prompt's index and the next piece of its text, until all have ended."""
    samples = [Continuation(tokenizer, prompt, settings, sample_seed(settings, n)) for n, prompt in enumerate(prompts)]
    for _ in grow(model, samples, settings, tokenizer.vocab_size):
        pieces = [sample.new_text() for sample in samples]
        yield from ((index, piece) for index, piece in enumerate(pieces) if piece)


def stream_text(
    model: LanguageModel,
    tokenizer: Tokenizer,
    prompts: Sequence[list[int]],
    settings: GenerationConfig | None,
    heal: bool = False,
) -> Iterator[tuple[int, str]]:
    """Yield (index, text) until each sequence has reached an end token, a stop string or `max_new_tokens`."""
    prompts = require_list(prompts, "prompts")
    if any(isinstance(ids, str | int) or not len(ids) for ids in prompts):
        raise UserError("Each of the prompts must be a list of ids, such as tokenizer.encode_prompt(text) gives.")
    return stream_prompts(model, tokenizer, [Prompt(list(ids), heal) for ids in prompts], require_settings(settings))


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
