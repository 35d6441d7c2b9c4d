"""JSON: an object on each line, an array, or a series of objects over several lines each."""

import json
import re
from typing import Any, TextIO

import orjson

from data.readers import file
from data.readers.file import Records, encoding_error, too_long
from data.records import BadRecord
from data.sources import ReadOptions

BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
TOO_DEEP = "the JSON is nested too deeply. The limit is about 1,000 levels"


def read_json_lines(stream: TextIO, options: ReadOptions) -> Records:
    """Yield the object on each line."""
    for number, line in enumerate(iter(lambda: stream.readline(file.MAX_RECORD_BYTES), ""), 1):
        if len(line) == file.MAX_RECORD_BYTES:
            yield number, too_long()
            while line and not line.endswith("\n"):
                line = stream.readline(file.PART_BYTES)
        elif line.strip("\ufeff \t\n"):
            yield number, _parse_line(line.lstrip("\ufeff"))  # concatenated files have BOMs in the middle


def _parse_line(line: str) -> Any:
    try:
        record = orjson.loads(line)
    except orjson.JSONDecodeError:
        try:
            record = encoding_error(line) or json.loads(line)  # slower, but it takes NaN and lone surrogates
        except RecursionError:
            return BadRecord(TOO_DEEP)
        except ValueError as error:
            hint = "A line must be one whole object, with no trailing comma, comment or Markdown fence"
            return BadRecord(f"broken JSON in {line[:30]!r}: {getattr(error, 'msg', error)}. {hint}")
    return BadRecord("expected a JSON object, not a string") if isinstance(record, str) else record


def read_json_values(stream: TextIO, options: ReadOptions) -> Records:
    """Yield the elements of an array, or a series of objects, with one of them in memory at a time."""
    decoder = json.JSONDecoder()
    buffer = ""
    start = 0  # of what is not parsed yet
    line = 1
    in_array = False
    while True:
        end = BETWEEN_VALUES.match(buffer, start).end()  # type: ignore[union-attr]
        if end == start and buffer.startswith("]" if in_array else "[", start):
            in_array = not in_array
            end += 1
        elif end == start:
            try:
                value, end = decoder.raw_decode(buffer, start)
            except RecursionError:
                raise BadRecord(f"line {line}: {TOO_DEEP}") from None
            except json.JSONDecodeError as error:  # the rest of the value may not have been read yet
                error_line = line + buffer.count("\n", start, error.pos)
                problem = f"line {error_line}: the JSON is broken or cut off ({error.msg})"
                buffer = buffer[start:]
                if len(buffer) >= file.MAX_RECORD_BYTES:
                    raise BadRecord(f"{problem}, or {too_long()}") from None
                more = stream.read(max(len(buffer), 2**16))  # doubling keeps the repeated parsing linear
                if not more and (buffer or in_array):
                    raise BadRecord(problem) from None
                if not more:
                    return
                buffer += more
                start = 0
                continue
            yield line, encoding_error(buffer[start:end]) or value
        line += buffer.count("\n", start, end)
        start = end
