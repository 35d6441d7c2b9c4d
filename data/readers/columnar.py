"""Parquet, in which a part is a row group, and Arrow, in which it is a record batch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from config import UserError
from data.readers.file import File
from data.sources import EXPANSION, PartRecords, ReadOptions, Source

ROWS_AT_ONCE = 64


def columns_to_read(names: Sequence[str], options: ReadOptions) -> list[str]:
    """Return the wanted columns. With no match all are read, so that the error can list them."""
    matches = [name for name in names if name.strip().casefold() == options.text_key.casefold()]
    return matches if matches and not options.columns else list(names)


def first_rows_of(index: Any) -> list[int]:
    """Return the index of each row group's first row, and then the number of rows."""
    return [0, *accumulate(index.row_group(group).num_rows for group in range(index.num_row_groups))]


def read_row_group(table: Any, group: int, first_rows: list[int], options: ReadOptions) -> PartRecords:
    """Yield the rows of one row group, a few at a time, since it may hold gigabytes."""
    columns = columns_to_read(table.schema_arrow.names, options)
    batches = table.iter_batches(ROWS_AT_ONCE, [group], columns, use_threads=False)
    count = first_rows[group + 1] - first_rows[group]
    for index, row in enumerate(islice((row for batch in batches for row in batch.to_pylist()), count), 1):
        yield first_rows[group] + index, row, index / count


class ParquetFile(File):
    """A local Parquet file."""

    record_name = "row"
    locate = Source.locate

    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path, options)
        self.size = self.stored_size * EXPANSION
        with self._open() as table:
            self.first_rows = first_rows_of(table.metadata)
        self.parts = len(self.first_rows) - 1

    def read(self, part: int) -> PartRecords:
        """Yield the rows of one row group."""
        with self._open() as table:
            yield from read_row_group(table, part, self.first_rows, self.options)

    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            with pyarrow.parquet.ParquetFile(self.path, buffer_size=2**20, pre_buffer=False) as table:
                yield table
        except (OSError, ValueError) as error:
            raise UserError(f"{self.name} is a damaged Parquet file. Is it cut off or compressed? {error}") from None


class ArrowFile(File):
    """A file of `save_to_disk` or Feather. It is memory-mapped, so passing over a record batch costs little."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path, options)
        self.parts = sum(1 for _ in self._batches(0))

    def read(self, part: int) -> PartRecords:
        """Yield the rows of one record batch."""
        for batch in islice(self._batches(part), 1):
            batch = batch.select(columns_to_read(batch.schema.names, self.options))
            for start in range(0, batch.num_rows, ROWS_AT_ONCE):
                for number, row in enumerate(batch.slice(start, ROWS_AT_ONCE).to_pylist(), start + 1):
                    yield number, row, number / batch.num_rows

    def locate(self, part: int, number: int) -> str:
        """Name the file, the record batch and the row."""
        return f"{self.name}, record batch {part + 1}, row {number}"

    def _batches(self, first: int) -> Iterator[Any]:
        try:
            with pyarrow.memory_map(self.name) as mapped:
                if mapped.read_at(6, 0) == b"ARROW1":
                    reader = pyarrow.ipc.open_file(mapped)
                    yield from map(reader.get_batch, range(first, reader.num_record_batches))
                else:
                    yield from islice(pyarrow.ipc.open_stream(mapped), first, None)
        except (OSError, ValueError) as error:
            raise UserError(f"{self.name} is not a whole Arrow file. Is it cut off or compressed? {error}") from None
