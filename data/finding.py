"""Finding the data files that a path, a folder or a glob names."""

import glob
import os
import re
from functools import cache
from pathlib import Path

from checkpoint.run_folder import MARKER, RUN_FILES
from config import UserError
from data.readers import COLUMNAR_ENDINGS, READERS
from data.readers.file import File, ending_of
from data.sources import ReadOptions

TOKEN_MANIFEST = "token_files.json"  # marks a folder that `prepare.py --tokenize` wrote
WRITTEN_BY_A_RUN = {*RUN_FILES, "provenance.jsonl", "checkpoints", "tensorboard", "exports", "wandb", "cache"}
METADATA_FILE = re.compile(
    r"(?i)(readme|licen[cs]e)(\.(md|txt|rst))?|cache-\w+\.arrow|.*\.(partial|lock)"
    r"|(dataset_(infos?|dict)|state|tokenizer(_\w+)?|package(-lock)?|.*config|.*\.download)\.json"
)
OTHER_SPLIT = re.compile(r"(?i)(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])")


def list_files(pattern: str, tokenizer_file: str | None = None) -> tuple[list[Path], list[Path]]:
    """Return the files that a pattern matches, and those in the folders that it matches, but none that a run wrote."""
    pattern = os.path.expanduser(pattern)
    if os.path.exists(pattern) and not os.path.isdir(pattern):
        return [Path(pattern)], []
    # Brackets are a character class if that finds anything, and else part of the name.
    matches = [pattern] if os.path.isdir(pattern) else glob.glob(pattern, recursive=True)
    matches = matches or glob.glob(pattern.replace("[", "[[]"), recursive=True)
    if not matches:
        raise UserError(f"{pattern} does not exist. Relative paths start from {Path.cwd()}.")
    base = _base_of(pattern)
    outputs = {base / name for name in WRITTEN_BY_A_RUN} if (base / MARKER).exists() else set()
    tokenizer = Path(tokenizer_file or "").expanduser()

    @cache
    def is_output_folder(folder: Path) -> bool:
        if folder in (base, folder.parent):
            return False
        is_marked = (folder / MARKER).exists() or (folder / TOKEN_MANIFEST).exists()
        return is_marked or folder in outputs or is_output_folder(folder.parent)

    def is_data(path: Path) -> bool:
        is_tokenizer = path.name == tokenizer.name and path.resolve() == tokenizer.resolve()
        is_output = path.suffix == ".shard" or path in outputs or is_output_folder(path.parent)
        return path.is_file() and not is_tokenizer and not is_output

    folders = filter(os.path.isdir, matches)
    inside = {Path(folder, name) for folder in folders for name in glob.glob("**", root_dir=folder, recursive=True)}
    return sorted(filter(is_data, map(Path, matches))), sorted(filter(is_data, inside))


def choose_files(files: list[Path], any_text: bool) -> list[Path]:
    """Return the data among a folder's files. With `any_text`, that includes source code and all other text."""
    files = [path for path in files if not METADATA_FILE.fullmatch(path.name)]
    known = [path for path in files if ending_of(path) in (*READERS, *COLUMNAR_ENDINGS, ".txt", ".md")]
    tokens = [path for path in files if ending_of(path) == ".bin"]
    if tokens and not known:
        return tokens
    others = set(files) - set(known) - set(tokens) if any_text else ()
    return known + [path for path in others if not File(path, ReadOptions()).is_binary]


def find_files(pattern: str) -> list[Path]:
    """Return the files of rows that a path, a folder or a glob names."""
    named, inside = list_files(pattern)
    files = sorted({*named, *choose_files(inside, any_text=False)})
    if not files:
        raise UserError(f"{pattern} holds no data files.")
    return files


def without_other_splits(files: list[Path], pattern: str) -> list[Path]:
    """Leave out the test and validation splits that a folder or a glob has brought along without naming them."""
    base = _base_of(os.path.expanduser(pattern))
    named = set(OTHER_SPLIT.findall(os.path.expanduser(pattern).removeprefix(str(base))))
    names = {path: path.parts[len(base.parts) :] for path in files}
    all_names = {name for path in files for name in names[path]}

    def is_split(name: str, has_records: bool) -> bool:
        """Tell `wiki.test.raw` beside `wiki.train.raw` from `the_turing_test.txt` and `test_model.py`."""
        if set(OTHER_SPLIT.findall(name)) <= named:
            return False
        is_bare = not re.search("[a-zA-Z]", OTHER_SPLIT.sub("", name.partition(".")[0].replace("-of-", "")))
        return has_records or is_bare or OTHER_SPLIT.sub("train", name) in all_names

    endings = (*READERS, *COLUMNAR_ENDINGS, ".bin")
    return [path for path in files if not any(is_split(name, ending_of(path) in endings) for name in names[path])]


def _base_of(pattern: str) -> Path:
    """Return the folder that a pattern names before any wildcard."""
    return next(folder for folder in (Path(pattern), *Path(pattern).parents) if folder.is_dir())
