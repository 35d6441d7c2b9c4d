"""A corpus joins sources, and divides them into shards of documents, each a sample from all over them."""

import hashlib
import heapq
import pickle
from array import array
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, chain
from operator import itemgetter
from tempfile import SpooledTemporaryFile
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from config import RunError, UserError
from data.records import BadRecord, Document, RecordFormat, repair
from data.sources import Source

if TYPE_CHECKING:
    from data.copies import CopyFilter

# A cursor counts sections and shards, so other sizes would move a stored run's place.
SHARD_BYTES = 12_000_000
SHARDS_AT_ONCE = 24  # a file that cannot seek is read this far ahead, and dealt into so many shards
GROUP_LENGTH = 256_000  # characters that are tokenized in one call
DOCUMENT_OVERHEAD = 32  # what a document counts for besides its text, so that tiny ones cannot fill the memory
FINGERPRINT_BYTES = 8_000_000
MAX_EMPTY_RECORDS = 1_000_000


class Part(NamedTuple):
    """One part of a source."""

    source: Source
    number: int

    @property
    def size(self) -> float:
        """About how many bytes of text it holds."""
        return self.source.size / self.source.parts


class Location(NamedTuple):
    """Where a record is. Finding its line means reading the file up to it, so that waits for `str`."""

    part: Part
    number: int

    def __str__(self) -> str:
        return self.part.source.locate(self.part.number, self.number)


class Shard(NamedTuple):
    """Documents, or their tokens, and the fractions of their section at which they start and end."""

    content: Any
    start: float
    end: float
    is_last: bool
    bad: int = 0  # records
    repaired: int = 0


def permutation(count: int, *keys: int) -> np.ndarray:
    """Return a seeded order of `range(count)`. It uses `RandomState`, whose numbers numpy promises never to change."""
    return np.random.RandomState([word for key in keys for word in divmod(key, 2**32)]).permutation(count)


class Corpus:
    """Sources that are laid end to end, and read as one."""

    scale = 1.0  # in a mixture, its fraction of the memory and of the held-out text

    def __init__(self, sources: Sequence[Source], record_format: RecordFormat, name: str, weight: float = 1) -> None:
        self.sources = sources
        self.format = record_format
        self.config = record_format.config.data
        self.name = name
        self.weight = weight
        self.starts = [0, *accumulate(source.size for source in sources)]
        self.size = self.starts[-1]
        self.has_size = all(source.has_size for source in sources)
        self.holds_ids = sources[0].holds_ids
        self.filter: CopyFilter | None = None  # takes out what may not be trained on
        self.first_bad = ""

    @cached_property
    def fingerprint(self) -> str:
        """A hash that recognises the data wherever it is stored."""
        digest = hashlib.sha256(b"version 2")
        for source in self.sources:
            digest.update(source.digest(FINGERPRINT_BYTES // len(self.sources)) + source.options.text_key.encode())
        return digest.hexdigest()

    @property
    def shard_bytes(self) -> float:
        """The size of a shard. All sources of a mixture together take the memory of two single corpora."""
        return SHARD_BYTES * min(1, 2 * self.scale)

    @cached_property
    def sections(self) -> int:
        """The number of sections. Each is about one shard, unless it has to be larger to hold enough parts."""
        probed = [self.sources[bisect_right(self.starts, self.size * n // 16) - 1] for n in range(16) if self.size]
        part_size = sum(source.size / max(1, source.parts) for source in probed) / 16
        least = self.shard_bytes if self.holds_ids else SHARD_BYTES
        return max(1, round(self.size / max(least, self.sources[0].slices * part_size)))

    def ranges(self, section: int) -> list[tuple[int, int]]:
        """Return a section's ranges of bytes. The corpus is cut into equal stretches, and it has a slice of each."""
        stretches = 1 if self.holds_ids and self.sections == 1 else self.sources[0].slices
        count = stretches * self.sections
        offsets = np.random.RandomState(0).randint(self.sections, size=stretches).tolist()
        slices = [
            stretch * self.sections + (section + offset) % self.sections for stretch, offset in enumerate(offsets)
        ]
        return [(self.size * index // count, self.size * (index + 1) // count) for index in slices]

    def parts_between(self, start: int, end: int) -> Iterator[tuple[Source, int, int]]:
        """Yield each source that has parts which begin in a range of bytes, with the start and the stop of those."""
        for index in range(bisect_right(self.starts, start) - 1, bisect_left(self.starts, end)):
            source = self.sources[index]
            offsets = (max(0, start - self.starts[index]), min(source.size, end - self.starts[index]))
            first, last = (-(-offset * source.parts // max(1, source.size)) for offset in offsets)  # rounded up
            if first < last:
                yield source, first, last

    def slices(self, section: int) -> list[list[Part]]:
        """Return the parts of each of a section's slices."""
        slices = [self.parts_between(start, end) for start, end in self.ranges(section)]
        return [[Part(source, n) for source, first, last in each for n in range(first, last)] for each in slices]

    def shards(self, section: int) -> Iterator[Shard]:
        """Yield a section's documents, unfiltered. Its slices are read side by side, if it is too large to hold."""
        slices = self.slices(section)
        size = sum(part.size for parts in slices for part in parts)
        most = SHARD_BYTES * (4 if self.sources[0].is_remote else SHARDS_AT_ONCE)
        counts: Counter[str] = Counter()
        readers = [self._read_slice(parts, counts) for parts in slices]
        stream = heapq.merge(*readers, key=itemgetter(0)) if size > most / 8 else chain(*readers)
        start = 0.0
        while True:
            before = counts.copy()
            with SpooledTemporaryFile(3 * SHARD_BYTES) as spool:
                offsets, length = _spool(stream, spool, most)
                for source in {part.source for parts in slices for part in parts}:
                    source.check_unchanged()
                self._check_counts(counts, least=0)
                is_last = length < most
                end = 1.0 if is_last else min(1.0, counts["bytes"] / size)
                hands = np.array_split(permutation(len(offsets), 0), max(1, round(length / self.shard_bytes)))
                edges = np.linspace(start, end, len(hands) + 1).tolist()
                for index, hand in enumerate(hands):
                    documents = [_load(spool, offsets[number]) for number in np.sort(hand)]
                    new = counts - before if index == 0 else Counter()
                    ends_section = is_last and index == len(hands) - 1
                    yield Shard(documents, edges[index], edges[index + 1], ends_section, new["bad"], new["repaired"])
            if is_last:
                return
            start = end

    def _read_slice(self, parts: list[Part], counts: Counter[str]) -> Iterator[tuple[float, int, Document]]:
        """Yield each document after its length and the slice's pace, by which all slices end at about one time."""
        size = sum(part.size for part in parts)
        total = 0
        for part in parts:
            for document in self.read(part, counts):
                length = self.length(document) + DOCUMENT_OVERHEAD
                yield total / size, length, document
                total += length

    def read(self, part: Part, counts: Counter[str]) -> Iterator[Document]:
        """Yield the documents of a part, and add to the `counts` of its records and bytes."""
        part_size = part.size
        done = 0.0
        for number, record, fraction in part.source.read(part.number):
            counts["records"] += 1
            counts["bytes"] += int((fraction - done) * part_size)
            done = fraction
            location = Location(part, number)
            try:
                if isinstance(record, BadRecord):
                    raise record
                document = self.format.read(record, part.source.options.text_key, location)
            except BadRecord as problem:
                part.source.check_unchanged()  # the likelier cause
                self.first_bad = self.first_bad or f"{location}: {problem}."
                if self.config.on_bad_record == "error":
                    raise UserError(f"{location}: {problem}. Mend it, or set data.on_bad_record to skip.") from None
                counts["bad"] += 1
                self._check_counts(counts, least=10_000)  # one bad stretch at the start is not enough
                continue
            if not document:
                counts["empty"] += 1
                self._check_counts(counts, least=10_000)
            elif isinstance(document, str):
                repaired = repair(document)
                counts["repaired"] += repaired is not document
                yield repaired
            else:
                yield document
        counts["bytes"] += int((1 - done) * part_size)

    def _check_counts(self, counts: Counter[str], least: int) -> None:
        share = self.config.max_bad_share
        if counts["bad"] > max(10, share * max(counts["records"], least)):
            raise UserError(
                f"{counts['bad']} of {counts['records']} records are bad, which is over data.max_bad_share "
                f"({share:.0%}). The first is {self.first_bad}"
            )
        if counts["empty"] > max(MAX_EMPTY_RECORDS, 0.99 * counts["records"]):
            raise UserError(f"{self.sources[0].name} has over {MAX_EMPTY_RECORDS:,} empty records, the limit.")

    def parts(self) -> Iterator[Part]:
        """Yield all parts, in source order."""
        return (Part(source, number) for source in self.sources for number in range(source.parts))

    def documents(self, counts: Counter[str] | None = None) -> Iterator[Document]:
        """Yield every document in source order. A training corpus gives only what may be trained on."""
        counts = Counter() if counts is None else counts
        for part in self.parts():
            part.source.check_unchanged()
            documents = self.read(part, counts)
            yield from chain.from_iterable(map(self.usable, self.groups(documents))) if self.filter else documents
            part.source.check_unchanged()
        self._check_counts(counts, least=0)

    def usable(self, documents: list[Document]) -> list[Document]:
        """Return the documents without those that are held out, and without copies of validation text."""
        return self.filter.apply(documents)[0] if self.filter else documents

    def length(self, document: Document) -> int:
        """Count a document's characters."""
        return len(document) if isinstance(document, str) else sum(map(len, self.format.texts(document)))

    def groups(self, documents: Iterable[Document]) -> Iterator[list[Document]]:
        """Yield the documents in lists of about `GROUP_LENGTH` characters."""
        group = []
        length = 0
        for document in documents:
            group.append(document)
            length += self.length(document) + DOCUMENT_OVERHEAD
            if length >= GROUP_LENGTH:
                yield group
                group = []
                length = 0
        if group:
            yield group

    @cached_property
    def sample(self) -> tuple[Shard, float]:
        """The first shard, which depends on no seed, and the fraction of the corpus that it is."""
        for section in range(self.sections):
            shard = next(self.shards(section))
            if shard.content:
                size = sum(part.size for parts in self.slices(section) for part in parts)
                return shard, 1.0 if self.sections == 1 and shard.is_last else shard.end * size / self.size
        raise self.empty_error()

    def empty_error(self) -> UserError:
        """Make the error for a corpus that has no documents."""
        names = ", ".join(source.name for source in self.sources[:3])
        return UserError(f"There is no usable document in {names}: every record is empty, bad or held out.")


def _spool(stream: Iterator[tuple[float, int, Document]], spool: Any, most: int) -> tuple["array[int]", int]:
    """Put about `most` characters of documents aside. Return where each one is, and their length."""
    offsets = array("q")
    total = 0
    for _, length, document in stream:
        offsets.append(spool.tell())
        try:
            spool.write(pickle.dumps(document))
        except OSError as error:
            raise RunError(f"Shuffling needs a temporary file: {error}. Free the disk, or set TMPDIR.") from None
        total += length
        if total >= most:
            break
    return offsets, total


def _load(spool: Any, offset: int) -> Document:
    spool.seek(offset)
    return pickle.load(spool)  # from this process's own file, which has no name
