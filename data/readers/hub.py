"""Data sets on the Hugging Face Hub. `datasets`, which is imported only when one is named, finds their files.

Parquet files are then read by row group, through range requests. Any other format is streamed by `datasets`.
"""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from config import SourceConfig, UserError
from data.readers.hub_client import call, connect, find_commit, with_retries
from data.readers.parquet import Parquet, first_rows_of
from data.readers.source import PartRecords, ReadOptions, Source

HUB_ADDRESS = re.compile(
    r"(?:(?:https?://(?:www\.)?(?:huggingface\.co|hf\.co)/|hf://)datasets/|hf:(?!/))(?P<name>[^/?#@]+(?:/[^/?#@]+)?)"
    r"(?:(?:@|/tree/|/blob/|/resolve/)(?P<revision>refs/(?:convert|pr)/[^/?#]+|[^/?#]+)"
    r"|/viewer\b(?:/(?P<subset>[^/?#]+)(?:/(?P<split>[^/?#]+))?)?)?"
    r"(?:/(?P<files>[^?#]*[^/?#]))?"
)
MAX_INDEXED_SHARDS = 32  # with more, reading the index of every shard at the start would take too long
REQUEST_BYTES = 4 * 2**20


def is_hub_path(path: str) -> bool:
    """Whether a path in the settings names a Hub data set."""
    return path.startswith("hf:") or bool(HUB_ADDRESS.match(path))


class Snapshot:
    """One split of a data set at one commit, so that an upload cannot change the data of a run."""

    def __init__(self, path: str, options: SourceConfig, commits: dict[str, str]) -> None:
        """`commits` says where earlier starts of the run found each data set. A new one is added to it."""
        address = None if os.path.isdir(path.removeprefix("hf:")) else HUB_ADDRESS.match(path)
        named = {key: unquote(value) for key, value in address.groupdict().items() if value} if address else {}
        repository = named.get("name") or path.removeprefix("hf:")
        self.name, self.limit = f"hf:{repository}", options.max_documents
        self.split = options.split or named.get("split", "train")
        subset, files = options.subset or named.get("subset"), named.get("files")
        self.folder = Path(repository) if os.path.isdir(repository) else None
        commit = None
        if not self.folder:
            revision = options.revision or named.get("revision")
            key = f"{repository}@{revision or 'main'}"
            commit = commits[key] = commits.get(key) or find_commit(repository, revision)
        self.listing = self.list_folder()
        choice = {"name": subset, "split": self.split, "data_files": files}
        sizes = [(name, size) for name, size, _ in self.listing]
        self.identity = hashlib.sha256(repr((commit or sizes, choice, self.limit)).encode()).digest()
        datasets, self.file_system = connect(self.name, is_local=bool(self.folder))

        def load() -> Any:
            is_folder = files and self.file_system.isdir(f"datasets/{repository}@{commit}/{files}")
            chosen = {"data_dir" if is_folder else "data_files": files}
            builder = datasets.load_dataset_builder(repository, subset, revision=commit, **chosen)
            if builder.name == "cache":  # what `datasets` falls back to: an earlier download, of any commit
                raise ConnectionError("the Hub does not answer")
            return builder

        self.builder = call(load, self.name)

    def parquet_files(self) -> list[str]:
        """The split's files, if they are Parquet and the data set's card does not filter their rows."""
        settings = self.builder.config
        if self.builder.name != "parquet" or getattr(settings, "filters", None):
            return []
        return list(settings.data_files.get(self.split, []))

    def list_folder(self) -> list[tuple[str, int, int]]:
        """The name, size and modification time of each file, if the data set is a local folder."""
        if self.folder is None:
            return []
        files = [(path.relative_to(self.folder), path.stat()) for path in self.folder.rglob("*") if path.is_file()]
        return sorted((str(name), status.st_size, status.st_mtime_ns) for name, status in files)


def open_hub(path: str, options: SourceConfig, reading: ReadOptions, commits: dict[str, str]) -> list[Source]:
    """The sources of a Hub data set: its Parquet shards, or else one stream."""
    snapshot = Snapshot(path, options, commits)
    urls = snapshot.parquet_files()
    if not urls:
        return [HubDataset(path, options, snapshot)]
    shards, rows_left = [], snapshot.limit
    for url in urls:
        shards.append(HubParquet(snapshot, url, reading))
        if rows_left and not (rows_left := rows_left - shards[-1].read_index(rows_left)):
            break
    if not snapshot.limit and len(shards) <= MAX_INDEXED_SHARDS:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(HubParquet.read_index, shards))
    return list(shards)


class HubSource(Source):
    """A source that belongs to a snapshot."""

    is_remote = True
    snapshot: Snapshot

    def check_unchanged(self) -> None:
        """A commit cannot change, but a local folder can."""
        if self.snapshot.list_folder() != self.snapshot.listing:
            folder = self.snapshot.folder
            raise UserError(f"{folder} changed during the run. Restore it, and start the same command again.")

    def fingerprint(self, budget: int) -> bytes:
        """A hash of the commit and of what is chosen from it."""
        return self.snapshot.identity


class HubParquet(HubSource, Parquet):
    """A shard. After `read_index`, a part is a row group. Without it, the shard is one part of shuffled row groups."""

    def __init__(self, snapshot: Snapshot, url: str, options: ReadOptions) -> None:
        self.snapshot, self.url, self.options = snapshot, url, options
        self.name = f"{snapshot.name}, {url.rpartition('/')[2]}"
        self.metadata: Any = None
        self.size = call(lambda: snapshot.file_system.size(url), self.name)

    def read_index(self, max_rows: int | None = None) -> int:
        """Fetch the list of row groups, keep those within the first `max_rows`, and return the number of rows."""

        def fetch() -> tuple[Any, list[int]]:
            with self.open_table() as table:
                return table.metadata, first_rows_of(table)

        self.metadata, first_rows = call(fetch, self.name)
        rows = min(first_rows[-1], max_rows or first_rows[-1])
        self.first_rows = [*(first for first in first_rows if first < rows), rows]
        self.parts = len(self.first_rows) - 1
        self.size = (self.size or 0) * rows // max(first_rows[-1], 1)
        return rows

    @contextmanager
    def open_table(self) -> Iterator[Any]:
        """pyarrow asks for the ranges that it needs, so the file system must not read ahead."""
        import pyarrow.parquet

        with self.snapshot.file_system.open(self.url, "rb", cache_type="none") as file:
            yield pyarrow.parquet.ParquetFile(file, metadata=self.metadata, buffer_size=REQUEST_BYTES, pre_buffer=False)

    def row_groups(self, table: Any, part: int, seed: Sequence[int] | None) -> tuple[list[int], list[int]]:
        """Without an index, all of them."""
        if self.metadata is not None:
            return self.first_rows, [part]
        groups = np.arange(table.num_row_groups)
        if seed is not None:  # with the size, so that the shards do not all take the same order
            np.random.RandomState([*seed, (self.size or 0) % 2**32]).shuffle(groups)
        return first_rows_of(table), groups.tolist()

    def read_from(self, part: int, skip: int, seed: Sequence[int] | None) -> PartRecords:
        """A dropped connection is retried."""
        return with_retries(lambda done: Parquet.read_from(self, part, skip + done, seed), lambda _: self.name)


class HubDataset(HubSource):
    """A stream. A part is a shard. With `max_documents` there is one part, since the cap counts from the start."""

    size = None
    can_seek = False
    max_open_parts = 8  # `datasets` buffers tens of megabytes for each

    def __init__(self, path: str, options: SourceConfig, snapshot: Snapshot | None = None) -> None:
        self.snapshot = snapshot or Snapshot(path, options, {})
        self.name, self.limit = self.snapshot.name, self.snapshot.limit
        self.dataset = call(lambda: self.snapshot.builder.as_streaming_dataset(self.snapshot.split), self.name)
        self.parts = 1 if self.limit else self.dataset.num_shards

    def read(self, part: int) -> PartRecords:
        """The records of one shard. A dropped connection is retried."""
        shard = self.dataset if self.parts == 1 else self.dataset.shard(self.parts, part)
        records = with_retries(lambda done: islice(shard, done, self.limit), lambda done: self.locate(part, done + 1))
        for number, record in enumerate(records, 1):
            yield number, record, number / self.limit if self.limit else 0.0

    def locate(self, part: int, number: int) -> str:
        """The shard and the record."""
        return f"{self.name}, shard {part}, record {number}"


def open_subsets(repository: str, split: str) -> list[Source]:
    """One stream for each subset of a data set, with a few API calls however many there are."""
    path, commit = f"hf:{repository}", find_commit(repository, None)
    datasets, file_system = connect(path)
    call(lambda: file_system.find(f"datasets/{repository}@{commit}"), path)  # lists all folders at once
    subsets = call(lambda: datasets.get_dataset_config_names(repository, revision=commit), path)
    return [HubDataset(path, SourceConfig(path=path, subset=each, split=split, revision=commit)) for each in subsets]
