"""Text to ids and back. Text is always text: a special token's id appears only where code puts it."""

import hashlib
import json
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self
from unicodedata import normalize

import numpy as np
import tokenizers

from config import UserError, read_json

CHAT_TOKENS = ("<user>", "<ai>", "<search_start>", "<search_end>", "<think>", "</think>")
SPECIAL_TOKENS = ("<s>", "</s>", "<pad>", "<unk>", "<mask>", *CHAT_TOKENS)
PIECE_LENGTH = 65_536  # longer texts are encoded in pieces, on several cores and in bounded memory
CALL_LENGTH = 1_000_000  # the library needs about 100 bytes for each token of one call
# Every GPT-style split pattern ends a pre-token between a letter and one of these marks.
LAST_BOUNDARY = re.compile(r".*[^\W\d_](?=[ \n,.，。])", re.DOTALL)


@dataclass(frozen=True)
class Conventions:
    """The special tokens and the template, which a `tokenizer.json` does not name."""

    chat_template: str
    bos_token: str = "<s>"
    eos_token: str = "</s>"
    pad_token: str = "<pad>"
    prompt_has_bos: bool = True
    stop_tokens: Sequence[str] = ()  # end a turn, besides `eos_token`


class Tokenizer:
    """A `tokenizer.json` and its conventions. Text that spells a special token is encoded as ordinary text."""

    def __init__(self, definition: str, conventions: Conventions) -> None:
        """`definition` is the content of a `tokenizer.json`."""
        self.definition = definition
        self.conventions = conventions
        self.backend = self.new_backend()
        self.vocab_size = max(self.backend.get_vocab().values()) + 1
        added = self.backend.get_added_tokens_decoder()
        self.special_ids = {token.content: index for index, token in added.items() if token.special}
        self.spelling = re.compile("|".join(map(re.escape, sorted(self.special_ids, key=len, reverse=True))))
        self.bos_id = self.special_ids[conventions.bos_token]
        self.eos_id = self.special_ids[conventions.eos_token]
        self.stop_ids = {self.eos_id, *(self.special_ids[token] for token in conventions.stop_tokens)}
        # Other kinds put a space before each piece of a text, so their texts must stay whole.
        splitter = self.backend.pre_tokenizer
        self.is_byte_level = bool(splitter) and b'"add_prefix_space":false' in splitter.__getstate__()

    def new_backend(self) -> tokenizers.Tokenizer:
        """Make a tokenizer of the `tokenizers` library that neither pads, truncates nor adds tokens."""
        backend = tokenizers.Tokenizer.from_str(self.definition)
        backend.no_padding()
        backend.no_truncation()
        backend.post_processor = None
        names = self.conventions
        added = {token.content for token in backend.get_added_tokens_decoder().values()}
        # Qwen3's <think>, for one, is an added token that is not marked as special.
        mark_special(backend, added & {*SPECIAL_TOKENS} | {names.bos_token, names.eos_token, *names.stop_tokens})
        backend.encode_special_tokens = True  # not part of the file, so it is lost by saving and copying
        return backend

    def __reduce__(self) -> tuple[type, tuple[str, Conventions]]:
        return Tokenizer, (self.definition, self.conventions)

    def encode(self, text: str) -> list[int]:
        """Return the ids of a text, with no special token added."""
        return self.encode_batch([text])[0].tolist()

    def encode_batch(self, texts: Sequence[str]) -> "list[array[int]]":
        """Return the ids of each text. They are arrays, since lists would take ten times the memory."""
        encoded = [array("i") for _ in texts]
        pieces = []  # each with the ids that it adds to
        for ids, text in zip(encoded, texts, strict=True):
            pieces += [(ids, piece) for piece in cut_text(text, PIECE_LENGTH if self.is_byte_level else len(text))]
        for group in grouped(pieces, CALL_LENGTH, lambda pair: len(pair[1])):
            encodings = self.backend.encode_batch_fast([piece for _, piece in group])
            for (ids, _), encoding in zip(group, encodings, strict=True):
                ids.fromlist(encoding.ids)
        return encoded

    def encode_prompt(self, text: str) -> list[int]:
        """Return the ids of a text, after the start token if the model expects one."""
        ids = self.encode(text)
        return [self.bos_id, *ids] if self.conventions.prompt_has_bos or not ids else ids

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of these ids, with special tokens spelled out."""
        return self.backend.decode(list(ids), skip_special_tokens=False)

    def count_bytes(self, ids: np.ndarray) -> int:
        """Count the UTF-8 bytes of the text that these ids stand for. Special tokens have none."""
        if self.is_byte_level:  # then the count is also right where the ids begin or end inside a character
            return int(self._token_bytes[ids].sum())
        return len(self.decode(ids[~np.isin(ids, list(self.special_ids.values()))].tolist()).encode())

    @cached_property
    def _token_bytes(self) -> np.ndarray:
        lengths = np.zeros(self.vocab_size, np.int64)
        for token, index in self.backend.get_vocab().items():
            lengths[index] = len(token)  # a byte-level vocabulary spells each byte as one character
        for index, added in self.backend.get_added_tokens_decoder().items():
            lengths[index] = 0 if added.special else len(added.content.encode())
        return lengths

    def lost_fraction(self, texts: Sequence[str]) -> float:
        """Return the fraction of a sample's characters that is lost. Composing a letter with its accent loses none."""
        sample = [normalize("NFC", text[:2000]) for text in texts[:: len(texts) // 20 + 1]]
        decoded = map(self.decode, self.encode_batch(sample))
        lost = sum((Counter(text) - Counter(result)).total() for text, result in zip(sample, decoded, strict=True))
        return lost / max(1, sum(map(len, sample)))

    def describe_faults(self, texts: Sequence[str]) -> str:
        """Say if it loses text, or makes control tokens from text, as the tokenizers that we train never do."""
        lost = self.lost_fraction(texts)
        faults = [f"loses {lost:.1%} of the text, which rules out bits per byte"] if lost >= 0.001 else []
        # Unigram and WordLevel models have the special tokens among their ordinary entries.
        made = [name for name, index in self.special_ids.items() if index in self.encode(f"{name} a {name} a")]
        if made:
            faults.append(f"makes control tokens from the text {' '.join(made[:8])}")
        return ", and ".join(faults)

    @cached_property
    def fingerprint(self) -> str:
        """A hash that is equal for tokenizers that give equal ids, however their files are laid out."""
        content = json.loads(self.backend.to_str())
        parts = [content[key] for key in ("normalizer", "pre_tokenizer", "model", "added_tokens")]
        return hashlib.sha256(json.dumps([*parts, self.bos_id, self.eos_id], sort_keys=True).encode()).hexdigest()

    def files(self) -> dict[str, str]:
        """Return the content of the files that store this tokenizer, by file name."""
        conventions = json.dumps(asdict(self.conventions), indent=2)
        return {"tokenizer.json": self.definition, "tokenizer_conventions.json": conventions}

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read a folder that holds `files()`."""
        conventions = Conventions(**read_json(folder / "tokenizer_conventions.json"))
        return cls(read_backend(folder / "tokenizer.json").to_str(), conventions)


def mark_special(backend: tokenizers.Tokenizer, tokens: Iterable[str]) -> None:
    """Make these tokens special. Those that already are keep their options, such as stripping the space beside them."""
    special = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
    backend.add_special_tokens(sorted(set(tokens) - special))


def read_backend(path: Path) -> tokenizers.Tokenizer:
    """Load a `tokenizer.json`, without any BPE dropout, which would give a text other ids each time."""
    content = read_json(path)
    if isinstance(content.get("model"), dict) and content["model"].get("dropout"):
        content["model"]["dropout"] = None
    try:
        return tokenizers.Tokenizer.from_str(json.dumps(content))
    except Exception as error:  # the library raises nothing more specific
        raise UserError(f"{path} is not a tokenizer.json of the tokenizers library: {error}") from None


def cut_text(text: str, length: int) -> Iterator[str]:
    """Yield pieces of at most `length`, cut between pre-tokens wherever a piece has such a boundary."""
    start = 0
    while len(text) - start > length:
        boundary = LAST_BOUNDARY.match(text, start, start + length)
        end = boundary.end() if boundary else start + length
        yield text[start:end]
        start = end
    yield text[start:]


def grouped(items: Iterable[Any], length: int, length_of: Callable[[Any], int]) -> Iterator[list[Any]]:
    """Yield the items in lists, each of which ends as soon as their lengths add up to `length`."""
    group = []
    total = 0
    for item in items:
        group.append(item)
        total += length_of(item)
        if total >= length:
            yield group
            group = []
            total = 0
    if group:
        yield group
