"""Places that records come from. Each is cut into parts, which can be read in any order."""

import hashlib
import os
import sysconfig
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from config import UserError
from data import formats
from data.files import DataFile, inspect_file
from data.formats import BadRecord

PART_BYTES = 256 * 1024  # stored cursors count parts, so another size is another checkpoint format

# A record's number in its source, the record, and the share of its part that has been read.
Reading = Iterator[tuple[int, Any, float]]


class Source(ABC):
    name: str
    size: int | None  # in bytes, if known
    parts: int = 1
    text_key: str = "text"

    @abstractmethod
    def read(self, part: int) -> Reading: ...

    @abstractmethod
    def fingerprint(self, budget: int) -> bytes:
        """Recognises the content wherever it lies, from about `budget` bytes of it."""

    def locate(self, part: int, number: int) -> str:
        return f"{self.name}, record {number}"


class FileSource(Source):
    """A file that can only be read from its start: compressed, UTF-16, an array, a table or long texts."""

    def __init__(self, file: DataFile, text_unit: str, columns: Sequence[str]) -> None:
        self.file, self.text_unit, self.columns = file, text_unit, columns
        self.name, self.size = str(file.path), file.size

    def read(self, part: int) -> Reading:
        with self.file.open_text() as (stream, raw):
            if self.file.format == "json":
                records = formats.json_values(stream, self.name)
            else:
                records = self.parse(formats.bounded_lines(stream))
            for number, record in records:
                yield number, record, raw.position / self.file.size

    def parse(self, lines: Iterator[str | BadRecord]) -> formats.Records:
        if self.file.format == "jsonl":
            return formats.json_lines(lines)
        if self.file.format == "text" and self.text_unit == "line":
            return formats.text_lines(lines)
        if self.file.format == "text":
            return formats.text_blocks(lines, by_paragraph=self.text_unit == "paragraph")
        return formats.table_rows(lines, self.name, self.columns, "\t,;|" if self.file.format == "tsv" else ",;\t|")

    def fingerprint(self, budget: int) -> bytes:
        return self.file.fingerprint(budget) + (self.text_unit.encode() if self.file.format == "text" else b"")

    def locate(self, part: int, number: int) -> str:
        return f"{self.name}, line {number}"


class LineFile(FileSource):
    """One record a line, in plain UTF-8. A part is the lines that begin in a range of bytes, so it needs no index."""

    def __init__(self, file: DataFile, text_unit: str, columns: Sequence[str]) -> None:
        super().__init__(file, text_unit, columns)
        self.parts = max(1, -(-file.size // PART_BYTES))

    def seek(self, stream: BinaryIO, part: int) -> int:
        """Go to the part's first line, and return how many bytes of its range are left."""
        start, end = (self.file.size * edge // self.parts for edge in (part, part + 1))
        if start:
            stream.seek(start - 1)
            stream.readline(end - start + 1)
        return end - stream.tell()

    def read(self, part: int) -> Reading:
        with self.file.open_bytes() as (stream, _):
            if os.fstat(stream.fileno()).st_size != self.size:
                raise UserError(f"{self.name} changed during the run. Restore it, and start the same command again.")
            block = stream.read(self.seek(stream, part))
            rest = rest_of_line(stream) if block and not block.endswith(b"\n") else b""
        lines: list[Any] = [
            line.lstrip("\ufeff") for line in (block + (rest or b"")).decode(errors="surrogateescape").split("\n")
        ]
        if rest is None:
            lines[-1] = formats.too_long()
        for number, record in self.parse(iter(lines)):
            yield number, record, number / len(lines)

    def locate(self, part: int, number: int) -> str:
        with open(self.file.path, "rb") as stream:
            self.seek(stream, part)
            before = stream.tell()
            stream.seek(0)
            for start in range(0, before, 1 << 20):
                number += stream.read(min(1 << 20, before - start)).count(b"\n")
        return super().locate(part, number)


def rest_of_line(stream: BinaryIO) -> bytes | None:
    """None if the line is over the limit, which is found out without holding it."""
    start = stream.tell()
    while (chunk := stream.readline(1 << 20)) and not chunk.endswith(b"\n"):
        if stream.tell() - start > formats.MAX_RECORD_BYTES:
            return None
    length = stream.tell() - start
    stream.seek(start)
    return stream.read(length)


class ParquetFile(FileSource):
    """A part is a row group."""

    def __init__(self, file: DataFile, text_unit: str, columns: Sequence[str]) -> None:
        super().__init__(file, text_unit, columns)
        with self.open() as table:
            self.parts = table.num_row_groups

    def open(self) -> Any:
        import pyarrow.parquet  # slow to import, and rarely needed

        try:
            return pyarrow.parquet.ParquetFile(self.file.path, buffer_size=1 << 20, pre_buffer=False)
        except (OSError, ValueError) as error:
            raise UserError(f"{self.name} is not a whole Parquet file; is it cut off or compressed? {error}") from None

    def read(self, part: int) -> Reading:
        with self.open() as table:
            wanted = {column.casefold() for column in self.columns}
            columns = [name for name in table.schema_arrow.names if name.strip().casefold() in wanted]
            before = sum(table.metadata.row_group(group).num_rows for group in range(part))
            rows = table.metadata.row_group(part).num_rows
            # With no match all columns are read, so that the error can list them.
            batches = table.iter_batches(256, [part], columns or None)
            try:
                for number, record in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                    yield before + number, record, number / rows
            except (OSError, ValueError) as error:
                raise UserError(f"{self.name} is damaged in row group {part}: {error}") from None

    def locate(self, part: int, number: int) -> str:
        return f"{self.name}, row {number}"


def open_file(path: Path, text_unit: str, columns: Sequence[str]) -> Source:
    file = inspect_file(path)
    by_line = file.format == "jsonl" or (file.format == "text" and text_unit == "line")
    kind = ParquetFile if file.format == "parquet" else LineFile if by_line and file.has_plain_lines else FileSource
    return kind(file, text_unit, columns)


class InMemory(Source):
    """Texts or records from the settings, or from a Python caller."""

    RECORDS_PER_PART = 64

    def __init__(self, records: Sequence[Any], name: str = "inline") -> None:
        self.records, self.name = records, name
        self.parts = -(-len(records) // self.RECORDS_PER_PART)
        self.size = sum(len(str(record)) for record in records)

    def read(self, part: int) -> Reading:
        start = part * self.RECORDS_PER_PART
        records = self.records[start : start + self.RECORDS_PER_PART]
        for number, record in enumerate(records, 1):
            yield start + number, record, number / len(records)

    def fingerprint(self, budget: int) -> bytes:
        digest = hashlib.sha256()
        for record in self.records:
            digest.update(ascii(record).encode())
        return digest.digest()


def standard_library() -> Source:
    """The demo's corpus: this Python's own help topics and source files, without tests and generated tables."""
    from pydoc_data.topics import topics

    root = Path(sysconfig.get_path("stdlib"))
    left_out = {"test", "tests", "idle_test", "site-packages", "dist-packages", "encodings", "pydoc_data"}
    texts = [topics[name] for name in sorted(topics)]
    for folder, folders, files in os.walk(root):
        folders[:] = sorted(set(folders) - left_out)
        sources = (Path(folder, name) for name in sorted(files) if name.endswith(".py") and name[0] != "_")
        texts += [path.read_text("utf-8", errors="replace") for path in sources]
    # Passages the length of web pages, so that one step sees many files.
    passages = [passage for text in texts for passage in cut_at_blank_lines(text, 3000)]
    return InMemory(passages, "stdlib:")


def cut_at_blank_lines(text: str, length: int) -> Iterator[str]:
    start = 0
    while (end := text.find("\n\n", start + length)) > 0:
        yield text[start:end]
        start = end + 2
    yield text[start:]
