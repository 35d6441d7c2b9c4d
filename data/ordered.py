"""One pass over a corpus in source order, as validation reads it."""

import hashlib
import math
from collections.abc import Iterator
from itertools import islice

import numpy as np

from data.batch import Batch, as_row, collate, pack_whole
from data.corpus import Corpus
from data.records import Document, Encoded
from model import IGNORED
from tokenizer import Tokenizer

HASHED_LENGTH = 4_000_000  # a validation set of more characters is recognised by its files


class OrderedBatches:
    """Yields every target once, within the caps in the settings. The counts are complete after the last batch."""

    def __init__(self, corpus: Corpus, tokenizer: Tokenizer, shape: tuple[int, int], limit: int | None = None) -> None:
        """`shape` is (batch_size, seq_len), and `limit` is the most documents to read."""
        self.corpus = corpus
        self.tokenizer = tokenizer
        self.batch_size, self.seq_len = shape
        self.limit = limit
        self.documents = 0
        self.bytes = 0
        self.lost = 0.0  # about how many of the bytes the tokens do not stand for

    def __iter__(self) -> Iterator[Batch]:
        rows = self._rows()
        if self.corpus.holds_ids:
            from data.token_files import rows_in_order

            rows = rows_in_order(self)
        while taken := list(islice(rows, self.batch_size)):
            yield collate(taken, max(row.shape[1] for row in taken), self.corpus.config.isolates_documents)

    def _rows(self) -> Iterator[np.ndarray]:
        isolates = self.corpus.config.isolates_documents
        between = np.array([[self.tokenizer.eos_id], [IGNORED if isolates else self.tokenizer.bos_id], [0]], np.int32)
        rest = None  # of the group before
        for encoded in self._encode():
            row = as_row(encoded, isolates)
            if self.corpus.format.keeps_whole:
                yield from (packed for packed, _ in pack_whole(row, encoded.lengths, self.seq_len) if packed.size)
                continue
            row = row if rest is None else np.hstack((rest, between, row))
            end = row.shape[1] - row.shape[1] % self.seq_len
            yield from (row[:, start : start + self.seq_len] for start in range(0, end, self.seq_len))
            rest = row[:, end:]
        if rest is not None and rest.size:
            yield rest

    def _encode(self) -> Iterator[Encoded]:
        record_format = self.corpus.format
        room = (self.corpus.config.validation_max_tokens or math.inf) + 1  # the first token is only an input
        for documents in self.corpus.groups(islice(capped_documents(self.corpus), self.limit)):
            encoded = record_format.encode(documents, self.tokenizer, self.seq_len)
            texts = [text for document in documents for text in record_format.texts(document)]
            size = sum(len(text.encode()) for text in texts)
            if len(encoded.ids) > room or record_format.keeps_whole:  # only what counts in the loss counts in the bytes
                end = int(min(room, len(encoded.ids)))
                lengths = np.diff(np.minimum(np.cumsum([0, *encoded.lengths]), end))
                encoded = Encoded(encoded.ids[:end], lengths[lengths > 0], encoded.is_learned[:end], encoded.is_cut)
                size = self.tokenizer.count_bytes(encoded.ids[encoded.is_learned])
            self.bytes += size
            self.lost += size * self.tokenizer.lost_fraction(texts)
            self.documents += len(encoded.lengths)
            yield encoded
            room -= len(encoded.ids)
            if room <= 0:
                break
        if not self.documents:
            raise self.corpus.empty_error()


def capped_documents(corpus: Corpus) -> Iterator[Document]:
    """Yield the documents within `data.validation_max_bytes`."""
    room = corpus.config.validation_max_bytes or math.inf
    for document in corpus.documents():
        size = sum(len(text.encode()) for text in corpus.format.texts(document))
        if size >= room:
            yield document.encode()[: int(room)].decode(errors="ignore") if isinstance(document, str) else document
            return
        room -= size
        yield document


def validation_fingerprint(corpus: Corpus) -> str:
    """Hash what is scored. The text itself decides, so that its format does not matter, unless there is too much."""
    config = corpus.config
    if corpus.holds_ids:
        caps = (config.validation_max_bytes, config.validation_max_tokens)
        spans = [source.identity[1:] for source in corpus.sources]  # type: ignore[index]
        return hashlib.sha256(repr((corpus.fingerprint, spans, caps)).encode()).hexdigest()
    digest = hashlib.sha256(repr(config.validation_max_tokens).encode())
    length = 0
    for document in capped_documents(corpus):
        is_plain = isinstance(document, str) or corpus.format.keeps_whole  # others may know their file's name
        digest.update(ascii(document if is_plain else corpus.format.texts(document)).encode())
        length += corpus.length(document)
        if length > HASHED_LENGTH:
            digest.update(repr((corpus.fingerprint, config.validation_max_bytes)).encode())
            break
    return digest.hexdigest()
