"""A corpus's shards as tokens, which are made when they are first needed, and kept in a cache on the disk."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
from filelock import FileLock

from data.corpus import Corpus, Shard
from data.records import Document, Encoded
from tokenizer import Tokenizer

CACHE_FILES = "[0-9a-f]" * 64 + ".shard*"
NOT_IN_CACHE_KEY = {"train", "validation", "origin", "workers", "cache_dir", "cache_gb"}  # of the data settings


class Cache(NamedTuple):
    """A folder that ranks and runs may share. Whatever happens to it, the worst is that a shard is made again."""

    folder: Path
    most_bytes: float

    def get(self, name: str, make: Callable[[], Shard]) -> Shard:
        """Return the shard with this hash as its name. Whoever holds the lock makes it, and the others wait."""
        path = self.folder / f"{name}.shard"
        shard = _read(path)
        if shard:
            return shard
        with ExitStack() as stack:
            with suppress(OSError, NotImplementedError):  # a disk that is full, read-only or without locks
                self.folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(self.folder / f".lock-{name[0]}"))
            shard = _read(path)
            if not shard:
                shard = make()
                with suppress(OSError):
                    self._write(path, shard)
        return shard

    def _write(self, path: Path, shard: Shard) -> None:
        """Write a shard, and remove the oldest ones to make room."""
        arrays: dict[str, Any] = shard.content._asdict() | {"place": np.array(shard[1:], float)}
        arrays["is_learned"] = np.packbits(arrays["is_learned"])
        files = sorted(self.folder.glob(CACHE_FILES), key=os.path.getmtime)
        used = sum(map(os.path.getsize, files))
        most = min(self.most_bytes, (used + shutil.disk_usage(self.folder).free) / 4)  # the rest is for checkpoints
        used += sum(array.nbytes for array in arrays.values()) + 2000  # with the file's headers
        while used > most:
            if not files:
                return
            used -= files[0].stat().st_size
            files.pop(0).unlink()
        unfinished = path.with_suffix(".shard.partial")
        try:
            with open(unfinished, "wb") as file:
                np.savez(file, **arrays)
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)


def _read(path: Path) -> Shard | None:
    """Return None for a file that is missing, or that fails its checksums."""
    try:
        with open(path, "rb") as file, np.load(file, allow_pickle=False) as arrays:
            ids = arrays["ids"]
            is_learned = np.unpackbits(arrays["is_learned"], count=len(ids)).view(bool)
            encoded = Encoded(ids, arrays["lengths"], is_learned, arrays["is_cut"])
            start, end, is_last, number, bad, repaired = arrays["place"].tolist()
    except (OSError, EOFError, ValueError, KeyError, BadZipFile):
        return None
    return Shard(encoded, start, end, bool(is_last), int(number), int(bad), int(repaired))


class ShardLoader:
    """Gives shards from the cache, or else reads them, and tokenizes them on the threads of `pool`."""

    def __init__(self, corpus: Corpus, tokenizer: Tokenizer, seq_len: int, cache: Cache | None, pool: Executor) -> None:
        self.corpus = corpus
        self.tokenizer = tokenizer
        self.seq_len = seq_len
        self.cache = None if corpus.holds_ids else cache
        self.pool = pool
        data = (corpus.fingerprint, [source.version for source in corpus.sources], corpus.left_out)
        settings = (corpus.sections, corpus.scale, corpus.config.model_dump(exclude=NOT_IN_CACHE_KEY))
        encoding = (tokenizer.fingerprint, corpus.format.encoding_settings(tokenizer, seq_len))
        self.cache_key = hashlib.sha256(repr((data, settings, encoding)).encode()).hexdigest()

    def shards(self, section: int, first: int) -> Iterator[Shard]:
        """Yield a section's tokenized shards, from number `first` on."""
        texts = self.corpus.shards(section)  # which reads nothing until a shard is missing from the cache
        for number in count(first):
            name = hashlib.sha256(f"{self.cache_key} {section} {number}".encode()).hexdigest()
            make = partial(self._make, texts, number)
            shard = self.cache.get(name, make) if self.cache else make()
            if shard.is_last:
                break
            yield shard
        texts.close()  # which frees its memory
        yield shard

    def _make(self, texts: Iterator[Shard], number: int) -> Shard:
        shard = next(texts)
        while shard.number < number:  # a file that cannot seek is read up to the place
            shard = self.pool.submit(next, texts).result()  # on the pool, so that closing the stream interrupts it
        return shard._replace(content=self.tokenize(shard.content))

    def tokenize(self, documents: list[Document]) -> Encoded:
        """Return the tokens of the documents that may be trained on."""
        groups = [[], *self.corpus.groups(documents)]  # an empty shard needs arrays, too
        pieces = self.pool.map(self._encode, groups)
        return Encoded(*map(np.concatenate, zip(*pieces, strict=True)))

    def _encode(self, documents: list[Document]) -> Encoded:
        documents = self.corpus.usable(documents)
        encoded = Encoded(np.zeros(0), np.zeros(0, int), np.zeros(0, bool), np.zeros(0, bool))
        if documents:
            encoded = self.corpus.format.encode(documents, self.tokenizer, self.seq_len)
        return encoded._replace(ids=encoded.ids.astype("u2" if self.tokenizer.vocab_size <= 2**16 else "u4"))
