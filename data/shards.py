"""A corpus's shards as tokens, which are made when they are first needed, and kept in a cache on the disk."""

import hashlib
import os
import re
import shutil
import zipfile
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Executor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock

from data.corpus import Corpus, Shard
from data.records import Document, Encoded
from tokenizer import Tokenizer

CACHE_FILE = re.compile(r"[0-9a-f]{64}\.shard(\.partial)?")
NOT_IN_CACHE_KEY = {"train", "validation", "origin", "workers", "cache_dir", "cache_gb"}  # of the data settings


class Cache(NamedTuple):
    """A folder that ranks and runs may share. Whatever happens to it, the worst is that a shard is made again."""

    folder: Path
    most_bytes: float

    def get(self, name: str, make: Callable[[], Shard]) -> Shard:
        """Return the shard with this hash as its name. Whoever holds the lock makes it, and the others wait."""
        path = self.folder / f"{name}.shard"
        with ExitStack() as stack:
            shard = _read(path)
            if shard is None:
                with suppress(OSError, NotImplementedError):  # a disk that is full, read-only or without locks
                    self.folder.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(FileLock(self.folder / f".lock-{name[0]}"))
                shard = _read(path)
            if shard is None:
                shard = make()
                with suppress(OSError):
                    self._write(path, shard)
        return shard

    def _write(self, path: Path, shard: Shard) -> None:
        """Write a shard, evicting the least recently used."""
        arrays: dict[str, Any] = shard.content._asdict() | {"place": np.array(shard[1:], float)}
        arrays["is_learned"] = np.packbits(arrays["is_learned"])
        files = {file: file.stat() for file in self.folder.iterdir() if CACHE_FILE.fullmatch(file.name)}
        used = sum(status.st_size for status in files.values())
        most = min(self.most_bytes, (used + shutil.disk_usage(self.folder).free) / 4)  # the rest is for checkpoints
        used += sum(array.nbytes for array in arrays.values()) + 2000  # with the file's headers
        for file in sorted(files, key=lambda file: files[file].st_mtime_ns):
            if used > most:
                file.unlink(missing_ok=True)
                used -= files[file].st_size
        unfinished = path.with_suffix(".shard.partial")
        try:
            if used <= most:
                with open(unfinished, "wb") as stream:
                    np.savez(stream, **arrays)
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
            start, end, is_last, bad, repaired = arrays["place"].tolist()
    except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile):
        return None
    with suppress(OSError):
        os.utime(path)
    return Shard(encoded, start, end, bool(is_last), int(bad), int(repaired))


class ShardLoader:
    """Gives a shard from the cache, or else reads it, and tokenizes it on the threads of `pool`."""

    def __init__(
        self, corpus: Corpus, tokenizer: Tokenizer, seq_len: int, cache: Cache | None, pool: Executor | None
    ) -> None:
        self.corpus = corpus
        self.tokenizer = tokenizer
        self.seq_len = seq_len
        self.cache = None if corpus.holds_ids else cache
        self.map = pool.map if pool else map
        self.is_closed = False
        self._reader: Iterator[Shard] = iter(())
        self._reader_at = (-1, 0)  # the section and the shard that it gives next
        self._latest: dict[tuple[int, int], Shard] = {}  # all that a small corpus needs, in every epoch
        recipe = (
            (corpus.fingerprint, [source.version for source in corpus.sources], corpus.left_out),
            (corpus.sections, corpus.scale, corpus.config.model_dump(exclude=NOT_IN_CACHE_KEY)),
            (tokenizer.fingerprint, corpus.format.encoding_settings(tokenizer, seq_len)),
        )
        self._recipe = hashlib.sha256(repr(recipe).encode()).hexdigest()

    def load(self, section: int, index: int) -> Shard:
        """Return a shard whose content is `Encoded`."""
        if (section, index) not in self._latest:
            name = hashlib.sha256(f"{self._recipe} {section} {index}".encode()).hexdigest()
            make = partial(self._make, section, index)
            self._latest = {(section, index): self.cache.get(name, make) if self.cache else make()}
        return self._latest[section, index]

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
            self._reader = iter(())  # which frees its memory
        pieces = self.map(self._encode, [[], *self.corpus.groups(shard.content)])
        return shard._replace(content=Encoded(*map(np.concatenate, zip(*pieces, strict=True))))

    def _encode(self, documents: list[Document]) -> Encoded:
        documents = self.corpus.usable(documents)
        encoded = Encoded(np.zeros(0), np.zeros(0, int), np.zeros(0, bool), np.zeros(0, bool))
        if documents:
            encoded = self.corpus.format.encode(documents, self.tokenizer, self.seq_len)
        return encoded._replace(ids=encoded.ids.astype("u2" if self.tokenizer.vocab_size <= 2**16 else "u4"))
