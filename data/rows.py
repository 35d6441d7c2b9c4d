"""Rows."""

from collections.abc import Iterator, Sequence
from typing import Any

from config import SourceConfig, UserError
from data.readers import BadRecord, ReadOptions, open_file
from data.readers.finding import find_files
from data.readers.hub import is_hub_path, open_hub


def read_rows(source: str | SourceConfig, columns: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Yield the location and the record of each row."""
    entry = SourceConfig(path=source) if isinstance(source, str) else source
    path, options = str(entry.path), ReadOptions("line", columns, all_columns=True)
    files = (
        open_hub(path, entry, options, {}) if is_hub_path(path) else [open_file(f, options) for f in find_files(path)]
    )
    for file in files:
        for part in range(file.parts):
            for number, record, _ in file.read(part):
                if isinstance(record, BadRecord):
                    raise UserError(f"{file.locate(part, number)}: {record}.")
                yield file.locate(part, number), record
