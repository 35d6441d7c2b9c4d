"""Downloading the files that `data.origin` describes. A receipt beside each marks it as a download."""

import json
import os
from collections import Counter
from itertools import islice
from pathlib import Path

import orjson
from filelock import FileLock
from tqdm import tqdm

from checkpoint import write_atomically
from config import DataConfig, UserError, notice, read_json
from data.corpus import Corpus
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
        with FileLock(f"{path}.lock"):
            if not path.exists():
                _download(corpus, _downloads(config)[path], path)
        Path(f"{path}.lock").unlink(missing_ok=True)


def _download(corpus: Corpus, wanted: range, path: Path) -> None:
    """Write the wanted documents to a partial file. The receipt notes each part that is done, for a resume."""
    partial = Path(f"{path}.partial")
    receipt = Path(f"{path}.download.json")
    origin = f"{corpus.fingerprint} {wanted}"
    noted = read_json(receipt) if receipt.exists() and partial.exists() else {}
    if noted.get("origin") != origin:
        noted = {"origin": origin, "parts": 0, "documents": 0, "bytes": 0}
    write_atomically(receipt, json.dumps(noted))
    parts = ((source, part) for source in corpus.sources for part in range(source.parts))
    with open(partial, "ab") as file, tqdm(initial=noted["documents"], total=wanted.stop, disable=None) as bar:
        file.seek(file.truncate(noted["bytes"]))
        for source, part in islice(parts, noted["parts"], None):
            for document in islice(corpus.read(source, part, Counter()), wanted.stop - noted["documents"]):
                if noted["documents"] in wanted:
                    file.write(orjson.dumps(corpus.format.to_record(document)) + b"\n")
                noted["documents"] += 1
                bar.update()
            file.flush()
            os.fsync(file.fileno())
            noted |= {"parts": noted["parts"] + 1, "bytes": file.tell()}
            write_atomically(receipt, json.dumps(noted))
            if noted["documents"] == wanted.stop:
                break
    write_atomically(receipt, json.dumps(noted | {"modified": partial.stat().st_mtime_ns}))
    partial.replace(path)


def remove_downloads(config: DataConfig) -> list[Path]:
    """Remove the files that are still as they were downloaded, and return them."""
    removed: list[Path] = []
    for path in _downloads(config):
        receipt = Path(f"{path}.download.json")
        noted = read_json(receipt) if receipt.exists() else {}
        as_downloaded = (noted.get("bytes"), noted.get("modified"))
        if noted and (not path.exists() or (path.stat().st_size, path.stat().st_mtime_ns) == as_downloaded):
            removed += filter(Path.exists, (path, Path(f"{path}.partial"), receipt))
    for path in removed:
        path.unlink()
    return removed
