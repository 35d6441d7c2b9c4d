"""Text formats to records. Each reader yields (line number, record), and a `BadRecord` in place of a broken one."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, TextIO

import orjson

from config import UserError

MAX_RECORD_BYTES = 80_000_000
SURROGATE = re.compile("[\ud800-\udfff]")
UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")

Records = Iterator[tuple[int, Any]]


class BadRecord(Exception):
    """Why a record cannot be used. Whoever knows the file and the line reports it."""


def too_long() -> BadRecord:
    return BadRecord(f"the record is over the limit of {MAX_RECORD_BYTES // 1_000_000} MB; split it up")


def check_encoding(text: str) -> str | BadRecord:
    if not text.isascii() and (byte := UNDECODED_BYTE.search(text)):
        return BadRecord(
            f"byte {ord(byte[0]) - 0xDC00:#x} is not UTF-8. The file seems to be in a legacy encoding, "
            "such as Windows-1252 or Latin-1; convert it to UTF-8"
        )
    return text


def bounded_lines(stream: TextIO) -> Iterator[str | BadRecord]:
    """Lines with their endings and without BOMs, which joined files also have in the middle."""
    while line := stream.readline(MAX_RECORD_BYTES):
        if len(line) < MAX_RECORD_BYTES or line.endswith("\n"):
            yield line.lstrip("\ufeff")
            continue
        yield too_long()
        while line and not line.endswith("\n"):
            line = stream.readline(1 << 20)


def json_lines(lines: Iterable[str | BadRecord]) -> Records:
    for number, line in enumerate(lines, 1):
        if isinstance(line, BadRecord):
            yield number, line
        elif line and not line.isspace():
            record = parse_json(line)
            yield number, BadRecord("expected a JSON object, not a string") if isinstance(record, str) else record


def parse_json(line: str) -> Any:
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError:
        if isinstance(problem := check_encoding(line), BadRecord):
            return problem
    try:
        return json.loads(line)  # slower, but it takes NaN and half an emoji
    except json.JSONDecodeError as error:
        is_cut = error.msg.startswith("Unterminated") or error.pos >= len(line.rstrip())
        cause = (
            "the line is cut off" if is_cut else "two values on one line" if error.msg == "Extra data" else error.msg
        )
        return BadRecord(f"broken JSON at column {error.colno}: {cause}. The line begins {line[:30]!r}")
    except (ValueError, RecursionError) as error:
        return BadRecord(f"unreadable JSON: {error}")


def json_values(stream: TextIO, name: str) -> Records:
    """The elements of an array, or a series of objects, holding one in memory at a time."""
    decoder, buffer, at, line, in_array = json.JSONDecoder(), "", 0, 1, False

    def read_more() -> bool:
        nonlocal buffer, at
        if len(buffer) - at >= MAX_RECORD_BYTES:
            raise UserError(f"{name}, line {line}: {too_long()}.")
        more = stream.read(min(max(len(buffer) - at, 1 << 16), MAX_RECORD_BYTES // 4))
        buffer, at = buffer[at:] + more, 0
        return bool(more)

    while at < len(buffer) or read_more():
        end = BETWEEN_VALUES.match(buffer, at).end()  # type: ignore[union-attr]
        if end == at and buffer[at] == ("]" if in_array else "["):
            in_array, end = not in_array, at + 1
        elif end == at:
            try:
                value, end = decoder.raw_decode(buffer, at)
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(buffer) - 16
                error_line = line + buffer.count("\n", at, error.pos)
                if may_go_on and read_more():
                    continue
                problem = "the file is cut off" if may_go_on else f"broken JSON: {error.msg}"
                raise UserError(f"{name}, line {error_line}: {problem}.") from None
            checked = check_encoding(buffer[at:end])
            yield line, checked if isinstance(checked, BadRecord) else value
        line += buffer.count("\n", at, end)
        at = end
    if in_array:
        raise UserError(f"{name}, line {line}: the file is cut off before the array's closing bracket.")


def text_lines(lines: Iterable[str | BadRecord]) -> Records:
    for number, line in enumerate(lines, 1):
        if isinstance(line, BadRecord):
            yield number, line
        elif line.strip():
            yield number, check_encoding(line.rstrip("\r\n"))


def text_blocks(lines: Iterable[str | BadRecord], by_paragraph: bool) -> Records:
    """Paragraphs, which blank lines separate, or else the whole file. Final line endings are dropped."""
    block: list[str] = []
    first, length = 1, 0
    problem: tuple[int, BadRecord] | None = None
    for number, line in enumerate(chain(lines, [""]), 1):
        if line == "" or (by_paragraph and isinstance(line, str) and line.isspace()):
            if block and not problem:
                yield first, "".join(block).rstrip("\n")
            block, first, length, problem = [], number + 1, 0, None
        elif not problem:
            checked = check_encoding(line) if isinstance(line, str) else line
            if isinstance(checked, str) and (length := length + len(checked)) <= MAX_RECORD_BYTES:
                block.append(checked)
                continue
            oversized = BadRecord(f"{too_long()}, or set data.text_unit to paragraph or line")
            problem = (number, checked) if isinstance(checked, BadRecord) else (first, oversized)
            yield problem


def table_rows(lines: Iterator[str | BadRecord], name: str, wanted: Sequence[str], delimiters: str) -> Records:
    """CSV or TSV rows. The header is the first line that names a `wanted` column, so titles may come before it."""

    def checked_lines() -> Iterator[str]:
        for number, line in enumerate(lines, 1):
            if isinstance(line, BadRecord):
                raise UserError(f"{name}, line {number}: {line}.")
            yield line

    csv.field_size_limit(MAX_RECORD_BYTES)
    rest = checked_lines()
    top = list(islice(rest, 30))
    if not any(line.strip() for line in top):
        return
    start, delimiter, header = find_header(top, name, wanted, delimiters)
    reader = csv.reader(chain(top[start:], rest), delimiter=delimiter, strict=True)
    while True:
        number = start + reader.line_num + 1
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield number, BadRecord(f"broken quoting ({error}); quote the field, and double the quotes inside it")
            continue
        if not "".join(row).strip() or [cell.strip() for cell in row] == header:  # joined files repeat the header
            continue
        if any(row[len(header) :]):
            yield (
                number,
                BadRecord(f"{len(row)} fields under {len(header)} columns; quote text that holds {delimiter!r}"),
            )
        else:
            checked = check_encoding("".join(row))
            yield number, checked if isinstance(checked, BadRecord) else dict(zip(header, row, strict=False))


def find_header(top: list[str], name: str, wanted: Sequence[str], delimiters: str) -> tuple[int, str, list[str]]:
    """The number of lines up to and including the header, the delimiter, and the column names."""
    keys = {key.casefold() for key in wanted}
    for number, line in enumerate(top, 1):
        for delimiter in delimiters:
            header = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter), [])]
            if keys & {cell.casefold() for cell in header}:
                return number, delimiter, header
    first = next(line for line in top if line.strip()).strip()[:200]
    raise UserError(f"{name} has no column {wanted[0]!r}. Its first line is {first!r}. Set data.text_key.")
