"""One pass over a corpus in source order, as validation reads it."""

import hashlib
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from data.batch import Batch, collate, pack_whole
from data.corpus import Corpus
from data.records import Document
from data.sources import BYTES_PER_TOKEN
from model import IGNORED
from tokenizer import Tokenizer

HASHED_LENGTH = 4_000_000  # a validation set of more characters is recognised by its files


@dataclass
class OrderedBatches:
    """Yields every target once, within the caps in the settings. The counts are complete after the last batch."""

    corpus: Corpus
    tokenizer: Tokenizer
    shape: tuple[int, int]  # (batch_size, seq_len)
    limit: int | None = None  # the most documents to read
    documents: int = 0
    bytes: int = 0
    lost: float = 0  # about how many of the bytes the tokens do not stand for

    def __iter__(self) -> Iterator[Batch]:
        rows = self._rows()
        while taken := list(islice(rows, self.shape[0])):
            yield collate(taken, max(row.shape[1] for row in taken), self.corpus.config.isolates_documents)

    def _rows(self) -> Iterator[np.ndarray]:
        corpus = self.corpus
        seq_len = self.shape[1]
        room = corpus.config.validation_max_tokens or sys.maxsize
        if corpus.holds_ids and corpus.config.validation_max_bytes:
            room = min(room, math.ceil(corpus.config.validation_max_bytes / BYTES_PER_TOKEN))
        rest = np.zeros((3, 0), np.int32)  # what did not fill a row
        link = rest  # the column that leads from one group's last token to the next group's first
        capped = capped_documents(corpus, corpus.config.validation_max_bytes)
        for documents in corpus.groups(islice(capped, self.limit)):
            encoded = corpus.format.encode(documents, self.tokenizer, seq_len)
            row = np.hstack((link, corpus.format.as_row(encoded, self.tokenizer)))
            is_text = isinstance(documents[0], str)
            self._count(corpus.texts(documents), row[:, :room], is_whole_text=is_text and row.shape[1] <= room)
            row = row[:, :room]
            room -= row.shape[1]
            if corpus.format.keeps_whole:
                yield from (packed for packed, _, _ in pack_whole(row, encoded.lengths, seq_len, 0) if packed.size)
            else:
                row = np.hstack((rest, row))
                *full, rest = np.hsplit(row, range(seq_len, row.shape[1] + 1, seq_len))
                yield from full
            if is_text:
                target = IGNORED if corpus.config.isolates_documents else self.tokenizer.bos_id
                link = np.array([[self.tokenizer.eos_id], [target], [0]], np.int32)
            if not room:
                break
        if rest.size:
            yield rest

    def _count(self, texts: list[str], row: np.ndarray, is_whole_text: bool) -> None:
        targets = row[1, row[1] != IGNORED]
        size = len("".join(texts).encode()) if is_whole_text else self.tokenizer.count_bytes(targets)
        unknown = np.count_nonzero(targets == self.tokenizer.special_ids.get("<unk>"))
        self.lost += size * self.tokenizer.lost_fraction(texts) if texts else unknown
        self.bytes += size
        self.documents += int(row[2].sum())


def capped_documents(corpus: Corpus, most_bytes: float | None) -> Iterator[Document]:
    """Yield the documents within so many bytes, or all. A corpus that has none is refused."""
    room = most_bytes or math.inf
    document = None
    for document in corpus.documents():
        size = len("".join(corpus.format.texts(document)).encode())
        if size >= room:
            yield document.encode()[: int(room)].decode(errors="ignore") if isinstance(document, str) else document
            return
        room -= size
        yield document
    if document is None:
        raise corpus.empty_error()


def validation_fingerprint(corpus: Corpus) -> str:
    """Hash what is scored. The text itself decides, so that its format does not matter, unless there is too much."""
    most_bytes = corpus.config.validation_max_bytes
    digest = hashlib.sha256(repr(corpus.config.validation_max_tokens).encode())
    length = 0
    for document in capped_documents(corpus, most_bytes):
        length += corpus.format.length(document)
        if corpus.holds_ids or length > HASHED_LENGTH:
            digest.update(repr((corpus.fingerprint, corpus.size, most_bytes)).encode())
            break
        digest.update(ascii(document if isinstance(document, str) else corpus.format.texts(document)).encode())
    return digest.hexdigest()
