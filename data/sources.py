"""A source is a place that records come from. It is cut into parts, which can be read in any order."""

import hashlib
import math
import os
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

# A record's line number, the record or a `BadRecord`, and the fraction of its part that has been read.
PartRecords = Iterator[tuple[int, Any, float]]

BYTES_PER_TOKEN = 4  # a guess at the bytes of text in one token
EXPANSION = 3  # a guess at the bytes of text in one compressed byte
RECORDS_PER_PART = 64
PASSAGE_LENGTH = 3000  # that of a web page, so that one step sees many of the standard library's files


class ReadOptions(NamedTuple):
    """The settings that say how a source is read."""

    text_key: str = "text"
    text_unit: str = "file"
    separator: str | None = None  # takes the place of `text_unit`
    columns: Sequence[str] = ()  # expected fields. If set, all fields are read.


class Source:
    """A file, a file on the Hub, or a list in memory."""

    name: str
    options: ReadOptions
    size: int  # about how many bytes of text it holds
    identity: object  # equal for two sources that are the very same
    content_hash: bytes
    version: object = None  # changes with every write
    has_size = True  # if not, `size` is a placeholder
    is_remote = False
    parts = 1  # which are taken to be of equal size
    side_by_side = 32  # how many parts of such sources may be open at once

    def read(self, part: int) -> PartRecords:
        """Yield the records of one part, always in the same order."""
        raise NotImplementedError

    def digest(self, budget: int) -> bytes:
        """Return a hash that recognises the content wherever it is stored, from about `budget` bytes of it."""
        return self.content_hash

    def locate(self, part: int, number: int) -> str:
        """Say where a record is, for an error message."""
        return f"{self.name}, record {number}"

    def check_unchanged(self) -> None:
        """Raise a `UserError` if the content has changed since the source was opened."""


class Location(NamedTuple):
    """Where a record is. Finding its line means reading the file up to it, so that waits for `str`."""

    source: Source
    part: int
    number: int

    def __str__(self) -> str:
        return self.source.locate(self.part, self.number)


class InMemory(Source):
    """A list of texts or records."""

    def __init__(self, records: Sequence[Any], options: ReadOptions, name: str = "inline") -> None:
        self.records = records
        self.options = options
        self.name = name
        self.parts = math.ceil(len(records) / RECORDS_PER_PART)
        self.size = 0
        digest = hashlib.sha256()
        for record in records:
            digest.update(ascii(record).encode())
            self.size += len(str(record))
        self.identity = self.content_hash = digest.digest()

    def read(self, part: int) -> PartRecords:
        """Yield one slice of the list."""
        start = part * RECORDS_PER_PART
        for number, record in enumerate(self.records[start : start + RECORDS_PER_PART], start + 1):
            yield number, record, 0


def standard_library() -> list[str]:
    """Return the demo's corpus: passages of this Python's help topics and source files, without tests and tables."""
    from pydoc_data.topics import topics

    left_out = {"test", "tests", "idle_test", "site-packages", "dist-packages", "encodings", "pydoc_data"}
    texts = [topics[name] for name in sorted(topics)]
    for folder, folders, files in os.walk(sysconfig.get_path("stdlib")):
        folders[:] = sorted(set(folders) - left_out)
        names = [name for name in sorted(files) if name.endswith(".py") and not name.startswith("_")]
        texts += [Path(folder, name).read_text("utf-8", errors="replace") for name in names]
    passages = []
    for text in texts:
        while "\n\n" in text[PASSAGE_LENGTH:]:
            end = text.index("\n\n", PASSAGE_LENGTH)
            passages.append(text[:end])
            text = text[end + 2 :]
        passages.append(text)
    return passages
