"""Downloading the files that `data.origin` describes. A receipt beside each marks it as a download."""

import json
import os
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import orjson
from filelock import FileLock
from tqdm import tqdm

from checkpoint import write_atomically
from config import DataConfig, UserError, notice, read_json
from data.opening import Opener
from data.records import RecordFormat


def _downloads(config: DataConfig) -> dict[Path, range]:
    """Return each file to write, with the range of the origin's documents that it gets."""
    if config.origin is None or not _is_one_jsonl_file(config.train):
        return {}
    first = config.origin.validation_documents
    files = {config.validation: range(first)} if first and _is_one_jsonl_file(config.validation) else {}
    files[config.train] = range(first, first + config.origin.train_documents)
    return {Path(str(name)).expanduser(): documents for name, documents in files.items()}


def _is_one_jsonl_file(source: object) -> bool:
    return isinstance(source, str) and source.lower().endswith(".jsonl") and not set(source) & set("*?[")


def missing_downloads(config: DataConfig) -> list[Path]:
    """Return the files that `data.origin` has to supply. One with another name is likelier a typo."""
    missing = [path for path in _downloads(config) if not path.exists()]
    names = config.origin and config.origin.file_names
    for path in missing:
        if names and path.name not in names:
            raise UserError(f"{path} does not exist, and is not one of data.origin.file_names: {names}.")
    return missing


def without_unused_origin(config: DataConfig) -> DataConfig:
    """If `data.train` is the user's own data, drop the origin and its validation file."""

    def is_download(source: object) -> bool:
        path = os.path.expanduser(str(source))
        return _is_one_jsonl_file(source) and (not os.path.exists(path) or os.path.exists(f"{path}.download.json"))

    has_validation = config.origin and config.origin.validation_documents and is_download(config.validation)
    if has_validation and not is_download(config.train):
        return config.model_copy(update={"origin": None, "validation": None})
    return config


def download_missing(record_format: RecordFormat) -> None:
    """Download the files that are missing. Each gets its name only when it is complete."""
    config = record_format.config.data
    opener = Opener(record_format)
    for path in missing_downloads(config):
        assert config.origin
        notice(f"{path} is missing. Downloading it from data.origin. To use your own data, set data.train.")
        corpus = opener.join(opener.open(config.origin.source), "origin")
        wanted = _downloads(config)[path]
        documents = tqdm(islice(corpus.documents(), wanted.start, wanted.stop), total=len(wanted), disable=None)
        with FileLock(f"{path}.lock"):
            if not path.exists():
                _download(map(record_format.to_record, documents), path)
        Path(f"{path}.lock").unlink(missing_ok=True)


def _download(records: Iterable[Any], path: Path) -> None:
    partial = Path(f"{path}.partial")
    with open(partial, "wb") as file:
        file.writelines(orjson.dumps(record) + b"\n" for record in records)
        file.flush()
        os.fsync(file.fileno())
    write_atomically(Path(f"{path}.download.json"), json.dumps(_receipt_for(partial)))
    partial.replace(path)


def _receipt_for(path: Path) -> dict[str, int]:
    return {"bytes": path.stat().st_size, "modified": path.stat().st_mtime_ns}


def remove_downloads(config: DataConfig) -> list[Path]:
    """Remove the files that are still as they were downloaded, and return them."""
    removed: list[Path] = []
    for path in _downloads(config):
        receipt = Path(f"{path}.download.json")
        if not path.exists() or (receipt.exists() and _receipt_for(path).items() <= read_json(receipt).items()):
            removed += filter(Path.exists, (path, Path(f"{path}.partial"), receipt))
    for path in removed:
        path.unlink()
    return removed
