"""Plain text and source code. A document is the file, a paragraph, a line, or what lies between two separators."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TextIO

from data.readers import file as files
from data.readers.file import UNDECODED_BYTE, File, Records, encoding_error, ending_of
from data.sources import ReadOptions

PROSE_ENDINGS = (".txt", ".text", ".raw", "")  # only in these does <|endoftext|> separate documents
LONGEST_WHOLE = 2**20  # a longer text is cut into pieces the size of a part, so that it can be shuffled


class TextFile(File):
    """A text file, whose parts begin at the first document break in their range of bytes."""

    def __init__(self, path: Path, options: ReadOptions, knows_end_of_text: bool = True) -> None:
        super().__init__(path, options)
        breaks = {"file": [], "line": [r"\n"], "paragraph": [r"\n\s*\n"]}[options.text_unit]
        if options.separator:
            breaks = [r"\r?\n".join(map(re.escape, options.separator.split("\n")))]
        self.is_divided = bool(breaks)
        if knows_end_of_text and not options.separator and ending_of(path) in PROSE_ENDINGS:
            breaks.append(r"<\|endoftext\|>|<\|end_of_text\|>")
        self.breaks = "|".join(breaks) or r"\A(?!)"  # the pattern between two documents
        if self.can_seek and (self.is_divided or self.stored_size > LONGEST_WHOLE):
            self.parts = math.ceil(self.stored_size / files.PART_BYTES)
            with open(path, "rb") as file:
                self.is_divided = self.is_divided or bool(re.search(self.breaks.encode(), file.read(LONGEST_WHOLE)))

    def digest(self, budget: int) -> bytes:
        """Return a hash of the file and of how it is divided."""
        return super().digest(budget) + repr(self.options.separator or [self.options.text_unit]).encode()

    def read_bytes(self, file: BinaryIO, part: int) -> bytes:
        """Return the whole documents of a part."""
        start = self._start_of(file, part)
        end = self._start_of(file, part + 1)
        file.seek(start)
        data = file.read(end - start)
        return data.rstrip(b"\r\n") if end == self.stored_size and not self.is_divided else data

    def _start_of(self, file: BinaryIO, part: int) -> int:
        offset = self.stored_size * part // self.parts
        if part in (0, self.parts):
            return offset
        if self.is_divided:
            start = file.seek(max(0, offset - 2 * len(self.breaks)))  # `offset` may be inside a separator
            match = re.search(self.breaks.encode(), file.read(LONGEST_WHOLE))
            if match or start + LONGEST_WHOLE >= self.stored_size:
                return start + match.start() if match else self.stored_size
        file.seek(offset)
        ahead = file.read(min(4096, self.stored_size // self.parts))
        in_character = len(ahead) - len(ahead.lstrip(bytes(range(0x80, 0xC0))))  # UTF-8's continuation bytes
        return offset + max(in_character, _place_to_cut(ahead.decode("latin-1")))

    def reader(self, stream: TextIO, options: ReadOptions) -> Records:
        """Yield the documents. Those between breaks lose the blank lines at their ends."""
        line = 1
        for text in self._stretches(stream):
            pieces = re.split(f"({self.breaks})", text)  # document, break, document, ...
            for index, piece in enumerate(pieces):
                if index % 2 == 0 and piece.strip():
                    start, end = _without_blank_lines(piece) if self.is_divided or pieces[1:2] else (0, None)
                    bad_byte = UNDECODED_BYTE.search(piece)
                    number = line + piece.count("\n", 0, bad_byte.start() if bad_byte else start)
                    yield number, encoding_error(piece) if bad_byte else piece[start:end]
                line += piece.count("\n")

    def _stretches(self, stream: TextIO) -> Iterator[str]:
        """Cut a file that cannot seek at its breaks, or else inside a document that is too long."""
        pending = ""
        for chunk in iter(lambda: stream.read(files.PART_BYTES), ""):
            pending = (pending + chunk).lstrip("\ufeff").replace("\n\ufeff", "\n")
            if self.parts == 1 and len(pending) > LONGEST_WHOLE:
                end = max((match.start() for match in re.finditer(self.breaks, pending)), default=0)
                end = end or files.PART_BYTES + _place_to_cut(pending[files.PART_BYTES :][:4096])
                yield pending[:end]
                pending = pending[end:]
        yield pending.rstrip("\n") if self.parts == 1 and not self.is_divided else pending


def _place_to_cut(text: str) -> int:
    """Return a place after a paragraph if possible, or else after a line, or before a word."""
    matches = (re.search(pattern, text) for pattern in (r"\n\r?\n", r"\n", r"(?= )", ""))
    return next(match.end() for match in matches if match)


def _without_blank_lines(text: str) -> tuple[int, int | None]:
    start = text.rfind("\n", 0, len(text) - len(text.lstrip())) + 1
    end = text.find("\n", len(text.rstrip()))
    return start, None if end < 0 else end
