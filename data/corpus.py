"""A corpus joins sources, and divides them into shards of documents, each a sample from all over them."""

import hashlib
import heapq
import math
import pickle
import shutil
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from operator import itemgetter
from tempfile import SpooledTemporaryFile, gettempdir
from typing import Any, NamedTuple

import numpy as np

from config import UserError
from data.records import BadRecord, Document, RecordFormat, repair
from data.sources import Location, Source
from tokenizer.bpe import grouped

# A cursor counts sections and shards, so other sizes would move a stored run's place.
SHARD_BYTES = 12_000_000
SHARDS_AT_ONCE = 24  # a file that cannot seek is read this far ahead, to fill this many shards
GROUP_LENGTH = 256_000  # characters that are tokenized in one call
DOCUMENT_OVERHEAD = 32  # what a document counts for besides its text, so that tiny ones cannot fill the memory
FINGERPRINT_BYTES = 8_000_000
MAX_EMPTY_RECORDS = 1_000_000

Part = tuple[Source, int]


class Shard(NamedTuple):
    """Documents, or their tokens, and the fractions of their section at which they start and end."""

    content: Any
    start: float
    end: float
    is_last: bool
    number: int = 0  # in the section
    bad: int = 0  # records
    repaired: int = 0


class Sample(NamedTuple):
    """The first shard's documents, the fraction of the corpus that they are, and its count of bad records."""

    documents: list[Document]
    fraction: float
    bad: int


def permutation(count: int, *keys: int) -> np.ndarray:
    """Return a seeded order of `range(count)`. It uses `RandomState`, whose numbers numpy promises never to change."""
    return np.random.RandomState([word for key in keys for word in divmod(key, 2**32)]).permutation(count)


def size_of(parts: Iterable[Part]) -> float:
    """Return about how many bytes of text the parts hold."""
    return sum(source.size / source.parts for source, _ in parts)


class Corpus:
    """Sources that are laid end to end, and read as one."""

    holds_ids = False
    scale = 1.0  # in a mixture, its fraction of the memory and of the held-out text
    first_bad = ""
    # `Splits` gives a training corpus a function that takes out what may not be trained on, and a hash of that.
    usable: Callable[[list[Document]], list[Document]] = list
    left_out = ""

    def __init__(self, sources: Sequence[Source], record_format: RecordFormat, name: str, weight: float = 1) -> None:
        self.sources = sources
        self.format = record_format
        self.config = record_format.config.data
        self.name = name
        self.weight = weight
        self.starts = [0, *accumulate(source.size for source in sources)]
        self.size = self.starts[-1]
        self.identities = {source.identity for source in sources}
        self.has_size = all(source.has_size for source in sources)

    @cached_property
    def fingerprint(self) -> str:
        """A hash that recognises the data wherever it is stored."""
        digest = hashlib.sha256(b"version 2")
        for source in self.sources:
            digest.update(source.digest(FINGERPRINT_BYTES // len(self.sources)) + source.options.text_key.encode())
        return digest.hexdigest()

    @cached_property
    def sections(self) -> int:
        """The number of sections. Each is about one shard, unless it has to be larger to hold enough parts."""
        probed = [self.sources[bisect_right(self.starts, self.size * n // 16) - 1] for n in range(16) if self.size]
        part_size = sum(source.size / max(1, source.parts) for source in probed) / 16
        return max(1, round(self.size / max(SHARD_BYTES, self.sources[0].side_by_side * part_size)))

    def parts_of(self, section: int) -> list[Part]:
        """Cut the corpus into equal stretches, and return the parts that begin in the section's share of each."""
        stretches = self.sources[0].side_by_side
        shares = stretches * self.sections
        parts = []
        for stretch, turn in enumerate(np.random.RandomState(0).randint(self.sections, size=stretches).tolist()):
            share = stretch * self.sections + (section + turn) % self.sections
            start = self.size * share // shares
            end = self.size * (share + 1) // shares
            for index in range(bisect_right(self.starts, start) - 1, bisect_left(self.starts, end)):
                source = self.sources[index]
                first = math.ceil((start - self.starts[index]) * source.parts / max(1, source.size))
                last = math.ceil((end - self.starts[index]) * source.parts / max(1, source.size))
                parts += [(source, part) for part in range(max(0, first), min(last, source.parts)) if source.size]
        return parts

    def shards(self, section: int) -> Generator[Shard, None, None]:
        """Yield a section's shards. It is read into a temporary file, some shards at a time, and dealt out to them."""
        parts = self.parts_of(section)
        at_once = SHARD_BYTES * (4 if self.sources[0].is_remote else SHARDS_AT_ONCE)
        shard_bytes = SHARD_BYTES * min(1, 2 * self.scale)  # a mixture takes the memory of two single corpora
        readers = self.sources[0].side_by_side if size_of(parts) > at_once / 8 else 1
        counts: Counter[str] = Counter()
        reported: Counter[str] = Counter()
        stream = heapq.merge(*(self._paced(parts[n::readers], counts) for n in range(readers)), key=itemgetter(0))
        number = 0
        end = 0.0
        is_read = False
        while not is_read:
            uses_disk = readers > 1 and shutil.disk_usage(gettempdir()).free > 8 * at_once
            with SpooledTemporaryFile(SHARD_BYTES if uses_disk else 0) as spool:  # 0 keeps it in memory
                offsets = []
                length = 0
                for _, size, document in stream:
                    offsets.append(spool.tell())
                    spool.write(pickle.dumps(document))
                    length += size
                    if length >= at_once:
                        break
                for source, _ in parts:
                    source.check_unchanged()
                self._check_counts(counts)
                is_read = length < at_once
                start = end
                end = 1.0 if is_read else min(1.0, counts["bytes"] / size_of(parts))
                shuffled = np.array(offsets)[permutation(len(offsets), 0)]
                piles = np.array_split(shuffled, max(1, round(length / shard_bytes)))
                edges = np.linspace(start, end, len(piles) + 1).tolist()
                for index, pile in enumerate(piles):
                    documents = []
                    for offset in np.sort(pile).tolist():
                        spool.seek(offset)
                        documents.append(pickle.load(spool))  # from this process's own file, which has no name
                    is_last = is_read and index == len(piles) - 1
                    new = counts - reported
                    yield Shard(documents, edges[index], edges[index + 1], is_last, number, new["bad"], new["repaired"])
                    reported += new
                    number += 1

    def _paced(self, parts: list[Part], counts: Counter[str]) -> Iterator[tuple[float, int, Document]]:
        """Yield (fraction read, length, document). Merging by the fraction makes all readers end together."""
        size = size_of(parts)
        total = 0
        for source, part in parts:
            for document in self.read(source, part, counts):
                length = self.format.length(document) + DOCUMENT_OVERHEAD
                yield total / size, length, document
                total += length

    def read(self, source: Source, part: int, counts: Counter[str]) -> Iterator[Document]:
        """Yield the documents of a part, and add to the `counts` of its records and bytes."""
        source.check_unchanged()
        part_size = source.size / source.parts
        done = 0.0
        for number, record, fraction in source.read(part):
            counts["records"] += 1
            counts["bytes"] += int((fraction - done) * part_size)
            done = fraction
            location = Location(source, part, number)
            try:
                if isinstance(record, BadRecord):
                    raise record
                document = self.format.read(record, source.options.text_key, location)
                counts["empty"] += not document
            except BadRecord as problem:
                source.check_unchanged()  # the likelier cause
                if self.config.on_bad_record == "error":
                    raise UserError(f"{location}: {problem}. Mend it, or set data.on_bad_record to skip.") from None
                self.first_bad = self.first_bad or f"{location}: {problem}."
                counts["bad"] += 1
                document = None
            if document:
                repaired = repair(document) if isinstance(document, str) else document
                counts["repaired"] += repaired is not document
                yield repaired
            else:
                self._check_counts(counts, least=10_000)  # one bad stretch at the start is not enough
        counts["bytes"] += int((1 - done) * part_size)

    def _check_counts(self, counts: Counter[str], least: int = 0) -> None:
        if counts["bad"] > max(10, self.config.max_bad_share * max(counts["records"], least)):
            share = f"{counts['bad']} of {counts['records']} records are bad"
            raise UserError(f"{share}, which is over data.max_bad_share. The first is {self.first_bad}")
        if counts["empty"] > max(MAX_EMPTY_RECORDS, 0.99 * counts["records"]):
            raise UserError(f"{self.sources[0].name} has over {MAX_EMPTY_RECORDS:,} empty records, the limit.")

    def documents(self, counts: Counter[str] | None = None) -> Iterator[Document]:
        """Yield every document in source order. A training corpus gives only what may be trained on."""
        counts = Counter() if counts is None else counts
        for source in self.sources:
            for part in range(source.parts):
                for group in self.groups(self.read(source, part, counts)):
                    source.check_unchanged()
                    yield from self.usable(group)
        self._check_counts(counts)

    def groups(self, documents: Iterable[Document]) -> Iterator[list[Document]]:
        """Yield the documents in lists of about `GROUP_LENGTH` characters."""
        return grouped(documents, GROUP_LENGTH, lambda document: self.format.length(document) + DOCUMENT_OVERHEAD)

    def texts(self, documents: Iterable[Document]) -> list[str]:
        """Return all the text of the documents."""
        return [text for document in documents for text in self.format.texts(document)]

    def length(self, documents: Iterable[Document]) -> int:
        """Count the characters of the documents."""
        return sum(map(self.format.length, documents))

    @cached_property
    def sample(self) -> Sample:
        """The first shard, from which sizes are estimated and documents are held out."""
        for section in range(self.sections):
            shard = next(self.shards(section))
            if shard.content:
                of_corpus = size_of(self.parts_of(section)) / self.size if self.sections > 1 else 1
                return Sample(shard.content, shard.end * of_corpus, shard.bad)
        raise self.empty_error()

    def empty_error(self) -> UserError:
        """Make the error for a corpus that has no documents."""
        return UserError(f"There is no usable document in {self.sources[0].name}: all are empty, bad or held out.")
