"""The cache saves work, and never changes a batch."""

import errno
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from corpora import UNRELATED, splits_of, take
from fixtures import finish, prose, start, wait_for, write_jsonl

from config import TokenizerConfig
from data import corpus as corpus_module
from data.shards import Cache
from experiments.dry_run import dry_run
from tokenizer import Tokenizer, train_tokenizer
from training import train_model

pytestmark = pytest.mark.usefixtures("scaled_down")
TEXTS = prose(300)


@pytest.fixture
def tokenized(monkeypatch):
    """All texts that have been tokenized."""
    texts, encode = [], Tokenizer.encode_batch
    monkeypatch.setattr(Tokenizer, "encode_batch", lambda self, batch: texts.extend(batch) or encode(self, batch))
    return texts


@pytest.fixture
def run(tmp_path, tokenizer):
    path = write_jsonl(tmp_path / "a.jsonl", TEXTS)

    def take_two_epochs(most_bytes=1e9, validation=UNRELATED, tokenizer=tokenizer, **options):
        cache = Cache(tmp_path / "cache", most_bytes) if most_bytes else None
        return take(splits_of(path, validation).train, tokenizer, shape=(64, 32), epochs=2, cache=cache, **options)

    return take_two_epochs


def shards(tmp_path):
    return sorted((tmp_path / "cache").glob("*.shard"))


def test_epochs_resumes_seeds_and_ranks_tokenize_nothing_again(run, tokenized):
    together = threading.Barrier(3)
    with ThreadPoolExecutor(3) as ranks:
        first, *others = ranks.map(lambda _: (together.wait(30), run())[1], range(3))
    assert others == [first, first] and run(cursors=first[5][2]) == first[6:] and run(seed=2) != first
    assert sorted(tokenized) == sorted(TEXTS)
    assert run(most_bytes=0) == first


def test_it_stays_within_its_limit_and_removes_only_its_own_files(run, tmp_path):
    expected = run()
    sizes = [path.stat().st_size for path in shards(tmp_path)]
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/mine.shard").write_text("kept")
    for limit in (10, sum(sizes) * 0.7):
        assert run(limit) == expected and sum(path.stat().st_size for path in shards(tmp_path)) <= limit
    assert 1 < len(shards(tmp_path)) <= len(sizes) and (tmp_path / "cache/mine.shard").read_text() == "kept"


def test_damaged_files_and_a_folder_that_vanishes_change_nothing(run, tmp_path, monkeypatch):
    expected = run()
    one, two, three, *_ = shards(tmp_path)
    one.write_bytes(one.read_bytes()[:-100])
    two.write_bytes(two.read_bytes()[:900] + b"\1\1\1\1" + two.read_bytes()[904:])
    three.write_bytes(b"")
    assert run() == expected
    shutil.rmtree(tmp_path / "cache")
    save = np.savez
    monkeypatch.setattr(
        np, "savez", lambda *given, **arrays: shutil.rmtree(tmp_path / "cache") or save(*given, **arrays)
    )
    assert run() == expected


def test_a_full_or_unusable_disk_changes_nothing(run, tmp_path, monkeypatch):
    def fill_the_disk(file, **_):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    expected = run(most_bytes=0)
    (tmp_path / "cache").write_text("not a folder")
    assert run() == expected
    (tmp_path / "cache").unlink()
    monkeypatch.setattr(np, "savez", fill_the_disk)
    assert run() == expected and not list((tmp_path / "cache").glob("*.shard*"))


KILLED = """
import sys, time, numpy, pathlib
from data.shards import Cache
from data.corpus import Shard
from data.records import Encoded
numpy.savez = lambda file, **_: (file.write(b"half"), file.flush(), time.sleep(200))
Cache(pathlib.Path(sys.argv[1]), 1e9).get(sys.argv[2], lambda: Shard(Encoded(*[numpy.ones(1, int)] * 4), 0, 1, True))
"""


def test_a_writer_that_is_killed_with_the_lock_leaves_nothing_in_the_way(run, tmp_path):
    expected = run()
    path = shards(tmp_path)[0]
    path.unlink()
    writer = start("-c", KILLED, path.parent, path.stem)
    wait_for(path.with_suffix(".shard.partial").exists, writer)
    writer.kill()
    finish(writer, writer.wait())
    assert run() == expected and path.exists() and not path.with_suffix(".shard.partial").exists()


def test_it_never_serves_other_data_another_tokenizer_or_what_is_now_validated_on(run, tmp_path, monkeypatch):
    monkeypatch.setattr(corpus_module, "FINGERPRINT_BYTES", 0)  # so that, as in a large file, an edit is not sampled
    before = run()
    other = train_tokenizer(TEXTS[:20], TokenizerConfig(vocab_size=300))
    for change in ({"tokenizer": other}, {"validation": {"inline": TEXTS[:9]}}):
        assert before != run(**change) == run(most_bytes=0, **change)
    path = tmp_path / "a.jsonl"
    status = path.stat()
    path.write_text(path.read_text().replace("(0.150)", "(9.999)"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert before != run() == run(most_bytes=0)


def test_it_is_in_the_run_folder_unless_runs_share_it_and_a_dry_run_writes_none(configure, tmp_path):
    list(dry_run(configure(data__cache_dir=tmp_path / "shared")))
    assert not list(tmp_path.iterdir())
    train_model(own := configure("own", training__max_steps=1))
    assert list(Path(own.run_dir).glob("cache/*.shard"))
    written = set()
    for seed in (1, 2):
        train_model(configure(f"{seed}", seed=seed, data__cache_dir=tmp_path / "shared", training__max_steps=1))
        written |= {(path.name, path.stat().st_ino) for path in tmp_path.glob("shared/*.shard")}
    assert len(written) == 1 and not (tmp_path / "1/cache").exists()
