"""Token files, as llm.c writes them (with a header) and as nanoGPT does (without one). They need no cache."""

import copy
import math
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from config import UserError, read_json
from data.corpus import Corpus
from data.finding import TOKEN_MANIFEST
from data.readers import file as files
from data.readers import open_file
from data.records import Encoded, RecordFormat
from data.sources import BYTES_PER_TOKEN, PartRecords, ReadOptions
from model import IGNORED
from tokenizer import Tokenizer

# llm.c's header is 256 int32: a magic number, a version, the number of tokens, and zeros.
HEADER_BYTES = 1024
HEADERS = {"<u2": [20240520, 1], "<u4": [20240801, 7]}
MOST_HELD_OUT = 160_000  # tokens, for all the sources of a mixture together

Stretch = tuple[np.ndarray, str, int]  # takes the place of a document: ids, their file, and their start in it


def make_header(dtype: str, count: int) -> bytes:
    """Return the header for `count` tokens of this type."""
    return np.array([*HEADERS[dtype], count], "<i4").tobytes().ljust(HEADER_BYTES, b"\0")


def listed_corpora(folder: Path) -> list[dict[str, Any]]:
    """Return the `name`, `weight`, `files` and `held_out` file of each corpus, if `--tokenize` wrote the folder."""
    manifest = read_json(folder / TOKEN_MANIFEST) if (folder / TOKEN_MANIFEST).is_file() else None
    if manifest and not manifest.get("complete"):
        raise UserError(f"{folder} is not finished. Run the same `prepare.py --tokenize` command again to finish it.")
    return manifest["corpora"] if manifest else []


class TokenFile(files.File):
    """The ids from `start` to `stop` of a file. A part begins with the last id of the one before, as an input."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path, options)
        head = np.fromfile(path, "u1", HEADER_BYTES).tobytes()
        magic, version, count = np.frombuffer(head.ljust(12, b"\0"), "<i4", 3).tolist()
        dtype = {known: dtype for dtype, (known, _) in HEADERS.items()}.get(magic)
        self.dtype = np.dtype(dtype or "<u2")
        self.offset = HEADER_BYTES if dtype else 0
        self._select(0, count if dtype else self.stored_size // 2)
        if self.is_compressed or self.stored_size != self.offset + self.stop * self.dtype.itemsize:
            raise UserError(f"{path} is not a whole token file. Is it cut off, or compressed?")
        ids = np.frombuffer(head, "<u2")
        is_wider = len(ids) >= 64 and ids[1::2].max() <= 3 < ids[::2].max()  # every second number is a high half
        is_text = not self.is_binary and self.encoding == "utf-8" and "\ufffd" not in self.head
        is_other = version != HEADERS[dtype][1] if dtype else is_wider or is_text or head.startswith(b"\x93NUMPY")
        if is_other:
            raise UserError(f"{path} is no token file: neither bare uint16 ids, nor version 1 or 7 of llm.c's format.")

    def span(self, start: int, stop: int) -> "TokenFile":
        """Return a source for only these ids."""
        span = copy.copy(self)
        span._select(start, stop)
        return span

    def _select(self, start: int, stop: int) -> None:
        self.start = start
        self.stop = stop
        self.size = max(0, stop - start - 1) * BYTES_PER_TOKEN
        self.parts = math.ceil(self.size / files.PART_BYTES)

    def read(self, part: int) -> PartRecords:
        """Yield one stretch."""
        first, last = (self.start + self.size // BYTES_PER_TOKEN * edge // self.parts for edge in (part, part + 1))
        ids = np.fromfile(self.path, self.dtype, last + 1 - first, offset=self.offset + first * self.dtype.itemsize)
        yield first, (ids, self.name, first), 1


class TokenFormat(RecordFormat):
    """Passes on stretches of ids as they are."""

    def read(self, record: Any, text_key: str, location: object) -> Stretch:
        """Return the stretch."""
        return record

    def texts(self, document: Stretch) -> list[str]:
        """Return no text."""
        return []

    def length(self, document: Stretch) -> int:
        """Return about how many characters the ids stand for."""
        return len(document[0]) * BYTES_PER_TOKEN

    def encode(self, documents: Sequence[Stretch], tokenizer: Tokenizer, seq_len: int | None) -> Encoded:
        """Join the stretches, and refuse an id that the tokenizer does not have."""
        for ids, name, start in documents:
            if ids.max() >= tokenizer.vocab_size:
                raise UserError(
                    f"{name}, token {start + int(ids.argmax()):,}: the id {ids.max()} is outside the tokenizer. "
                    "Set tokenizer.file to the tokenizer that the file was written with."
                )
        joined = np.concatenate([ids for ids, _, _ in documents])
        lengths = np.array([len(ids) for ids, _, _ in documents])
        return Encoded(joined, lengths, np.ones(len(joined), bool), np.zeros(len(lengths), bool))

    def as_row(self, encoded: Encoded, tokenizer: Tokenizer) -> np.ndarray:
        """Lay the stretches end to end. A token that both ends and starts a document, as GPT-2's does, is learned."""
        row = np.delete(super().as_row(encoded, tokenizer), np.cumsum(encoded.lengths)[:-1] - 1, axis=1)
        row[2] = row[0] == tokenizer.bos_id
        if self.config.data.isolates_documents and tokenizer.bos_id != tokenizer.eos_id:
            row[1, row[1] == tokenizer.bos_id] = IGNORED
        return row


class TokenCorpus(Corpus):
    """Token files. Those that `prepare.py --tokenize` wrote bring their tokenizer and their held-out text."""

    holds_ids = True
    sources: Sequence[TokenFile]

    def __init__(self, sources: Sequence[Any], record_format: RecordFormat, name: str, weight: float = 1) -> None:
        if record_format.columns:
            raise UserError(f"{sources[0].name} holds token ids, which have no turns. Set data.format to text.")
        super().__init__(sources, TokenFormat(record_format.config), name, weight)
        if not self.size:
            raise UserError(f"{sources[0].name} has too few tokens to train on, or to hold any out.")
        self.listings = []  # each folder that `--tokenize` wrote, with each of its corpora that has files here
        for folder in dict.fromkeys(file.path.parent for file in sources):
            names = {file.path.name for file in sources if file.path.parent == folder}
            self.listings += [(folder, each) for each in listed_corpora(folder) if names.intersection(each["files"])]

    def divided(self, is_alone: bool) -> list[Corpus]:
        """Return one corpus for each source, if the files are those of a tokenized mixture."""
        if len({folder for folder, _ in self.listings}) == len(self.listings):
            return [self]
        if not is_alone or len({file.path.parent for file in self.sources}) > 1:
            raise UserError(f"{self.listings[0][0]} holds a weighted mixture, so it has to be the only source.")
        by_name = {file.path.name: file for file in self.sources}
        corpora: list[Corpus] = []
        for _, listing in self.listings:
            sources = [by_name[name] for name in listing["files"] if name in by_name]
            corpora.append(TokenCorpus(sources, self.format, listing["name"], listing["weight"]))
        return corpora

    def hold_out(self, name: str) -> tuple[Corpus, Corpus]:
        """Return what is trained on, and the text held out when the files were written or else evenly spaced spans."""
        paths = [folder / each["held_out"] for folder, each in self.listings if each["held_out"]]
        if paths:
            texts = [open_file(path, ReadOptions()) for path in paths]
            return self, Corpus(texts, RecordFormat(self.format.config), name)
        count = round(min(MOST_HELD_OUT * self.scale, 0.02 * self.size / BYTES_PER_TOKEN))
        pieces = min(32, max(1, count // 4096))
        total = sum(file.stop for file in self.sources)
        ends = total * np.arange(1, pieces + 1) // pieces  # where each held-out span ends, counted over all files
        kept = []
        held = []
        for file in self.sources:
            start = 0
            for end in ends[(ends > 0) & (ends <= file.stop)].tolist():
                kept.append(file.span(start, max(start, end - count // pieces)))
                held.append(file.span(kept[-1].stop, end))
                start = end
            kept.append(file.span(start, file.stop))
            ends -= file.stop  # now counted from the next file's start
        corpora = TokenCorpus(kept, self.format, self.name, self.weight), TokenCorpus(held, self.format, name)
        for corpus in corpora:
            corpus.fingerprint = self.fingerprint
            corpus.scale = self.scale
        return corpora

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Refuse a tokenizer that the files cannot have been written with. Later ids are checked as they come."""
        for folder in {folder for folder, _ in self.listings}:
            if Tokenizer.load(folder).fingerprint != tokenizer.fingerprint:
                raise UserError(f"The token files in {folder} were written with another tokenizer than the model's.")
        self.format.encode(list(islice(self.documents(), 8)), tokenizer, None)
