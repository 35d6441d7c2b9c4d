"""CORE, the mean over 22 tasks by which DCLM and nanochat compare base models. It is read from nanochat's bundle."""

import os
import random
import shutil
import tempfile
import zipfile
from http.client import HTTPException
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple
from urllib.request import urlopen

import yaml
from filelock import FileLock

from config import UserError, notice
from data import read_rows
from evaluation.items import Item, read_item, to_items, with_examples
from generation.conversations import FieldNames

BUNDLE_URL = "https://karpathy-public.s3.us-west-2.amazonaws.com/eval_bundle.zip"
TASK_COUNT = 22
PROMPT_FIELDS = FieldNames(question=("query", "context"))


class Core(NamedTuple):
    """The items of each task, with their examples, and the accuracy that guessing gets on each."""

    tasks: dict[str, list[Item]]
    chances: dict[str, float]

    def results(self, by_task: dict[str, dict[str, Any]]) -> dict[str, Any]:
        """Return the score, from each task's results. `centered` is 0 for guessing, and 1 with no mistake."""
        tasks = {}
        for label, results in by_task.items():
            chance = self.chances[label]
            tasks[label] = {key: value for key, value in results.items() if not key.startswith("normalized_")}
            tasks[label]["centered"] = (results["accuracy"] - chance) / (1 - chance)
        score = fmean(results["centered"] for results in tasks.values())
        too_long = sum(results["too_long"] for results in tasks.values())
        return {"score": score, "coverage": self.coverage(), "too_long": too_long, "tasks": tasks}

    def coverage(self) -> str:
        """Say how much of CORE this is."""
        items = sum(map(len, self.tasks.values()))
        if len(self.tasks) == TASK_COUNT:
            return f"{items:,} items of all {TASK_COUNT} tasks"
        return (
            f"{items:,} items of {len(self.tasks)} of the {TASK_COUNT} tasks, so not comparable with published scores"
        )


def load_core(path: str, limit: int | None) -> Core:
    """Read a folder in the bundle's layout, or without a `path` the bundle itself. `limit` applies to each task."""
    folder = Path(path).expanduser() if path else download_bundle()
    listing = folder / "core.yaml"
    table = folder / "eval_meta_data.csv"
    if not listing.is_file():
        raise UserError(f"{folder} has no core.yaml. CORE's folder holds that, eval_meta_data.csv and eval_data/.")
    core = Core({}, {})
    try:
        percentages = {row["Eval Task"]: row["Random baseline"] for _, row in read_rows(str(table), ["Eval Task"])}
        for task in yaml.safe_load(listing.read_bytes())["icl_tasks"]:
            file = folder / "eval_data" / task["dataset_uri"]
            shots = task["num_fewshot"][0]
            core.chances[task["label"]] = float(percentages[task["label"]]) / 100
            core.tasks[task["label"]] = read_task(file, task.get("continuation_delimiter", " "), shots, limit)
    except UserError:
        raise
    except (yaml.YAMLError, LookupError, TypeError, ValueError) as error:
        raise UserError(f"{listing} or {table.name} is not in the layout of nanochat's bundle: {error!r}") from None
    if not core.tasks:
        raise UserError(f"{listing} lists no tasks.")
    return core


def read_task(file: Path, delimiter: str, shots: int, limit: int | None) -> list[Item]:
    """The shuffle, and drawing the examples from within the limit, give each item the prompt that nanochat gives it."""
    rows = list(read_rows(str(file), []))
    random.Random(1337).shuffle(rows)
    items = to_items(rows[: limit and max(limit, shots + 1)], read_item, PROMPT_FIELDS)
    items = [item._replace(delimiter=delimiter, is_core=True) for item in items]
    return with_examples(items, shots, limit, str(file))


def download_bundle() -> Path:
    """Return the bundle's folder in the cache. It appears there whole or not at all, whichever rank fetches it."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "firstlight", "eval_bundle")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"), tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        if folder.exists():
            return folder
        notice(f"Downloading CORE's tasks to {folder}.")
        archive = Path(scratch, "bundle.zip")
        try:
            with urlopen(BUNDLE_URL, timeout=60) as response, archive.open("wb") as stream:
                shutil.copyfileobj(response, stream)
            with zipfile.ZipFile(archive) as bundle:
                bundle.extractall(Path(scratch, "files"))  # which drops each `..` and leading `/`, and makes no links
            Path(scratch, "files", "eval_bundle").rename(folder)
        except (OSError, HTTPException, zipfile.BadZipFile) as error:
            raise UserError(f"Cannot get {BUNDLE_URL}: {error}. Try again, or unzip it and give core=FOLDER.") from None
    return folder
