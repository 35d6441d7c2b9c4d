"""A local file as text, whatever its compression and encoding."""

import hashlib
import io
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from xopen import xopen

from config import UserError
from data.records import BadRecord
from data.sources import EXPANSION, PartRecords, ReadOptions, Source

Records = Iterator[tuple[int, Any]]  # a line number, and a string, a dictionary or a `BadRecord`

PART_BYTES = 256 * 1024
MAX_RECORD_BYTES = 80_000_000
MAX_BLANK_BYTES = 4_000_000
HEAD_BYTES = 4096
COMPRESSED_START = re.compile(rb"\x1f\x8b|BZh\d1AY&SY|\xfd7zXZ|\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18")
UNDECODED_BYTE = re.compile("[\udc80-\udcff]")  # what a byte that is not UTF-8 reads as


def ending_of(path: Path) -> str:
    """Return the ending that names a file's format: `.jsonl` for `a.JSONL.gz`."""
    return os.path.splitext(re.sub(r"\.(gz|zstd?|bz2|xz)$", "", path.name.lower()))[1]


def encoding_error(text: str) -> BadRecord | None:
    """Return an error if the text holds a byte that was not UTF-8."""
    byte = None if text.isascii() else UNDECODED_BYTE.search(text)
    return byte and BadRecord(f"byte {ord(byte[0]) - 0xDC00:#x} is in a legacy encoding. Convert the file to UTF-8")


def too_long() -> BadRecord:
    """Make the error for a record that is over the limit."""
    return BadRecord(f"the record is over the limit of {MAX_RECORD_BYTES // 10**6} MB")


class Unpacked(io.RawIOBase):
    """The content of a compressed file."""

    def __init__(self, file: io.BufferedReader) -> None:
        self.name = file.name
        is_pzstd = file.peek().startswith(b"\x50\x2a\x4d\x18")  # the one signature that xopen does not know
        self.content: Any = xopen(file, "rb", threads=0, format="zst" if is_pzstd else None)
        self.blank_bytes = 0  # read so far, less the other bytes

    def readable(self) -> bool:
        """Say that it can be read."""
        return True

    def readinto(self, buffer: Any) -> int:
        """Unpack some more. A small archive can hold so much white space that reading it would never end."""
        try:
            data = self.content.read1(len(buffer))
        except Exception as error:  # each decompressor has error classes of its own
            raise UserError(f"{self.name} is a damaged or cut-off archive: {error}") from None
        self.blank_bytes += -len(data) if data.strip(b" \t\r\n\0,") else len(data)
        if self.blank_bytes > MAX_BLANK_BYTES:
            raise UserError(f"{self.name} unpacks to over {MAX_BLANK_BYTES // 10**6} MB of blank lines, the limit.")
        buffer[: len(data)] = data
        return len(data)


class File(Source):
    """A file that `reader` parses. If it has several parts, each is the lines that begin in a range of bytes."""

    reader: Any = None  # a function from the text and the options to `Records`
    version: tuple[int, int, int]

    def __init__(self, path: Path, options: ReadOptions) -> None:
        if not path.is_file():
            raise UserError(f"{path} is not a regular file, which can be read twice.")
        self.path = path
        self.name = str(path)
        self.options = options
        status = path.stat()
        self.stored_size = status.st_size
        self.identity = (status.st_dev, status.st_ino)
        self.version = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        self._lines_before = [0]  # by part
        with open(path, "rb") as file:
            # A token file's first id may look like any signature.
            self.is_compressed = bool(COMPRESSED_START.match(file.peek())) and path.suffix.lower() != ".bin"
            head = (io.BufferedReader(Unpacked(file)) if self.is_compressed else file).read(HEAD_BYTES)
        self.size = self.stored_size * (EXPANSION if self.is_compressed else 1)
        self.encoding = json.detect_encoding(head).removesuffix("-sig")  # the readers drop BOMs, wherever they are
        has_only_carriage_returns = b"\r" in head[:-1] and b"\n" not in head
        self.can_seek = not self.is_compressed and self.encoding == "utf-8" and not has_only_carriage_returns
        text = head.decode(self.encoding, "replace").lstrip("\ufeff \t\r\n")
        self.is_binary = bool(re.search(r"[\x00-\x06]|^%PDF", text))
        self.head = text[:300]

    def read_bytes(self, file: BinaryIO, part: int) -> bytes:
        """Return the lines that begin in a part's range of bytes."""
        start = self.stored_size * part // self.parts
        end = self.stored_size * (part + 1) // self.parts
        if start:
            file.seek(start - 1)
            file.readline(end - start + 1)
        data = file.read(end - file.tell())
        return data + file.readline(MAX_RECORD_BYTES) if data and not data.endswith(b"\n") else data

    def read(self, part: int) -> PartRecords:
        """Yield the records of a part, numbered from its first line."""
        errors = "surrogateescape" if self.encoding == "utf-8" else "surrogatepass"
        try:
            with open(self.path, "rb") as file:
                content: Any = io.BytesIO(self.read_bytes(file, part)) if self.parts > 1 else file
                if self.is_compressed:
                    content = io.BufferedReader(Unpacked(file))
                stream = io.TextIOWrapper(content, self.encoding, errors)
                for number, record in self.reader(stream, self.options):
                    yield number, record, file.tell() / self.stored_size if self.parts == 1 else 0
        except (OSError, UnicodeDecodeError) as error:
            raise UserError(f"Cannot read {self.name}: {error}") from None
        except BadRecord as problem:  # one that a reader cannot pass over
            raise UserError(f"{self.name}, {problem}.") from None

    def locate(self, part: int, number: int) -> str:
        """Name the file, and the line counted from its start."""
        for earlier in range(len(self._lines_before) - 1, part):
            with open(self.path, "rb") as file:
                self._lines_before.append(self._lines_before[-1] + self.read_bytes(file, earlier).count(b"\n"))
        return f"{self.name}, line {self._lines_before[part] + number}"

    def digest(self, budget: int) -> bytes:
        """Return a hash of the size and of evenly spaced blocks."""
        content = [str(self.stored_size).encode()]
        with open(self.path, "rb", buffering=0) as file:
            if self.stored_size <= max(budget, 2 * HEAD_BYTES):
                content.append(file.read())
            else:
                gaps = max(budget // HEAD_BYTES, 1)
                for block in range(gaps + 1):
                    file.seek((self.stored_size - HEAD_BYTES) * block // gaps)
                    content.append(file.read(HEAD_BYTES))
        return hashlib.sha256(b"".join(content)).digest()

    def check_unchanged(self) -> None:
        """Refuse a file that has been written to."""
        status = self.path.stat() if self.path.exists() else None
        if not status or (status.st_size, status.st_mtime_ns) != self.version[:2]:
            raise UserError(f"{self.name} changed during the run. Restore it, and start again.")
