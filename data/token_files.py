"""Token files, as llm.c writes them (with a header) and as nanoGPT does (without one). They need no cache."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from config import UserError, read_json
from data.batch import as_row
from data.corpus import Corpus, Shard
from data.finding import TOKEN_MANIFEST
from data.ordered import OrderedBatches
from data.readers import open_file
from data.readers.file import HEAD_BYTES, File
from data.records import Encoded, RecordFormat
from data.shards import ShardLoader
from data.sources import PartRecords, ReadOptions, Source
from model import IGNORED
from tokenizer import Tokenizer

# llm.c's header is 256 int32: a magic number, a version, the number of tokens, and zeros.
HEADER_BYTES = 1024
HEADERS = {"<u2": (20240520, 1), "<u4": (20240801, 7)}
BYTES_PER_TOKEN = 4  # of text, by which a shard of tokens gets the size of any other
MOST_HELD_OUT = 160_000  # tokens, for all the sources of a mixture together


def make_header(dtype: str, count: int) -> bytes:
    """Return the header for `count` tokens of this type."""
    return np.array([*HEADERS[dtype], count], "<i4").tobytes().ljust(HEADER_BYTES, b"\0")


def listed_corpora(folder: Path) -> list[dict[str, Any]]:
    """Return the `name`, `weight`, `files` and `held_out` file of each corpus, if `--tokenize` wrote the folder."""
    manifest = read_json(folder / TOKEN_MANIFEST) if (folder / TOKEN_MANIFEST).is_file() else None
    if manifest and not manifest.get("complete"):
        raise UserError(f"{folder} is not finished. Run the same `prepare.py --tokenize` command again to finish it.")
    return manifest["corpora"] if manifest else []


class TokenFile(File):
    """An array of token ids. Without a header, they are uint16."""

    holds_ids = True

    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path, options)
        head = np.fromfile(path, "u1", HEAD_BYTES).tobytes()
        magic, version, count = np.frombuffer(head.ljust(12, b"\0"), "<i4", 3).tolist()
        dtype = next((dtype for dtype, known in HEADERS.items() if known[0] == magic), None)
        self.dtype = np.dtype(dtype or "<u2")
        self.offset = HEADER_BYTES if dtype else 0
        self.count = count if dtype else self.stored_size // 2
        ids = np.frombuffer(head, "<u2", len(head) // 2)
        if self.is_compressed:
            problem = "is a compressed token file. Unpack it"
        elif dtype and version != HEADERS[dtype][1]:
            problem = f"has version {version} of llm.c's header. Only 1 and 7 can be read"
        elif not dtype and not self.is_binary() and self.encoding == "utf-8" and "\ufffd" not in self.head()[:-1]:
            problem = "holds text, not token ids. Give it the ending of its format" if head else "is empty"
        elif self.stored_size != self.offset + self.count * self.dtype.itemsize:
            problem = f"should hold {self.count:,} tokens, but is cut off or joined to another. Copy it again"
        elif head.startswith(b"\x93NUMPY"):
            problem = "is a NumPy file. Write its ids with `array.astype('uint16').tofile(path)`"
        elif not dtype and len(ids) >= 64 and ids[1::2].max() <= 3 < ids[::2].max():  # every second is a high half
            problem = "seems to hold 32-bit or 64-bit ids. Write it as uint16, or give it llm.c's header for uint32"
        else:
            return
        raise UserError(f"{path} {problem}.")

    def read(self, part: int) -> PartRecords:
        """Refuse to give records."""
        raise UserError(f"{self.name} holds token ids, and text is needed here.")


class Span(Source):
    """The tokens from `start` to `stop` of one file. The first is only an input."""

    holds_ids = True

    def __init__(self, file: TokenFile, start: int, stop: int) -> None:
        self.file = file
        self.name = file.name
        self.start = start
        self.stop = stop
        self.identity = (file.identity, start, stop)
        self.size = (stop - start - 1) * BYTES_PER_TOKEN

    @property
    def parts(self) -> int:
        """The number of targets, at any of which a slice may begin."""
        return self.stop - self.start - 1


class TokenCorpus(Corpus):
    """Token files. Those that `prepare.py --tokenize` wrote bring their tokenizer and their held-out text."""

    sources: Sequence[Span]

    def __init__(self, files: Sequence[Any], record_format: RecordFormat, name: str, weight: float = 1) -> None:
        if record_format.columns:
            raise UserError(f"{files[0].name} holds token ids, which have no turns. Set data.format to text.")
        self.files = files
        self.vocab_size = 2**32  # of the user's own tokenizer, which ends before the special tokens that a run appends
        self.listings = []  # each folder that `--tokenize` wrote, with each of its corpora that has files here
        for folder in dict.fromkeys(file.path.parent for file in files):
            names = {file.path.name for file in files if file.path.parent == folder}
            self.listings += [(folder, each) for each in listed_corpora(folder) if names.intersection(each["files"])]
        self._use([Span(file, 0, file.count) for file in files], record_format, name, weight)

    def _use(self, spans: list[Span], record_format: RecordFormat, name: str, weight: float) -> None:
        if not any(span.size > 0 for span in spans):
            raise UserError(f"{self.files[0].name} has too few tokens to train on, or to hold any out.")
        super().__init__([span for span in spans if span.size > 0], record_format, name, weight)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the whole files."""
        return Corpus(self.files, self.format, self.name).fingerprint

    def divided(self) -> list["TokenCorpus"]:
        """Return one corpus for each source, if the files are those of a tokenized mixture."""
        if len({folder for folder, _ in self.listings}) == len(self.listings):
            return [self]
        if len({file.path.parent for file in self.files}) > 1:
            raise UserError(f"{self.listings[0][0]} holds a weighted mixture, so it has to be the only source.")
        corpora = []
        for _, each in self.listings:
            names = set(each["files"])
            files = [file for file in self.files if file.path.name in names]
            corpora.append(TokenCorpus(files, self.format, each["name"], each["weight"]))
        return corpora

    def hold_out(self, name: str) -> Corpus:
        """Return the text that was held out when the files were written, or else take evenly spaced spans out."""
        paths = [folder / each["held_out"] for folder, each in self.listings if each["held_out"]]
        if paths:
            return Corpus([open_file(path, ReadOptions()) for path in paths], self.format, name)
        count = round(min(MOST_HELD_OUT * self.scale, 0.02 * self.size / BYTES_PER_TOKEN))
        pieces = min(32, max(1, count // 4096))
        edges = np.cumsum([0, *(span.stop for span in self.sources)]).tolist()
        ends = [edges[-1] * piece // pieces for piece in range(1, pieces + 1)]
        kept = []
        held = []
        for span, edge in zip(self.sources, edges, strict=False):
            start = 0
            for end in (end - edge for end in ends if 0 < end - edge <= span.stop):
                cut = max(start, end - count // pieces)
                kept.append(Span(span.file, start, cut))
                held.append(Span(span.file, cut, end))
                start = end
            kept.append(Span(span.file, start, span.stop))
        validation = TokenCorpus(self.files, self.format, name)
        validation.vocab_size = self.vocab_size
        validation._use(held, self.format, name, 1)
        self._use(kept, self.format, self.name, self.weight)
        return validation

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Refuse a tokenizer that the files cannot have been written with. All other ids are checked as they come."""
        for folder in {folder for folder, _ in self.listings}:
            if Tokenizer.load(folder).fingerprint != tokenizer.fingerprint:
                raise UserError(
                    f"The token files in {folder} were written with another tokenizer than the model's. "
                    "Run `prepare.py --tokenize` again with the model's tokenizer, or use the text."
                )
        for span in self.sources[:8]:
            self.read_ids(span.file, span.start, min(span.stop, span.start + 100_000), tokenizer)

    def read_ids(self, file: TokenFile, start: int, stop: int, tokenizer: Tokenizer) -> np.ndarray:
        """Return some tokens of a file."""
        file.check_unchanged()
        ids = np.fromfile(file.path, file.dtype, stop - start, offset=file.offset + start * file.dtype.itemsize)
        limit = tokenizer.vocab_size if self.listings else min(self.vocab_size, tokenizer.vocab_size)
        if ids.max() >= limit:
            index = int(np.argmax(ids >= limit))
            raise UserError(
                f"{file.name}, token {start + index:,}: the id {ids[index]} is outside the tokenizer, which "
                f"has {limit:,} entries. Set tokenizer.file to the tokenizer that the file was written with."
            )
        return ids


class TokenLoader(ShardLoader):
    """Gives each section as one shard, in which a stretch of a file takes the place of a document."""

    corpus: TokenCorpus

    def load(self, section: int, index: int) -> Shard:
        """Read the section's slices."""
        pieces = []
        for start, end in self.corpus.ranges(section):
            for span, first, last in self.corpus.parts_between(start, end):
                assert isinstance(span, Span)
                pieces.append(
                    self.corpus.read_ids(span.file, span.start + first, span.start + last + 1, self.tokenizer)
                )
        ids = np.concatenate(pieces)
        lengths = np.array([len(piece) for piece in pieces])
        return Shard(Encoded(ids, lengths, np.ones(len(ids), bool), np.zeros(len(pieces), bool)), 0, 1, True)

    def find(self, section: int, fraction: float) -> int:
        """Return the index of the only shard."""
        return 0

    def as_row(self, encoded: Encoded) -> np.ndarray:
        """Lay the stretches end to end. The last token of each is only a target."""
        row = np.delete(as_row(encoded, False), np.cumsum(encoded.lengths)[:-1] - 1, axis=1)
        return _with_documents(row, self.tokenizer) if self.corpus.config.isolates_documents else row


def _with_documents(row: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    """Mark where documents start. A token that also ends one, as GPT-2's <|endoftext|> does, stays a target."""
    row[2] |= row[0] == tokenizer.bos_id
    if tokenizer.bos_id != tokenizer.eos_id:
        row[1, row[1] == tokenizer.bos_id] = IGNORED
    return row


def rows_in_order(batches: OrderedBatches) -> Iterator[np.ndarray]:
    """Yield and count the rows. A cap in tokens is met exactly, and any other ends with the row that reaches it."""
    corpus = batches.corpus
    tokenizer = batches.tokenizer
    assert isinstance(corpus, TokenCorpus)
    corpus.check_tokenizer(tokenizer)
    room = corpus.config.validation_max_tokens or corpus.size
    for span in corpus.sources:
        for start in range(span.start, span.stop - 1, batches.seq_len):
            ids = corpus.read_ids(span.file, start, min(start + min(batches.seq_len, room) + 1, span.stop), tokenizer)
            room -= len(ids) - 1
            batches.bytes += tokenizer.count_bytes(ids[1:])
            batches.lost += int(np.count_nonzero(ids[1:] == tokenizer.special_ids.get("<unk>")))
            batches.documents += int(np.count_nonzero(ids[1:] == tokenizer.eos_id))
            row = np.array([ids[:-1], ids[1:], np.zeros(len(ids) - 1)], np.int32)
            yield _with_documents(row, tokenizer) if corpus.config.isolates_documents else row
            has_enough_bytes = batches.bytes >= (corpus.config.validation_max_bytes or math.inf)
            if not room or has_enough_bytes or batches.documents >= (batches.limit or math.inf):
                return
