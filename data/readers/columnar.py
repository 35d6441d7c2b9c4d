"""Parquet, in which a part is a row group, and Arrow, in which it is a record batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import pyarrow.parquet

from config import UserError
from data.readers.file import File, ending_of
from data.sources import EXPANSION, PartRecords, ReadOptions, Source

ROWS_AT_ONCE = 64  # since a part may hold gigabytes


def open_parquet(file: Any, metadata: Any = None, buffer_size: int = 2**20) -> Any:
    """Open a Parquet file so that a row group is not read whole."""
    return pyarrow.parquet.ParquetFile(file, metadata=metadata, buffer_size=buffer_size, pre_buffer=False)


def first_rows_of(metadata: Any) -> list[int]:
    """Return the index of each row group's first row, and then the number of rows."""
    return [0, *accumulate(metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))]


def read_row_group(table: Any, group: int, first_rows: list[int], options: ReadOptions) -> PartRecords:
    """Yield the rows of one row group."""
    columns = _columns(table.schema_arrow.names, options)
    return _rows(table.iter_batches(ROWS_AT_ONCE, [group], columns, use_threads=False), *first_rows[group : group + 2])


def _columns(names: list[str], options: ReadOptions) -> list[str]:
    """Return the columns to read. With no match that is all, so that the error can list them."""
    matches = [name for name in names if name.strip().casefold() == options.text_key.casefold()]
    return matches if matches and not options.columns else names


def _rows(batches: Any, first: int, end: int) -> PartRecords:
    rows = (row for batch in batches for row in batch.to_pylist())
    for count, row in enumerate(islice(rows, end - first), 1):
        yield first + count, row, count / (end - first)


class ColumnarFile(File):
    """A local Parquet or Arrow file."""

    locate = Source.locate

    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path, options)
        self.is_parquet = ending_of(path) == ".parquet"
        with self._reporting_damage():
            if self.is_parquet:
                self.size *= EXPANSION
                self.first_rows = first_rows_of(open_parquet(path).metadata)
            else:
                self.first_rows = [0, *accumulate(map(len, self._record_batches(0)))]
        self.parts = len(self.first_rows) - 1

    def read(self, part: int) -> PartRecords:
        """Yield the rows of one part."""
        with self._reporting_damage():
            if self.is_parquet:
                yield from read_row_group(open_parquet(self.path), part, self.first_rows, self.options)
            else:
                batch = next(self._record_batches(part))
                table = pyarrow.table(batch.select(_columns(batch.schema.names, self.options)))
                yield from _rows(table.to_batches(ROWS_AT_ONCE), *self.first_rows[part : part + 2])

    def _record_batches(self, first: int) -> Iterator[Any]:
        mapped = pyarrow.memory_map(self.name)  # so passing over a batch costs little
        if mapped.read_at(6, 0) != b"ARROW1":
            return islice(pyarrow.ipc.open_stream(mapped), first, None)
        reader = pyarrow.ipc.open_file(mapped)
        return map(reader.get_batch, range(first, reader.num_record_batches))

    @contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise UserError(f"{self.name} is damaged. Is it cut off or compressed? {error}") from None
