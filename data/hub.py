"""Data sets on the Hugging Face Hub. `datasets` finds their files, and streams any format but Parquet."""

import hashlib
import re
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from time import monotonic, sleep
from typing import Any
from urllib.parse import unquote

import datasets
import fsspec
import huggingface_hub

from config import SourceConfig, UserError, notice
from data.readers.columnar import first_rows_of, open_parquet, read_row_group
from data.sources import EXPANSION, PartRecords, ReadOptions, Source

ADDRESS = re.compile(  # stored runs may have any of these, some of which `parse_hf_uri` refuses
    r"(?:(?:https?://(?:www\.)?(?:huggingface\.co|hf\.co)/|hf://)datasets/|hf:(?!/))(?P<name>[^/?#@]+(?:/[^/?#@]+)?)"
    r"(?:(?:@|/tree/|/blob/|/resolve/)(?P<revision>refs/(?:convert|pr)/[^/?#]+|[^/?#]+)"
    r"|/viewer\b(?:/(?P<subset>[^/?#]+)(?:/(?P<split>[^/?#]+))?)?)?"
    r"(?:/(?P<files>[^?#]*[^/?#]))?"
)
PATIENCE_SECONDS = 120  # the Hub client's own retries add up to 85 s, and ranks wait 300 s for each other
QUOTA_PATIENCE_SECONDS = 3600
# Errors go by name, since the HTTP client under `datasets` changes between releases.
CONNECTION_FAULTS = {"ConnectionError", "TimeoutError", "TransportError", "ClientError"}
LASTING_FAULTS = {  # the first is a subclass of the third
    "GatedRepoError": "it is gated. Accept its terms on the Hub, then run `hf auth login`",
    "RevisionNotFoundError": "it has no such revision",
    "RepositoryNotFoundError": "it does not exist, or is private. Check the name, or run `hf auth login`",
    "OfflineModeIsEnabled": "HF_HUB_OFFLINE is set",
}

for setting in dir(datasets.config):  # the waits of its own retries would add up to many minutes
    if re.fullmatch("STREAMING_.*_(MAX_RETRIES|RETRY_INTERVAL)", setting):
        setattr(datasets.config, setting, 1)


def open_hub(path: str, entry: SourceConfig, options: ReadOptions, commits: dict[str, str]) -> list[Source]:
    """Return a split's Parquet files, or else one stream. A data set's commit is taken from `commits`, or added."""
    repository = path.removeprefix("hf:")
    address = None if Path(repository).is_dir() else ADDRESS.match(path)
    named = {key: unquote(value) for key, value in address.groupdict().items() if value} if address else {}
    repository = named.get("name", repository)
    files = named.get("files")
    subset = entry.subset or named.get("subset")
    split = entry.split or named.get("split", "train")
    commit = None
    listing = []
    if Path(repository).is_dir():  # `datasets` also reads a local folder
        listing = sorted(file for file in Path(repository).rglob("*") if file.is_file())
    else:
        revision = entry.revision or named.get("revision")
        key = f"{repository}@{revision or 'main'}"
        commit = commits[key] = commits.get(key) or _find_commit(repository, revision)
    name = f"hf:{repository}"

    def load() -> Any:
        is_folder = files and _file_system().isdir(f"datasets/{repository}@{commit}/{files}")
        chosen = {"data_dir" if is_folder else "data_files": files}
        builder = datasets.load_dataset_builder(repository, subset, revision=commit, **chosen)
        if builder.name == "cache":  # what `datasets` falls back to: an earlier download, of any commit
            raise ConnectionError("no answer")
        return builder

    builder = _call(load, name)
    sources: list[Any] = []
    rows_left = entry.max_documents
    if builder.name == "parquet" and not builder.config.filters:
        for url in builder.config.data_files.get(split, []):
            sources.append(HubParquet(f"{name}, {url.rpartition('/')[2]}", url))
            if rows_left:
                rows_left -= sources[-1].keep_rows(rows_left)
                if not rows_left:
                    break
    if not sources:
        sources = [HubStream(name, _call(lambda: builder.as_streaming_dataset(split), name), rows_left)]
    state = commit or [(str(file.relative_to(repository)), file.stat().st_size) for file in listing]
    content = repr((state, {"name": subset, "split": split, "data_files": files}, entry.max_documents))
    for source in sources:
        source.options = options
        source.content_hash = hashlib.sha256(content.encode()).digest()
        source.identity = (content, source.name)
        source.version = [file.stat().st_ctime_ns for file in listing]
    return sources


def subsets_of(repository: str, split: str) -> list[SourceConfig]:
    """Return a source for each subset of a data set, with a few API calls however many there are."""
    name = f"hf:{repository}"
    commit = _find_commit(repository, None)
    _call(lambda: _file_system().find(f"datasets/{repository}@{commit}"), name)  # lists all folders at once
    subsets = _call(lambda: datasets.get_dataset_config_names(repository, revision=commit), name)
    return [SourceConfig(path=name, subset=subset, split=split, revision=commit) for subset in subsets]


class HubParquet(Source):
    """A Parquet file. A part is a row group, which is fetched by range requests."""

    is_remote = True

    def __init__(self, name: str, url: str) -> None:
        self.name = name
        self.url = url
        self.file_system = _file_system() if url.startswith("hf:") else fsspec.filesystem("file")
        self.size = EXPANSION * _call(lambda: self.file_system.size(url), name)

    @cached_property
    def first_rows(self) -> list[int]:
        """The index of each row group's first row, and then the number of rows."""
        return first_rows_of(_call(lambda: _metadata_of(self), self.name))

    @property
    def parts(self) -> int:  # type: ignore[override]
        """The number of row groups."""
        return len(self.first_rows) - 1

    def keep_rows(self, most: int) -> int:
        """Keep at most so many rows from the start, and return their number."""
        rows = min(most, self.first_rows[-1])
        self.size = self.size * rows // max(1, self.first_rows[-1])
        self.first_rows = [first for first in self.first_rows if first < rows] + [rows]
        return rows

    def read(self, part: int) -> PartRecords:
        """Yield the rows of one row group."""

        def read_once() -> PartRecords:
            with self.file_system.open(self.url, cache_type="none") as file:  # which must not read ahead
                table = open_parquet(file, _metadata_of(self), buffer_size=2**22)
                yield from read_row_group(table, part, self.first_rows, self.options)

        return _with_retries(read_once, self.name)


@lru_cache(64)  # one file's metadata may take megabytes, and a data set may have thousands of files
def _metadata_of(source: HubParquet) -> Any:
    with source.file_system.open(source.url, cache_type="none") as file:
        return open_parquet(file).metadata


class HubStream(Source):
    """A part is one of the data set's files. With a `limit` there is one part, since that counts from the start."""

    is_remote = True
    has_size = False
    side_by_side = 8  # `datasets` buffers tens of megabytes for each

    def __init__(self, name: str, dataset: Any, limit: int | None) -> None:
        self.name = name
        self.dataset = dataset
        self.limit = limit
        self.parts = 1 if limit else dataset.num_shards
        self.size = self.parts * 256_000_000

    def read(self, part: int) -> PartRecords:
        """Yield the records of one part."""
        shard = self.dataset if self.parts == 1 else self.dataset.shard(self.parts, part)
        for number, record in enumerate(_with_retries(lambda: islice(shard, self.limit), self.name), 1):
            yield number, record, number / self.limit if self.limit else 0

    def locate(self, part: int, number: int) -> str:
        """Name the data set's file and the record."""
        return f"{self.name}, shard {part}, record {number}"


def _file_system() -> Any:
    """Return the very file system that `datasets` uses, so that no folder is listed twice."""
    return fsspec.filesystem("hf", endpoint=datasets.config.HF_ENDPOINT, token=None)


def _find_commit(repository: str, revision: str | None) -> str:
    def ask() -> Any:
        info = huggingface_hub.dataset_info(repository, revision=revision, timeout=5)
        if info.gated:
            huggingface_hub.auth_check(repository, repo_type="dataset")
        return info.sha

    if revision and re.fullmatch("[0-9a-f]{40}", revision):
        return revision
    return _call(ask, f"hf:{repository}", offline_patience=3)


def _call(function: Callable[[], Any], name: str, offline_patience: int = PATIENCE_SECONDS) -> Any:
    return next(_with_retries(lambda: iter([function()]), name, offline_patience))


def _with_retries(read: Callable[[], Iterator], name: str, offline_patience: int = PATIENCE_SECONDS) -> Iterator:
    """Yield the items of `read()`. After a transient error, retry and skip those already yielded."""
    delivered = failures = 0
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
            problem, patience, named_wait = _diagnose(error, offline_patience)
            wait = min(named_wait or 2**failures, last_success + patience - monotonic())
            if wait <= 0:
                raise UserError(f"Cannot read {name}: {problem}") from None
            notice(f"{name}: a request has failed. Trying again in {wait:.0f} seconds.")
            sleep(wait)
            failures += 1


def _diagnose(error: BaseException, offline_patience: int) -> tuple[str, int, int]:
    """Return what went wrong, for how many seconds to try again, and any wait that the Hub has named."""
    kinds = set()
    status = 0
    cause: Any = error
    while cause:
        kinds |= {kind.__name__ for kind in type(cause).__mro__}
        if hasattr(getattr(cause, "response", None), "status_code"):
            status = cause.response.status_code
            headers = cause.response.headers
        cause = cause.__cause__ or cause.__context__
    for kind, problem in LASTING_FAULTS.items():
        if kind in kinds:
            return problem, 0, 0
    seconds = status == 429 and re.search(r"\bt=(\d+)", f"{headers.get('RateLimit')} t={headers.get('Retry-After')}")
    if seconds:
        return "the Hub's quota is used up. Run `hf auth login`", QUOTA_PATIENCE_SECONDS, int(seconds[1]) + 1
    if status in (408, 429) or status >= 500:
        return f"the Hub cannot be reached: {error}", PATIENCE_SECONDS, 0
    if status == 403 or kinds & CONNECTION_FAULTS:  # for a file, 403 means that its link has expired
        return f"the Hub cannot be reached: {error}", offline_patience, 0
    return str(error), 0, 0
