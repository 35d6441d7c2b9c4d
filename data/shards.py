"""A corpus's shards as tokens, which are made when they are first needed."""

import hashlib
from collections.abc import Iterator
from concurrent.futures import CancelledError, Executor
from itertools import pairwise

import numpy as np

from data.batch import as_row
from data.cache import Cache
from data.corpus import Corpus, Shard
from data.records import Document, Encoded
from tokenizer import Tokenizer


class ShardLoader:
    """Gives a shard from the cache, or else reads it, and tokenizes it on the threads of `pool`."""

    def __init__(
        self, corpus: Corpus, tokenizer: Tokenizer, seq_len: int, cache: Cache | None, pool: Executor | None
    ) -> None:
        self.corpus = corpus
        self.tokenizer = tokenizer
        self.seq_len = seq_len
        self.cache = cache
        self.pool = pool
        self.is_closed = False
        self._reader: Iterator[Shard] = iter(())
        self._reader_at = (-1, 0)  # the section and the shard that it gives next
        self._latest: dict[tuple[int, int], Shard] = {}  # all that a small corpus needs, in every epoch
        settings = corpus.config.model_dump(
            exclude={"train", "validation", "origin", "workers", "cache_dir", "cache_gb"}
        )
        recipe = (
            (corpus.fingerprint, [source.version for source in corpus.sources], corpus.shard_bytes, settings),
            corpus.filter and corpus.filter.fingerprint,
            (tokenizer.fingerprint, corpus.format.encoding_settings(tokenizer, seq_len)),
        )
        self._recipe = hashlib.sha256(repr(recipe).encode()).hexdigest()  # all that decides the tokens

    def load(self, section: int, index: int) -> Shard:
        """Return a shard whose content is `Encoded`."""
        if (section, index) not in self._latest:
            name = hashlib.sha256(f"{self._recipe} {section} {index}".encode()).hexdigest()
            shard = (
                self.cache.get(name, lambda: self._make(section, index)) if self.cache else self._make(section, index)
            )
            self._latest = {(section, index): shard}
        return self._latest[section, index]

    def find(self, section: int, fraction: float) -> int:
        """Return the index of the shard in which this fraction of a section lies."""
        if not (fraction and self.corpus.has_size):
            return 0
        return next(index for index, shard in enumerate(self.corpus.shards(section)) if shard.end > fraction)

    def as_row(self, encoded: Encoded) -> np.ndarray:
        """Lay a shard's documents end to end."""
        return as_row(encoded, self.corpus.config.isolates_documents)

    def _make(self, section: int, index: int) -> Shard:
        if self._reader_at[0] != section or self._reader_at[1] > index:
            self._reader = self.corpus.shards(section)
            self._reader_at = (section, 0)
        for _ in range(self._reader_at[1], index + 1):  # a file that cannot seek is read up to the place
            if self.is_closed:
                raise CancelledError
            shard = next(self._reader)
        self._reader_at = (section, index + 1)
        if shard.is_last:
            self._reader = iter(())
        groups = self.corpus.groups(shard.content)
        pieces = list(self.pool.map(self._encode, groups) if self.pool else map(self._encode, groups))
        columns = zip(self._encode([]), *pieces, strict=True)
        return shard._replace(content=Encoded(*map(np.concatenate, columns)))

    def _encode(self, documents: list[Document]) -> Encoded:
        dtype = np.uint16 if self.tokenizer.vocab_size <= 2**16 else np.uint32
        documents = self.corpus.usable(documents)
        if not documents:
            return Encoded(np.zeros(0, dtype), np.zeros(0, int), np.zeros(0, bool), np.zeros(0, bool))
        encoded = self.corpus.format.encode(documents, self.tokenizer, self.seq_len)
        return encoded._replace(ids=encoded.ids.astype(dtype))


def reorder(encoded: Encoded, order: np.ndarray) -> Encoded:
    """Put the documents into this order."""
    if not len(order):
        return encoded
    spans = [slice(*edges) for edges in pairwise([0, *np.cumsum(encoded.lengths).tolist()])]
    spans = [spans[index] for index in order]
    ids = np.concatenate([encoded.ids[span] for span in spans])
    is_learned = np.concatenate([encoded.is_learned[span] for span in spans])
    return Encoded(ids, encoded.lengths[order], is_learned, encoded.is_cut[order])
