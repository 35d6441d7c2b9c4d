"""`prepare.py --tokenize`: write each shard of the training text as a token file."""

import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from tqdm import trange

from checkpoint import write_atomically
from config import Config, UserError, read_json
from data import Corpus
from data.corpus import permutation
from data.finding import TOKEN_MANIFEST
from data.shards import ShardLoader
from data.sources import ReadOptions
from data.token_files import TokenFile, make_header
from experiments.preparation import plan_data
from tokenizer import Tokenizer


def tokenize(config: Config, folder: Path) -> Iterator[str]:
    """Write or finish the folder, and say what it holds."""
    if config.data.format == "chat" or config.grpo:
        raise UserError("Token files have no loss mask, so chat data cannot be tokenized ahead. Train on it directly.")
    is_foreign = not (folder / TOKEN_MANIFEST).exists() and any(path.name[0] != "." for path in folder.glob("*"))
    if is_foreign or folder.is_file() or folder.resolve() == Path(config.run_dir).expanduser().resolve():
        raise UserError(f"{folder} is the run folder, or is in use and was not written by --tokenize. Name a new one.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / ".lock", timeout=0):
            corpora = _write_folder(config, folder)
    except Timeout:
        raise UserError(f"Another `prepare.py --tokenize` is writing {folder}.") from None
    for each in corpora:
        tokens = sum(TokenFile(folder / name, ReadOptions()).stop for name in each["files"])  # which checks them
        yield f"{each['name']}: {tokens:,} tokens in {len(each['files']):,} files"
    yield f"To train on them: --set data.train={folder}"


def _write_folder(config: Config, folder: Path) -> list[dict[str, Any]]:
    plan = plan_data(config)
    splits = plan.splits
    if any(corpus.holds_ids for corpus in splits.train):
        raise UserError("data.train already holds token files. --tokenize needs text.")
    recipe = [plan.tokenizer.fingerprint]
    recipe += [f"{each.fingerprint} {each.weight} {each.left_out}" for each in splits.train]
    path = folder / TOKEN_MANIFEST
    if not path.exists():
        write_atomically(path, json.dumps({"complete": False, "recipe": recipe}))
    if read_json(path).get("recipe") != recipe:
        raise UserError(f"{folder} was begun with other data or settings, or by an older release. Name a new folder.")
    for name, content in plan.tokenizer.files().items():
        write_atomically(folder / name, content)
    corpora = []
    for number, corpus in enumerate(splits.train):
        prefix = "train" if len(splits.train) == 1 else f"source-{number + 1:02d}"
        held_out = f"{prefix}-held-out.jsonl" if config.data.validation is None else None
        if held_out:
            lines = (json.dumps({"text": text}) + "\n" for text in splits.validation[number].documents())
            write_atomically(folder / held_out, "".join(lines))
        files = list(_write_corpus(corpus, plan.tokenizer, folder, prefix))
        corpora.append({"name": corpus.name, "weight": corpus.weight, "files": files, "held_out": held_out})
    write_atomically(path, json.dumps({"complete": True, "recipe": recipe, "corpora": corpora}, indent=2))
    return corpora


def _write_corpus(corpus: Corpus, tokenizer: Tokenizer, folder: Path, prefix: str) -> Iterator[str]:
    """Write the files that are missing, and yield the names of all. A file gets its name only when it is whole."""
    with ThreadPoolExecutor(4, "tokenize") as pool:
        loader = ShardLoader(corpus, tokenizer, 0, None, pool)
        for section in trange(corpus.sections, desc=corpus.name, disable=None):
            for shard in corpus.shards(section):
                path = folder / f"{prefix}-{section:06d}-{shard.number:04d}.bin"
                if not path.exists():
                    encoded = loader.tokenize(shard.content)
                    ids = encoded.reordered(permutation(len(encoded.lengths), 0)).ids
                    with open(folder / ".partial", "wb") as file:
                        file.write(make_header(ids.dtype.str, len(ids)) + ids.tobytes())
                        file.flush()
                        os.fsync(file.fileno())
                    (folder / ".partial").replace(path)
                yield path.name
