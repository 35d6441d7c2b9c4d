"""CSV and TSV tables. A record is a row, as a dictionary by column name."""

import csv
from itertools import chain, islice
from typing import TextIO

from data.readers import file
from data.readers.file import Records, encoding_error
from data.records import BadRecord
from data.sources import ReadOptions

MAX_TITLE_LINES = 30
NO_DELIMITER = "\uffff"  # no text has it. With one column, a comma can only be part of the text.
QUOTE_IT = "Quote a field that holds the delimiter or a line break, and double the quotes in it"


def find_header(lines: list[str], options: ReadOptions) -> tuple[int, str, list[str]]:
    """Return the number, the delimiter and the names of the first line that names a wanted column, if any does."""
    wanted = {column.casefold() for column in options.columns or [options.text_key]}
    for number, line in enumerate(lines, 1):
        for delimiter in "\t,;|":
            cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])
            header = [cell.strip() for cell in cells]
            if wanted & {cell.casefold() for cell in header}:
                return number, delimiter if len(header) > 1 else NO_DELIMITER, header
    return 0, NO_DELIMITER, []


def read_table(stream: TextIO, options: ReadOptions) -> Records:
    """Yield the rows below the header, above which there may be a title."""
    csv.field_size_limit(file.MAX_RECORD_BYTES)
    lines = (line.lstrip("\ufeff") for line in iter(lambda: stream.readline(2 * file.MAX_RECORD_BYTES), ""))
    top = list(islice(lines, MAX_TITLE_LINES))
    header_line, delimiter, header = find_header(top, options)
    if not header and "".join(top).strip():
        column = (options.columns or [options.text_key])[0]
        setting = "data.question_key" if options.columns else "data.text_key"
        raise BadRecord(f"line 1: there is no column {column!r} in {''.join(top).strip()[:80]!r}. Set {setting}")
    is_padded = bool(header) and f"{delimiter} " in top[header_line - 1]
    reader = csv.reader(chain(top[header_line:], lines), delimiter=delimiter, skipinitialspace=is_padded, strict=True)
    while True:
        number = header_line + reader.line_num + 1
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield number, BadRecord(f"the quoting is broken, or a field too long ({error}). {QUOTE_IT}")
            continue
        cells = [cell.strip() for cell in row]
        if not any(cells) or cells in (header, ["```"]):  # concatenated files repeat the header
            continue
        if any(cells[len(header) :]) or any(header[len(row) :]):
            yield number, BadRecord(f"{len(row)} fields are under {len(header)} columns. {QUOTE_IT}")
        elif _swallows_rows(row, delimiter):
            yield number, BadRecord(f"a quote runs on over lines that look like rows. {QUOTE_IT}")
        else:
            yield number, encoding_error("".join(row)) or dict(zip(header, row, strict=False))


def _swallows_rows(row: list[str], delimiter: str) -> bool:
    """Say whether a stray quote has opened a field, all of whose lines have an id or a label as the row does."""
    if len(row) == 1 or "\n" not in "".join(row):
        return False
    edge = -1 if "\n" in row[0] else 0
    lines = [line.split(delimiter) for line in delimiter.join(row).split("\n") if line]
    kinds = {(cells[edge].isdigit(), " " in cells[edge]) for cells in lines}
    looks_like_rows = len(lines) > 1 and all(len(cells) >= len(row) for cells in lines)
    return looks_like_rows and kinds == {(row[edge].isdigit(), False)}
