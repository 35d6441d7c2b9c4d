"""Finding data files, and opening them as text whatever their compression and encoding."""

import bz2
import codecs
import glob
import gzip
import hashlib
import io
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from config import UserError, notice

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

FORMATS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".parquet": "parquet",
    ".csv": "csv",
    ".tsv": "tsv",
    ".txt": "text",
    ".md": "text",
}
COMPRESSED_ENDING = re.compile(r"\.(gz|zst|zstd|bz2|xz)$")
DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": zstd.open,
    rb"BZh\d(1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.|$)|dataset_infos?\.json", re.IGNORECASE)
HEAD_BYTES = 4096


def ending_of(path: Path) -> str:
    return os.path.splitext(COMPRESSED_ENDING.sub("", path.name.lower()))[1]


def find_files(pattern: str) -> list[Path]:
    """The files that a path, a folder or a glob names, in an order that survives moving them."""
    pattern = os.path.expanduser(pattern)
    if os.path.exists(pattern):
        matches = [pattern]
    else:  # brackets are a character class if that finds anything, and else part of the name
        matches = glob.glob(pattern, recursive=True) or glob.glob(pattern.replace("[", "[[]"), recursive=True)
    files = {file for match in map(Path, matches) for file in (files_in(match) if match.is_dir() else [match])}
    if not files:
        problem = f"holds no data files ({', '.join(FORMATS)})" if matches else "does not exist"
        raise UserError(f"{pattern} {problem}. Relative paths start from {Path.cwd()}.")
    return sorted(files)


def files_in(folder: Path) -> list[Path]:
    found = (folder / name for name in glob.glob("**", root_dir=folder, recursive=True))  # leaves out hidden ones
    files: list[Path] = []
    others: list[Path] = []
    for path in filter(Path.is_file, found):
        (files if ending_of(path) in FORMATS and not ABOUT_THE_DATA.match(path.name) else others).append(path)
    if others:
        notice(f"{folder}: leaving out {len(others)} files that are not data, such as {min(others).name}.")
    return files


class CountingFile(io.FileIO):
    """Knows how far it has been read, without a system call."""

    position = 0

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer) or 0
        self.position += count
        return count


@dataclass
class DataFile:
    path: Path
    size: int
    format: str = ""  # jsonl, json, parquet, csv, tsv or text
    decompress: Callable[..., Any] | None = None
    encoding: str = "utf-8"
    has_plain_lines: bool = False  # so it can be cut at any byte

    @contextmanager
    def open_bytes(self) -> Iterator[tuple[Any, CountingFile]]:
        try:
            with CountingFile(self.path) as raw:
                stream = io.BufferedReader(raw)
                yield (self.decompress(stream) if self.decompress else stream), raw
        except EOFError:
            raise UserError(f"{self.path} is a cut-off archive. Download or copy it again.") from None
        except (OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            problem = "is a damaged archive" if self.decompress else "cannot be read"
            raise UserError(f"{self.path} {problem}: {error}") from None
        except UnicodeDecodeError as error:
            raise UserError(f"{self.path} is not valid {self.encoding}: {error.reason}. Is it cut off?") from None

    @contextmanager
    def open_text(self) -> Iterator[tuple[TextIO, CountingFile]]:
        """Every line ending reads as a line feed, and a byte that is not UTF-8 as a lone surrogate."""
        with self.open_bytes() as (stream, raw):
            errors = "surrogateescape" if self.encoding == "utf-8" else "surrogatepass"
            with io.TextIOWrapper(stream, self.encoding, errors) as text:
                yield text, raw

    def fingerprint(self, budget: int) -> bytes:
        """A hash of the size and of evenly spaced blocks, about `budget` bytes in all."""
        digest = hashlib.sha256(str(self.size).encode())
        with open(self.path, "rb", buffering=0) as file:
            if self.size <= max(budget, 2 * HEAD_BYTES):
                digest.update(file.read())
            else:
                gaps = max(budget // HEAD_BYTES, 1)
                for block in range(gaps + 1):
                    file.seek((self.size - HEAD_BYTES) * block // gaps)
                    digest.update(file.read(HEAD_BYTES))
        return digest.digest()


def inspect_file(path: Path) -> DataFile:
    """Work out what a file is from its first bytes, and from its name where those leave it open."""
    if not path.is_file():
        raise UserError(f"{path} is not a regular file. A pipe cannot be read twice: save its output to a file.")
    file = DataFile(path, path.stat().st_size)
    head = read_head(file)
    file.decompress = next((opener for magic, opener in DECOMPRESSORS.items() if re.match(magic, head)), None)
    if file.decompress:
        head = read_head(file)
    file.encoding = encoding_of(head)
    text = head.decode(file.encoding, errors="replace").lstrip("\ufeff \t\r\n")
    file.format = "parquet" if head.startswith(b"PAR1") else format_of(path, text)
    only_carriage_returns = b"\r" in head[:-1] and b"\n" not in head
    file.has_plain_lines = not file.decompress and file.encoding == "utf-8" and not only_carriage_returns
    return file


def read_head(file: DataFile) -> bytes:
    with file.open_bytes() as (stream, _):
        return stream.read(HEAD_BYTES)


def encoding_of(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if re.match(rb"([^\0]\0){4}", head):
        return "utf-16-le"
    return "utf-16-be" if re.match(rb"(\0[^\0]){4}", head) else "utf-8"


def format_of(path: Path, text: str) -> str:
    named = FORMATS.get(ending_of(path))
    if text.startswith("version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")
    if re.match(r"<!doctype html|<html", text, re.IGNORECASE) and ending_of(path) not in (".html", ".htm"):
        raise UserError(f"{path} is an HTML page, probably an error or a sign-in page. Download the data again.")
    if text.startswith("PK\x03\x04"):
        raise UserError(f"{path} is a zip archive or a spreadsheet. Unpack it, or save it as CSV.")
    if text[257:262] == "ustar":
        raise UserError(f"{path} is a tar archive. Unpack it, and name the folder.")
    if named == "json" or (named is None and text.startswith(("{", "["))):
        # An array, or objects that are printed over several lines, cannot be read line by line.
        is_array = text.startswith("[") and (ending_of(path) == ".json" or not re.match(r"\[.*\]\s*\n\s*\{", text))
        return "json" if is_array or re.match(r"\{\s*\n", text) else "jsonl"
    if named is None and "\0" in text:
        raise UserError(f"{path} is a binary file of an unknown kind. The known endings are {', '.join(FORMATS)}.")
    return named or "text"
