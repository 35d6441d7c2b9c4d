"""Tokenized shards on the disk. Whatever happens to the folder, the worst result is that a shard is made again."""

import os
import re
import shutil
import zipfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from data.corpus import Shard
from data.records import Encoded

OWN_FILE = re.compile(r"[0-9a-f]{64}\.shard(\.partial)?")


class Cache:
    """A folder that ranks and runs may share. The shards that were used longest ago make room for new ones."""

    def __init__(self, folder: Path, most_bytes: float) -> None:
        self.folder = folder
        self.most_bytes = most_bytes

    def get(self, name: str, make: Callable[[], Shard]) -> Shard:
        """Return the shard with this hash as its name. Whoever holds the lock makes it, and the others wait."""
        path = self.folder / f"{name}.shard"
        shard = _read(path)
        if shard:
            return shard
        with ExitStack() as stack:
            with suppress(OSError, NotImplementedError):  # a disk that is full, read-only or without locks
                self.folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(self.folder / f".lock-{name[0]}"))
            shard = _read(path)
            if shard is None:
                shard = make()
                with suppress(OSError):
                    self._write(path, shard)
        return shard

    def _write(self, path: Path, shard: Shard) -> None:
        arrays: dict[str, Any] = shard.content._asdict() | {"place": np.array(shard[1:], float)}
        arrays["is_learned"] = np.packbits(arrays["is_learned"])
        if not self._make_room(sum(array.nbytes for array in arrays.values()) + 2000):  # with the file's headers
            return
        partial = path.with_suffix(".shard.partial")
        try:
            with open(partial, "wb") as file:
                np.savez(file, **arrays)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def _make_room(self, needed: int) -> bool:
        files = [(entry.stat(), entry.path) for entry in os.scandir(self.folder) if OWN_FILE.fullmatch(entry.name)]
        used = sum(status.st_size for status, _ in files)
        most = min(self.most_bytes, (used + shutil.disk_usage(self.folder).free) / 4)  # the rest is for checkpoints
        for status, path in sorted(files, key=lambda file: file[0].st_mtime_ns):
            if used + needed <= most:
                break
            Path(path).unlink(missing_ok=True)
            used -= status.st_size
        return used + needed <= most


def _read(path: Path) -> Shard | None:
    """Return None for a file that is missing, or that fails its checksums."""
    try:
        with open(path, "rb") as file, np.load(file, allow_pickle=False) as arrays:
            ids = arrays["ids"]
            is_learned = np.unpackbits(arrays["is_learned"], count=len(ids)).view(bool)
            encoded = Encoded(ids, arrays["lengths"], is_learned, arrays["is_cut"])
            start, end, is_last, bad, repaired = arrays["place"].tolist()
    except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile):
        return None
    with suppress(OSError):
        os.utime(path)
    return Shard(encoded, start, end, bool(is_last), int(bad), int(repaired))
