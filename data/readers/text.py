"""Plain text and source code. A document is the file, a paragraph, a line, or what lies between two separators."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TextIO

from data.readers import file as files
from data.readers.file import UNDECODED_BYTE, File, encoding_error, ending_of
from data.sources import PartRecords, ReadOptions

PROSE_ENDINGS = (".txt", ".text", ".raw", "")  # in other files, END_OF_TEXT is only being written about
END_OF_TEXT = r"<\|endoftext\|>|<\|end_of_text\|>"
LONGEST_WHOLE = 2**20  # a longer text is cut into pieces the size of a part, so that it can be shuffled


class TextFile(File):
    """A text file, whose parts begin at the first document break in their byte range."""

    def __init__(self, path: Path, options: ReadOptions, knows_end_of_text: bool = True) -> None:
        super().__init__(path, options)
        breaks = {"file": [], "line": [r"\n"], "paragraph": [r"\n\s*\n"]}[options.text_unit]
        if options.separator:
            breaks = [r"\r?\n".join(map(re.escape, options.separator.split("\n")))]
        self.is_divided = bool(breaks)
        if knows_end_of_text and not options.separator and ending_of(path) in PROSE_ENDINGS:
            breaks.append(END_OF_TEXT)
        self.breaks = "|".join(breaks) or r"\A(?!)"  # the pattern between two documents
        if self.can_seek and self.stored_size > LONGEST_WHOLE:
            with open(path, "rb") as file:
                self.is_divided |= bool(re.search(self.breaks.encode(), file.read(LONGEST_WHOLE)))
        if self.can_seek and (self.is_divided or self.stored_size > LONGEST_WHOLE):
            self.parts = math.ceil(self.stored_size / files.PART_BYTES)

    def digest(self, budget: int) -> bytes:
        """Return a hash of the file and of how it is divided."""
        return super().digest(budget) + repr(self.options.separator or [self.options.text_unit]).encode()

    def read_bytes(self, file: BinaryIO, part: int) -> bytes:
        """Return the whole documents of a part."""
        end = self._start_of(file, part + 1)
        return file.read(end - file.seek(self._start_of(file, part)))

    def _start_of(self, file: BinaryIO, part: int) -> int:
        """Find a part's first byte. Both neighbours find the same, without an index."""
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

    def read(self, part: int) -> PartRecords:
        """Yield the documents of a part."""
        line = 1
        with self.open(part) as (stream, file):
            for text in self._stretches(stream, is_end=part == self.parts - 1):
                fraction = file.tell() / max(1, self.stored_size) if self.parts == 1 else 0
                pieces = re.split(f"({self.breaks})", text)  # document, break, document, ...
                for index, piece in enumerate(pieces):
                    if index % 2 == 0 and piece.strip():
                        start, end = _without_blank_lines(piece) if self.is_divided or pieces[1:2] else (0, len(piece))
                        bad_byte = UNDECODED_BYTE.search(piece)
                        number = line + piece.count("\n", 0, bad_byte.start() if bad_byte else start)
                        yield number, encoding_error(piece) if bad_byte else piece[start:end], fraction
                    line += piece.count("\n")

    def _stretches(self, stream: TextIO, is_end: bool) -> Iterator[str]:
        """Cut a file that cannot seek at its breaks, or else inside a document that is too long."""
        pending = ""
        while chunk := stream.read(files.PART_BYTES):
            pending = (pending + chunk).lstrip("\ufeff").replace("\n\ufeff", "\n")
            if self.parts == 1 and len(pending) > LONGEST_WHOLE:
                end = max((match.start() for match in re.finditer(self.breaks, pending)), default=0)
                end = end or files.PART_BYTES + _place_to_cut(pending[files.PART_BYTES :][:4096])
                yield pending[:end]
                pending = pending[end:]
        yield pending.rstrip("\n") if is_end and not self.is_divided else pending


def _place_to_cut(text: str) -> int:
    """Return a place after a paragraph if possible, or else after a line, or before a word, or 0."""
    matches = (re.search(pattern, text) for pattern in (r"\n\r?\n", r"\n", r"(?= )"))
    return next((match.end() for match in matches if match), 0)


def _without_blank_lines(text: str) -> tuple[int, int]:
    """Return the range of `text` that is left without the blank lines at its start and its end."""
    start = text.rfind("\n", 0, len(text) - len(text.lstrip())) + 1
    end = text.find("\n", len(text.rstrip()))
    return start, len(text) if end < 0 else end
