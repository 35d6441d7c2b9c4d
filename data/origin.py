"""Downloading the files that a settings file's origin describes: resumably, atomically, and reversibly."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import orjson
from filelock import FileLock
from tqdm import tqdm

from checkpoint import write_atomically
from config import DataConfig, UserError, notice, read_json
from data.corpus import Corpus
from data.opening import Opener
from data.records import RecordFormat


def _downloads(config: DataConfig) -> list[tuple[Path, int]]:
    """Return each file to write, with its number of documents."""
    if config.origin is None or not _is_one_jsonl_file(config.train):
        return []
    wanted = ((config.validation, config.origin.validation_documents), (config.train, config.origin.train_documents))
    return [(Path(str(path)).expanduser(), count) for path, count in wanted if count and _is_one_jsonl_file(path)]


def _is_one_jsonl_file(source: object) -> bool:
    return isinstance(source, str) and source.lower().endswith(".jsonl") and not set(source) & set("*?[")


def _beside(path: Path, ending: str) -> Path:
    return path.with_name(f"{path.name}.{ending}")


def missing_downloads(config: DataConfig) -> list[Path]:
    """Return the files that `data.origin` would have to supply. One with another name is likelier a typo."""
    missing = [path for path, _ in _downloads(config) if not path.exists()]
    names = config.origin.file_names if config.origin else None
    for path in missing:
        if names and path.name not in names:
            raise UserError(
                f"{path} does not exist. Relative paths start from {Path.cwd()}. To download data.origin under this "
                f"name, add it to data.origin.file_names, which has {' and '.join(names)}."
            )
    return missing


def without_unused_origin(config: DataConfig) -> DataConfig:
    """If `data.train` is the user's own data, the origin's validation file has no use, and is not downloaded."""

    def is_from_origin(source: object) -> bool:
        path = Path(str(source)).expanduser()
        return _is_one_jsonl_file(source) and (not path.exists() or _beside(path, "download.json").exists())

    has_validation = config.origin and config.origin.validation_documents and is_from_origin(config.validation)
    is_unused = has_validation and not is_from_origin(config.train)
    return config.model_copy(update={"origin": None, "validation": None}) if is_unused else config


def download_missing(record_format: RecordFormat) -> None:
    """Download the files that are missing from `data.origin`, or finish an interrupted download."""
    config = record_format.config.data
    for path, count in _downloads(config):
        if config.origin is None or path not in missing_downloads(config):
            continue
        notice(f"{path} is missing. Downloading it from data.origin.")
        receipt = _beside(path, "download.json")
        saved = read_json(receipt) if receipt.exists() and _beside(path, "partial").exists() else {}
        opener = Opener(record_format, saved.get("commits"))  # an interrupted download goes on at its own commit
        try:
            corpus = opener.join(opener.open(config.origin.source), "origin")
        except UserError as error:
            raise UserError(
                f"{error}\nTo get {path}, run `python prepare.py` with the same --config where the origin can be "
                "reached. Or use your own data: --set data.train=FILE --set data.validation=FILE"
            ) from None
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(_beside(path, "lock")):
            if not path.exists():
                # Training starts behind the validation documents, and leaves out any further copies by itself.
                skip = config.origin.validation_documents * (path == Path(str(config.train)).expanduser())
                _download(corpus, path, count, skip, saved | {"commits": opener.commits})
        _beside(path, "lock").unlink(missing_ok=True)


def _lines(corpus: Corpus, place: list[int]) -> Iterator[tuple[list[int], bytes]]:
    """Yield each document from a place on as a line of JSON, with the source, part and document that follow it."""
    for index, source in islice(enumerate(corpus.sources), place[0], None):
        for part in range(place[1] if index == place[0] else 0, source.parts):
            for number, document in enumerate(corpus.read(source, part, Counter()), 1):
                if [index, part, number] > place:
                    yield [index, part, number], orjson.dumps(corpus.format.to_record(document)) + b"\n"


def _download(corpus: Corpus, path: Path, count: int, skip: int, noted: dict[str, Any]) -> None:
    """Write to a partial file, note the place after each thousand documents, and rename the file at the end."""
    partial = _beside(path, "partial")
    receipt = _beside(path, "download.json")
    if noted.get("origin") != corpus.fingerprint or "place" not in noted or noted["documents"] > count:
        noted |= {"origin": corpus.fingerprint, "place": [0, 0, 0], "documents": 0, "bytes": 0}
    lines = islice(_lines(corpus, noted["place"]), 0 if noted["documents"] else skip, None)
    write_atomically(receipt, json.dumps(noted))
    bar = tqdm(desc=path.name, total=count, initial=noted["documents"], unit=" documents", disable=None)
    with bar, open(partial, "ab") as file:
        file.truncate(noted["bytes"])
        while chunk := list(islice(lines, min(1000, count - noted["documents"]))):
            file.writelines(line for _, line in chunk)
            file.flush()
            os.fsync(file.fileno())
            noted |= {"place": chunk[-1][0], "documents": noted["documents"] + len(chunk), "bytes": file.tell()}
            write_atomically(receipt, json.dumps(noted))
            bar.update(len(chunk))
    write_atomically(receipt, json.dumps(noted | {"modified": partial.stat().st_mtime_ns}))
    partial.replace(path)


def remove_downloads(config: DataConfig) -> list[Path]:
    """Remove the files that have a receipt and are still as they were downloaded, and return them."""
    removed: list[Path] = []
    for path, _ in _downloads(config):
        receipt = _beside(path, "download.json")
        noted = read_json(receipt) if receipt.exists() else {}
        status = path.stat() if path.exists() else None
        if noted and (not status or (status.st_size, status.st_mtime_ns) == (noted["bytes"], noted.get("modified"))):
            removed += filter(Path.exists, (path, _beside(path, "partial"), receipt))
    for path in removed:
        path.unlink()
    return removed
