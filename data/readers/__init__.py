"""The file formats. A file's ending decides which one reads it."""

import math
import re
from pathlib import Path

from config import UserError
from data.readers import file as files
from data.readers.file import File, ending_of
from data.readers.json_records import read_json_lines, read_json_values
from data.readers.table import find_header, read_table
from data.readers.text import TextFile
from data.sources import ReadOptions, Source

# A new format is one generator function, and its entry here.
READERS = {
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".json": read_json_lines,
    ".csv": read_table,
    ".tsv": read_table,
}
COLUMNAR_ENDINGS = (".parquet", ".arrow", ".feather")
JSON_START = re.compile(r'(\[\s*)?\{\s*"[^"\n]*"\s*:|\[\s*"[^"\n]*"\s*,\s*"')  # and not `[Verse]` or `["Go," she said]`
MISTAKES = {
    r"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull` in its repository",
    r"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    r"(?s).{257}ustar": "a tar archive. Unpack it, and name the folder",
}


def open_file(path: Path, options: ReadOptions) -> Source:
    """Open a file with the reader for its format. Any ending that has none means plain text."""
    file = File(path, options)
    ending = ending_of(path)
    for pattern, mistake in MISTAKES.items():
        if re.match(pattern, file.head):
            raise UserError(f"{path} is {mistake}.")
    if ending in (*READERS, *COLUMNAR_ENDINGS, ".txt") and re.match(r"(?i)<!doctype html|<html", file.head):
        raise UserError(f"{path} is an HTML page, probably an error page. Download the data again.")
    if ending in COLUMNAR_ENDINGS:
        from data.readers.columnar import ColumnarFile

        return ColumnarFile(path, options)
    if ending == ".bin":
        from data.token_files import TokenFile

        return TokenFile(path, options)
    file.reader = READERS.get(ending)
    if ending in (".txt", ""):  # which say nothing about the content
        if JSON_START.match(file.head):
            file.reader = read_json_lines
        elif len(find_header(file.head.splitlines()[:1], options)[2]) > 1:
            file.reader = read_table
    if file.reader is read_json_lines and re.match(r"\{\s*\n|\[(?!.*\]\s*\n\s*\{)", file.head):
        file.reader = read_json_values
    if file.reader is read_json_lines and file.can_seek:
        file.parts = math.ceil(file.stored_size / files.PART_BYTES)
    if file.reader:
        return file
    if file.is_binary and ending not in (".txt", ".md"):
        raise UserError(f"{path} is a binary file of an unknown kind. Token files end in .bin.")
    return TextFile(path, options)
