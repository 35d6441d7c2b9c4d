"""What every reader provides: a `Source` of records, cut into parts that can be read in any order."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, TextIO

from data.readers.file import DataFile

COMPRESSION_RATIO = 3  # a guess for text. It only sets the pace at which parts are read side by side.
UNKNOWN_PART_BYTES = 256_000_000  # the same for a shard of unknown size

# Each record with its line number. A record is a string, an object with named fields, or a `BadRecord`.
Records = Iterator[tuple[int, Any]]
# The same, and the fraction of the part that has been read so far.
PartRecords = Iterator[tuple[int, Any, float]]


class BadRecord(Exception):
    """Why a record cannot be used. The corpus adds the file and the line, and then stops or skips it."""


@dataclass(frozen=True)
class ReadOptions:
    """The settings that a reader may need."""

    text_unit: str = "file"
    columns: Sequence[str] = ("text",)  # the fields that will be used
    separator: str | None = None  # takes the place of `text_unit`
    all_columns: bool = False  # supply the other fields too, so that they can be reported


class Source(ABC):
    """A place that records come from."""

    name: str
    size: int | None  # in bytes, if known
    parts: int = 1
    text_key: str = "text"
    can_seek: bool = True  # False if a part may be large, and can only be read from its start
    max_open_parts: int = 32  # how many such parts are read side by side
    is_remote: bool = False
    record_name: str = "record"  # what the numbers of its records count, for error messages
    compression: float = 1  # about how many bytes of text one stored byte holds

    @abstractmethod
    def read(self, part: int) -> PartRecords:
        """The records of one part, always in the same order."""

    @abstractmethod
    def fingerprint(self, budget: int) -> bytes:
        """A hash that recognises the content wherever it is stored, from about `budget` bytes of it."""

    def locate(self, part: int, number: int) -> str:
        """Where a record is, in words for an error message."""
        return f"{self.name}, {self.record_name} {number}"

    def read_from(self, part: int, skip: int, seed: Sequence[int] | None) -> PartRecords:
        """The same as `read`, without the first `skip` records. With a `seed`, a source may shuffle them."""
        return islice(self.read(part), skip, None)

    def text_size(self) -> float:
        """About how many bytes of text the source holds. It must not depend on what has been read."""
        return self.parts * UNKNOWN_PART_BYTES if self.size is None else self.size * self.compression

    def check_unchanged(self) -> None:  # noqa: B027
        """Raise a `UserError` if the content has changed since the source was opened."""


class FileSource(Source):
    """A source that is one local file."""

    record_name = "line"

    def __init__(self, file: DataFile, options: ReadOptions) -> None:
        self.file, self.options = file, options
        self.name, self.size = str(file.path), file.size
        if file.is_compressed:
            self.compression = COMPRESSION_RATIO

    def fingerprint(self, budget: int) -> bytes:
        """A hash of the file's size and sampled bytes."""
        return self.file.fingerprint(budget)

    def check_unchanged(self) -> None:
        """Raise a `UserError` if the file has changed since it was opened."""
        self.file.check_unchanged()


class SequentialFile(FileSource):
    """A text file that is read from its start, as one part. A new format only has to implement `parse`."""

    can_seek = False

    @abstractmethod
    def parse(self, stream: TextIO) -> Records:
        """The records in `stream`, which is already decompressed and decoded."""

    def read(self, part: int) -> PartRecords:
        """The records of the whole file."""
        with self.file.open_text() as (stream, raw):
            for number, record in self.parse(stream):
                yield number, record, raw.position / self.file.size
