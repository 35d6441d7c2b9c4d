"""CSV and TSV tables. A record is a row, as a dictionary by column name."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import TextIO

from config import UserError, notice
from data.readers.lines import MAX_RECORD_BYTES, bounded_lines, check_encoding
from data.readers.source import BadRecord, Records, SequentialFile

MAX_TITLE_LINES = 30
NO_DELIMITER = "\uffff"  # no text has it. With one column, a comma can only be part of the text.


class Table(SequentialFile):
    """The header is the first line that names a wanted column, so titles may come before it."""

    keeps_one_column_whole = True
    skips_padding = True  # spaces after each delimiter, and a Markdown fence around the table
    reported_quote = False

    def parse(self, stream: TextIO) -> Records:
        """The rows below the header."""
        csv.field_size_limit(MAX_RECORD_BYTES)
        lines = self._lines(stream)
        top = list(islice(lines, MAX_TITLE_LINES))
        if not any(line.strip() for line in top):
            return
        header_line, delimiter, header = self._find_header(top)
        if len(header) == 1 and self.keeps_one_column_whole:
            delimiter = NO_DELIMITER
        is_padded = self.skips_padding and f"{delimiter} " in top[header_line - 1]
        is_fenced = self.skips_padding and top[0].startswith("```")
        below = chain(top[header_line:], lines)
        reader = csv.reader(below, delimiter=delimiter, skipinitialspace=is_padded, strict=True)
        while True:
            number = header_line + reader.line_num + 1
            try:
                row = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                cause = str(error).replace(f"'{NO_DELIMITER}'", "the line's end")
                yield number, BadRecord(f"broken quoting ({cause}). Quote the field, and double the quotes inside it")
                continue
            is_header = [cell.strip() for cell in row] == header  # concatenated files repeat it
            if is_header or not "".join(row).strip() or (is_fenced and row == ["```"]):
                continue
            if any(row[len(header) :]):
                problem = f"{len(row)} fields are under {len(header)} columns. Quote any text that holds {delimiter!r}"
                yield number, BadRecord(problem)
                continue
            if header_line + reader.line_num > number:
                self._warn_about_swallowed_rows(row, delimiter, len(header), number)
            checked = check_encoding("".join(row))
            yield number, checked if isinstance(checked, BadRecord) else dict(zip(header, row, strict=False))

    def _warn_about_swallowed_rows(self, row: list[str], delimiter: str, columns: int, number: int) -> None:
        """A quote that opens a field by accident runs on to the next one, and the rows between become its text."""
        if self.reported_quote or columns == 1:
            return
        further_lines = [line for line in delimiter.join(row).split("\n")[1:] if line]
        between_fields = re.compile(rf"{re.escape(delimiter)}(?! )")  # prose has a space after its commas
        if further_lines and all(len(between_fields.findall(line)) >= columns - 1 for line in further_lines):
            self.reported_quote = True
            notice(
                f"{self.name}, line {number}: a quoted field runs on over {len(further_lines)} more lines that look "
                "like rows, so they are read as part of its text. If the quote is part of the text, put quotes "
                "around the field and double the quote."
            )

    def _lines(self, stream: TextIO) -> Iterator[str]:
        for number, line in enumerate(bounded_lines(stream), 1):
            if isinstance(line, BadRecord):
                raise UserError(f"{self.name}, line {number}: {line}.")
            yield line

    def _find_header(self, top: list[str]) -> tuple[int, str, list[str]]:
        """The header's line number, the delimiter, and the column names."""
        wanted = {column.casefold() for column in self.options.columns}
        delimiters = "\t,;|" if self.file.ending == ".tsv" else ",;\t|"
        for number, line in enumerate(top, 1):
            for delimiter in delimiters:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=self.skips_padding), [])
                header = [cell.strip() for cell in cells]
                if wanted & {cell.casefold() for cell in header}:
                    return number, delimiter, header
        first = next(line for line in top if line.strip()).strip()[:200]
        raise UserError(
            f"{self.name} has no column {self.options.columns[0]!r}. Its first line is {first!r}. Set data.text_key."
        )
