"""Data sets on the Hugging Face Hub. `datasets` finds their files, and streams any format but Parquet."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from time import monotonic, sleep
from typing import Any
from urllib.parse import unquote

import datasets
import fsspec
import huggingface_hub
import pyarrow.parquet

from config import SourceConfig, UserError, notice
from data.readers.columnar import first_rows_of, read_row_group
from data.sources import EXPANSION, PartRecords, ReadOptions, Source

ADDRESS = re.compile(
    r"(?:(?:https?://(?:www\.)?(?:huggingface\.co|hf\.co)/|hf://)datasets/|hf:(?!/))(?P<name>[^/?#@]+(?:/[^/?#@]+)?)"
    r"(?:(?:@|/tree/|/blob/|/resolve/)(?P<revision>refs/(?:convert|pr)/[^/?#]+|[^/?#]+)"
    r"|/viewer\b(?:/(?P<subset>[^/?#]+)(?:/(?P<split>[^/?#]+))?)?)?"
    r"(?:/(?P<files>[^?#]*[^/?#]))?"
)
# The last attempt may take 85 s more, in the Hub client's own retries. By default, ranks wait 300 s for each other.
PATIENCE_SECONDS = 120
OFFLINE_PATIENCE_SECONDS = 3  # for a first contact that gets no answer at all
QUOTA_PATIENCE_SECONDS = 3600  # if the Hub names the time to wait
# Errors go by name, since the HTTP client under `datasets` changes between releases.
CONNECTION_FAULTS = {"ConnectionError", "TimeoutError", "TransportError", "ClientError"}
LASTING_FAULTS = {  # the first is a subclass of the third
    "GatedRepoError": "it is gated. Accept its terms on the Hub, then run `hf auth login`",
    "RevisionNotFoundError": "it has no such revision",
    "RepositoryNotFoundError": "it does not exist, or is private. Check the name, or run `hf auth login`",
    "OfflineModeIsEnabled": "the Hub cannot be reached, since HF_HUB_OFFLINE is set",
}


def open_hub(path: str, entry: SourceConfig, options: ReadOptions, commits: dict[str, str]) -> list[Source]:
    """Return a split's Parquet files, or else one stream. A data set stays at the commit that `commits` has or gets."""
    folder = Path(path.removeprefix("hf:"))  # `datasets` also reads a local folder
    address = None if os.path.isdir(folder) else ADDRESS.match(path)
    named = {key: unquote(value) for key, value in address.groupdict().items() if value} if address else {}
    repository = named.get("name") or path.removeprefix("hf:")
    name = f"hf:{repository}"
    files = named.get("files")
    choice = {"name": entry.subset or named.get("subset"), "split": entry.split or named.get("split", "train")}
    commit = None
    listing = []
    if os.path.isdir(folder):
        listing = sorted((str(file.relative_to(folder)), file.stat()) for file in folder.rglob("*") if file.is_file())
    else:
        revision = entry.revision or named.get("revision")
        key = f"{repository}@{revision or 'main'}"
        commit = commits[key] = commits.get(key) or _find_commit(repository, revision)
    file_system = _connect(is_local=commit is None)

    def load() -> Any:
        is_folder = files and file_system.isdir(f"datasets/{repository}@{commit}/{files}")
        chosen = {"data_dir" if is_folder else "data_files": files}
        builder = datasets.load_dataset_builder(repository, choice["name"], revision=commit, **chosen)
        if builder.name == "cache":  # what `datasets` falls back to: an earlier download, of any commit
            raise ConnectionError("the Hub does not answer")
        return builder

    builder = _call(load, name)
    is_parquet = builder.name == "parquet" and not getattr(builder.config, "filters", None)
    sources: list[HubSource] = []
    rows_left = entry.max_documents
    for url in builder.config.data_files.get(choice["split"], []) if is_parquet else ():
        file = HubParquet(f"{name}, {url.rpartition('/')[2]}", file_system, url)
        sources.append(file)
        if rows_left:
            rows_left -= file.keep_rows(rows_left)
            if not rows_left:
                break
    if not sources:
        sources = [HubStream(name, _call(lambda: builder.as_streaming_dataset(choice["split"]), name), rows_left)]
    content = commit or [(file, status.st_size) for file, status in listing]
    for source in sources:
        source.options = options
        source.content = repr((content, choice | {"data_files": files}, entry.max_documents))
        source.identity = (source.content, source.name)
        source.version = [status.st_ctime_ns for _, status in listing]
    return list(sources)


def subsets_of(repository: str, split: str) -> list[SourceConfig]:
    """Return a source for each subset of a data set, with a few API calls however many there are."""
    name = f"hf:{repository}"
    commit = _find_commit(repository, None)
    _call(lambda: _connect().find(f"datasets/{repository}@{commit}"), name)  # lists all folders at once
    subsets = _call(lambda: datasets.get_dataset_config_names(repository, revision=commit), name)
    return [SourceConfig(path=name, subset=subset, split=split, revision=commit) for subset in subsets]


class HubSource(Source):
    """A source whose `content` is named by its commit."""

    is_remote = True
    content: str

    def digest(self, budget: int) -> bytes:
        """Return a hash of the commit and of what is chosen from it."""
        return hashlib.sha256(self.content.encode()).digest()


class HubParquet(HubSource):
    """A part is a row group, which is fetched by range requests. The index is fetched when it is first needed."""

    record_name = "row"

    def __init__(self, name: str, file_system: Any, url: str) -> None:
        self.name = name
        self.file_system = file_system
        self.url = url
        self.size = EXPANSION * _call(lambda: file_system.size(url), name)

    @cached_property
    def first_rows(self) -> list[int]:
        """The index of each row group's first row, and then the number of rows."""
        return first_rows_of(_call(lambda: _index_of(self), self.name))

    @property
    def parts(self) -> int:  # type: ignore[override]
        """The number of row groups."""
        return len(self.first_rows) - 1

    def keep_rows(self, most: int) -> int:
        """Keep at most so many rows from the start, and return their number."""
        rows = min(most, self.first_rows[-1])
        self.size = self.size * rows // max(1, self.first_rows[-1])
        self.first_rows = [*(first for first in self.first_rows if first < rows), rows]
        return rows

    def read(self, part: int) -> PartRecords:
        """Yield the rows of one row group."""

        def read_once() -> PartRecords:
            with self.open(_index_of(self)) as table:
                yield from read_row_group(table, part, self.first_rows, self.options)

        return _with_retries(read_once, self.name)

    @contextmanager
    def open(self, index: Any = None) -> Iterator[Any]:
        """Open the file. pyarrow asks for the ranges that it needs, so the file system must not read ahead."""
        with self.file_system.open(self.url, "rb", cache_type="none") as file:
            yield pyarrow.parquet.ParquetFile(file, metadata=index, buffer_size=4 * 2**20, pre_buffer=False)


@lru_cache(64)  # an index may take megabytes, and a data set have thousands of files
def _index_of(file: HubParquet) -> Any:
    with file.open() as table:
        return table.metadata


class HubStream(HubSource):
    """A part is one of the data set's files. With a `limit` there is one part, since that counts from the start."""

    has_size = False
    side_by_side = 8  # `datasets` buffers tens of megabytes for each

    def __init__(self, name: str, dataset: Any, limit: int | None) -> None:
        self.name = name
        self.dataset = dataset
        self.limit = limit
        self.parts = 1 if limit else dataset.num_shards
        self.size = self.parts * 256_000_000

    def read(self, part: int) -> PartRecords:
        """Yield the records of one file."""
        shard = self.dataset if self.parts == 1 else self.dataset.shard(self.parts, part)
        for number, record in enumerate(_with_retries(lambda: islice(shard, self.limit), self.name), 1):
            yield number, record, number / self.limit if self.limit else 0

    def locate(self, part: int, number: int) -> str:
        """Name the data set's file and the record."""
        return f"{self.name}, shard {part}, record {number}"


def _connect(is_local: bool = False) -> Any:
    """Return the very file system that `datasets` uses, so that no folder is listed twice."""
    for setting in dir(datasets.config):  # the waits of its own retries would add up to many minutes
        if re.fullmatch("STREAMING_.*_(MAX_RETRIES|RETRY_INTERVAL)", setting):
            setattr(datasets.config, setting, 1)
    if is_local:
        return fsspec.filesystem("file")
    return fsspec.filesystem("hf", endpoint=datasets.config.HF_ENDPOINT, token=None)


def _find_commit(repository: str, revision: str | None) -> str:
    def ask() -> Any:
        info = huggingface_hub.dataset_info(repository, revision=revision, timeout=5)
        if info.gated:
            huggingface_hub.auth_check(repository, repo_type="dataset")
        return info.sha

    if revision and re.fullmatch("[0-9a-f]{40}", revision):
        return revision
    return _call(ask, f"hf:{repository}@{revision}" if revision else f"hf:{repository}", is_first_contact=True)


def _call(function: Callable[[], Any], name: str, is_first_contact: bool = False) -> Any:
    return next(_with_retries(lambda: iter([function()]), name, is_first_contact))


def _with_retries(read: Callable[[], Iterator[Any]], name: str, is_first_contact: bool = False) -> Iterator[Any]:
    """Yield the items of `read()`. After a transient error, retry and skip those already yielded."""
    delivered = 0
    failures = 0
    last_success = monotonic()
    while True:
        try:
            for item in islice(read(), delivered, None):
                yield item
                delivered += 1
                failures = 0
                last_success = monotonic()
            return
        except Exception as error:  # those of `datasets` have no common base class
            problem, patience, named_wait = _diagnose(error, is_first_contact)
            left = last_success + patience - monotonic()
            if left <= 0:
                raise UserError(f"Cannot read {name}: {problem}.") from None
            wait = min(named_wait or 2**failures, left)
            notice(f"{name}: a request has failed. Trying again in {wait:.0f} seconds.")
            sleep(wait)
            failures += 1


def _diagnose(error: BaseException, is_first_contact: bool) -> tuple[str, float, int]:
    """Return what went wrong, for how many seconds it is worth trying again, and any wait that the Hub has named."""
    causes = [error]
    while cause := causes[-1].__cause__ or causes[-1].__context__:
        causes.append(cause)
    names = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
    for name in LASTING_FAULTS:
        if name in names:
            return LASTING_FAULTS[name], 0, 0
    responses = [getattr(cause, "response", None) for cause in causes]
    headers = {
        each.status_code: each.headers for each in responses if hasattr(each, "status_code") and each is not None
    }
    quota = headers.get(429, {})
    named_wait = re.search(r"\bt=(\d+)", f"{quota.get('RateLimit')} t={quota.get('Retry-After')}")
    if named_wait:
        return "the Hub's quota is used up. Run `hf auth login`", QUOTA_PATIENCE_SECONDS, int(named_wait[1]) + 1
    reason = str(error).strip().partition("\n")[0]
    problem = f"the Hub cannot be reached ({reason}). Check the network, or use local files"
    # For a file, 403 means that its download link has expired. The next attempt gets a new one.
    if any(status in (408, 429) or status >= 500 or (status == 403 and not is_first_contact) for status in headers):
        return problem, PATIENCE_SECONDS, 0
    if names & CONNECTION_FAULTS:
        return problem, OFFLINE_PATIENCE_SECONDS if is_first_contact else PATIENCE_SECONDS, 0
    return str(error).rstrip(". "), 0, 0
