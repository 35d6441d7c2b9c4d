"""Generated ids to text, as they come: whole characters only, and nothing of a stop string."""

from collections.abc import Iterator, Sequence

from config import GenerationConfig, notice
from generation.sampling import fit_context, generate_tokens
from model import GPT
from tokenizer import Tokenizer


class TextStream:
    """One row's output."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self.tokenizer, self.stops = tokenizer, stops
        self.before = list(prompt[-4:])  # some decoders drop a space at the start, so each decoding begins earlier
        self.pending: list[int] = []  # may end in part of a character
        self.held = ""  # may be the start of a stop string
        self.finished = False

    def add(self, token: int) -> str:
        """The text that can now be shown."""
        if token in self.tokenizer.stop_ids:
            return self.finish()
        self.pending.append(token)
        return self.release(final=False)

    def finish(self) -> str:
        text = "" if self.finished else self.release(final=True)
        self.finished = True
        return text

    def release(self, final: bool) -> str:
        decoded = self.tokenizer.decode(self.before + self.pending)[len(self.tokenizer.decode(self.before)) :]
        if decoded.endswith("\ufffd") and not final:
            return ""
        self.before, self.pending = self.pending or self.before, []
        text = self.held + decoded
        if found := [text.index(stop) for stop in self.stops if stop in text]:
            self.finished = True
            return text[: min(found)]
        starts = (length for stop in self.stops for length in range(1, len(stop)) if text.endswith(stop[:length]))
        cut = len(text) - (0 if final else max(starts, default=0))
        self.held = text[cut:]
        return text[:cut]


def stream_text(
    model: GPT, tokenizer: Tokenizer, prompts: Sequence[list[int]], settings: GenerationConfig
) -> Iterator[tuple[int, str]]:
    """Yields (row, text) until each row has reached an end token, a stop string or `max_new_tokens`."""
    for ids in prompts:
        if (kept := len(fit_context(ids, model.config.seq_len))) < len(ids):
            notice(
                f"The prompt has {len(ids)} tokens, too many for the context. Using the first and the last {kept - 1}."
            )
    streams = [TextStream(tokenizer, ids, settings.stop) for ids in prompts]
    for tokens in generate_tokens(model, prompts, settings, tokenizer.vocab_size):
        for row, (stream, token) in enumerate(zip(streams, tokens, strict=True)):
            if not stream.finished and (text := stream.add(token)):
                yield row, text
        if all(stream.finished for stream in streams):
            return
    yield from ((row, text) for row, stream in enumerate(streams) if (text := stream.finish()))


def generate(
    model: GPT, tokenizer: Tokenizer, prompts: Sequence[str], settings: GenerationConfig | None = None
) -> list[str]:
    """The continuation of each prompt, in one batch."""
    continuations = [""] * len(prompts)
    encoded = [tokenizer.encode_prompt(prompt) for prompt in prompts]
    for row, text in stream_text(model, tokenizer, encoded, settings or GenerationConfig()) if prompts else ():
        continuations[row] += text
    return continuations
