"""CORE, the mean over 22 tasks by which DCLM and nanochat compare base models. It is read from nanochat's bundle."""

import csv
import io
import os
import random
import tempfile
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple
from urllib.request import urlopen
from zipfile import BadZipFile, ZipFile

import yaml
from filelock import FileLock

from config import UserError, notice
from data import read_rows
from evaluation.items import Item, read_item, to_items, with_examples
from generation.conversations import Row

BUNDLE_URL = "https://karpathy-public.s3.us-west-2.amazonaws.com/eval_bundle.zip"


class Core(NamedTuple):
    """The items of each task, and the accuracy of guessing on it."""

    tasks: dict[str, list[Item]]
    chances: dict[str, float]

    def coverage(self) -> str:
        """Say how much of CORE this is."""
        return f"{sum(map(len, self.tasks.values())):,} items of {len(self.tasks)} of the 22 tasks"


def load_core(path: str, limit: int | None) -> Core:
    """Read a folder in the bundle's layout, or without a `path` the bundle itself."""
    folder = Path(path).expanduser() if path else download_bundle()
    try:
        entries = yaml.safe_load((folder / "core.yaml").read_bytes())["icl_tasks"]
        table = csv.DictReader((folder / "eval_meta_data.csv").read_text("utf-8-sig").splitlines())
        percentages = {row["Eval Task"]: row["Random baseline"] for row in table}
        core = Core({}, {})
        for entry in entries:
            file = folder / "eval_data" / entry["dataset_uri"]
            delimiter = entry.get("continuation_delimiter", " ")
            core.tasks[entry["label"]] = read_task(file, delimiter, entry["num_fewshot"][0], limit)
            core.chances[entry["label"]] = float(percentages[entry["label"]]) / 100
    except (OSError, yaml.YAMLError, LookupError, TypeError, ValueError) as error:
        raise UserError(f"{folder} is not in the layout of CORE's bundle. {type(error).__name__}: {error}") from None
    if not core.tasks:
        raise UserError(f"core.yaml in {folder} lists no tasks.")
    return core


def read_task(file: Path, delimiter: str, shots: int, limit: int | None) -> list[Item]:
    """Read a task as nanochat does: shuffled, and with its examples drawn from within the limit."""
    rows = list(read_rows(str(file), []))
    random.Random(1337).shuffle(rows)
    items = to_items(rows[: limit and max(limit, shots + 1)], lambda record: read_item(Row(record)))
    return with_examples([item._replace(delimiter=delimiter, is_core=True) for item in items], shots, limit, file)


def download_bundle() -> Path:
    """Return the bundle's folder. One process fetches it, and it appears whole or not at all."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "firstlight", "eval_bundle")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"), tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        if folder.exists():
            return folder
        notice(f"Downloading CORE's tasks to {folder}.")
        try:
            with urlopen(BUNDLE_URL, timeout=60) as response:
                ZipFile(io.BytesIO(response.read())).extractall(scratch)  # which drops `..` and makes no links
            Path(scratch, "eval_bundle").rename(folder)
        except (OSError, HTTPException, BadZipFile) as error:
            raise UserError(f"Cannot get {BUNDLE_URL}: {error}. Try again, or unzip it and give core=FOLDER.") from None
    return folder
