"""The order of the batches: each target once, well mixed, and the same after any stop."""

import gzip
import random
from collections import Counter
from itertools import count

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpora import UNRELATED, as_jsonl, corpus_of, fill, splits_of, take, targets_of
from fixtures import assert_same_run, prose, series, write_jsonl

from checkpoint import Stage
from config import UserError
from data import corpus as corpus_module
from data.readers import file
from training import Trainer, train_model

pytestmark = pytest.mark.usefixtures("scaled_down")
KINDS = ["jsonl", "gzip", "both", "chat", "tokens"]


def numbered(tmp_path, kind, total=8000, **settings):
    """A corpus whose targets, apart from special tokens, are the ids from 1 to `total`, each once."""
    edges = [1, *sorted(random.Random(0).sample(range(2, total), total // 12)), total + 1]
    texts = [" ".join(f"w{n}" for n in range(start, min(end, total + 1))) for start, end in zip(edges, edges[1:])]  # noqa: B905
    if kind == "tokens":
        np.arange(total + 1, dtype=np.uint16).tofile(tmp_path / "a.bin")
    elif kind == "chat":
        settings["format"] = "chat"
        write_jsonl(tmp_path / "a.jsonl", [{"prompt": "w0", "response": text} for text in texts])
    else:
        plain = {"jsonl": len(texts), "gzip": 0, "both": len(texts) // 2}[kind]
        packed = gzip.compress(as_jsonl(texts[plain:]).encode())
        fill(tmp_path, {"a.jsonl": as_jsonl(texts[:plain]), "b.jsonl.gz": packed})
    return [corpus_of(tmp_path, **settings)]


def counted(batches):
    return Counter(token for token in targets_of(batches) if token < 70_000)


def shape_for(kind):
    return (4, 128 if kind == "chat" else 32)


@pytest.mark.parametrize("kind", KINDS)
def test_each_epoch_has_each_target_once_and_cuts_elsewhere(tmp_path, words, kind, monkeypatch):
    monkeypatch.setattr(corpus_module, "SHARDS_AT_ONCE", 2)
    batches = take(numbered(tmp_path, kind), words, shape=shape_for(kind), epochs=2)
    assert counted(batches) == dict.fromkeys(range(1, 8001), 2)
    epochs = [cursors[0].epochs for _, _, cursors in batches]
    assert epochs == sorted(epochs) and epochs[-2] < epochs[-1] == 2
    is_buffered = kind in ("gzip", "both")  # far ahead, at this scale
    assert is_buffered or max(abs(each - 2 * (n + 1) / len(epochs)) for n, each in enumerate(epochs)) < 0.25
    pairs = [pair for tokens, targets, _ in batches for rows in zip(tokens, targets) for pair in zip(*rows)]  # noqa: B905
    assert all(before + 1 == after for before, after in pairs if 0 < before < 70_000 > after > 0)
    rows = [tuple(row) for _, targets, _ in batches for row in targets]
    assert len(set(rows)) > 0.95 * len(rows)


@pytest.mark.parametrize("kind", KINDS)
def test_batches_depend_on_the_seed_but_on_neither_stops_nor_workers(tmp_path, words, kind, monkeypatch):
    monkeypatch.setattr(corpus_module, "SHARDS_AT_ONCE", 2)
    corpora, shape = numbered(tmp_path, kind, 5000, workers=0), (16, shape_for(kind)[1])
    straight = take(corpora, words, shape=shape, epochs=2)
    corpora[0].config.workers = 3
    assert straight == take(corpora, words, shape=shape, epochs=2)
    assert straight[:2] != take(corpora, words, 2, shape, seed=2)
    for step, (_, _, cursors) in enumerate(straight):
        assert take(corpora, words, 2, shape, cursors=cursors, epochs=2) == straight[step + 1 : step + 3]


@pytest.mark.parametrize("kind", KINDS)
def test_branches_with_other_seeds_batches_and_contexts_finish_the_epoch_exactly(tmp_path, words, kind):
    corpora, factor = numbered(tmp_path, kind), 4 if kind == "chat" else 1
    batches = take(corpora, words, 7, (4, 32 * factor))
    batches += take(corpora, words, 3, (3, 50 * factor), seed=2, cursors=batches[-1][2])
    batches += take(corpora, words, None, (5, 27 * factor), seed=3, cursors=batches[-1][2], epochs=1)
    assert counted(batches) == dict.fromkeys(range(1, 8001), 1)
    following = [take(corpora, words, 1, shape_for(kind), seed, batches[-1][2]) for seed in (3, 4)]
    assert following[0][0][0] != following[1][0][0]


def test_a_corpus_that_is_smaller_than_a_batch_repeats(words):
    ((_, targets, cursors),) = take([corpus_of({"inline": "w1 w2 w69999"})], words, 1)
    assert [sorted(row)[-4:] for row in targets] == [[1, 2, 69_999, words.eos_id]] * 4 and cursors[0].epochs == 4


def test_a_failed_worker_is_an_error(tokenizer, monkeypatch):
    monkeypatch.setattr(type(tokenizer), "encode_batch", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        take([corpus_of({"inline": prose(9)})], tokenizer, 1)


def sorted_topics(folder, kind):
    """200 kB in ten topics. Each word says its topic, and documents have four or five words, as a thousandth should."""
    rng = random.Random(0)
    texts = [
        " ".join(f"w{topic * 1000 + rng.randrange(1000)}" for _ in range(5))
        for topic in range(10, 20)
        for _ in range(450)
    ]
    folder.mkdir()
    if kind == "parquet":
        pq.write_table(pa.table({"text": texts}), folder / "a.parquet")
    elif kind == "text":
        fill(folder, {"a.txt": "\n<|endoftext|>\n".join(texts)})
    else:
        files, pack = {
            "jsonl": (1, bytes),
            "files": (500, bytes),
            "gzip": (1, gzip.compress),
            "20 gzip": (20, gzip.compress),
        }[kind]
        size = len(texts) // files
        fill(folder, {f"{n:03}.jsonl": pack(as_jsonl(texts[n * size :][:size]).encode()) for n in range(files)})
    return str(folder)


@pytest.mark.parametrize("kind", ["jsonl", "files", "text", "parquet", "gzip", "20 gzip"])
def test_batches_and_samples_of_sorted_data_hold_nearly_all_topics(tmp_path, words, kind, monkeypatch):
    monkeypatch.setattr(corpus_module, "DOCUMENT_OVERHEAD", 0)
    splits = splits_of(sorted_topics(tmp_path / "data", kind))
    batches = take(splits.train, words, 20, (32, 8))
    topics = [len({token // 1000 for token in targets_of([batch]) if token < 70_000}) for batch in batches]
    assert np.mean(topics) >= 9
    for texts in (splits.tokenizer_sample(20_000), splits.validation[0].documents()):
        assert len({text[:3] for text in texts}) >= 9
    assert splits.estimate_tokens(words) == pytest.approx(4500 * 7, rel=0.2)


def test_a_large_archive_starts_without_being_unpacked_whole_and_is_read_once(tmp_path, words, monkeypatch):
    monkeypatch.setattr(corpus_module, "SHARDS_AT_ONCE", 2)
    content = as_jsonl(f"w{n} w{n + 1} w{n + 2}" for n in range(12_000)).encode()
    unpacked, readinto = [], file.Unpacked.readinto
    monkeypatch.setattr(file.Unpacked, "readinto", lambda *given: unpacked.append(readinto(*given)) or unpacked[-1])
    corpus = corpus_of(fill(tmp_path, {"a.jsonl.gz": gzip.compress(content)}), workers=0)
    take([corpus], words, 1)
    assert sum(unpacked) < len(content) / 8
    unpacked.clear()
    take([corpus], words, shape=(64, 32), epochs=1)
    assert sum(unpacked) == len(content)


def mixture(**weights):
    texts = {name: [f"w{10 * ord(name) + n % 7} " * (3 + n % 5) for n in range(99)] for name in weights}
    sources = [{"inline": texts[name], "weight": weight, "name": name} for name, weight in weights.items()]
    return splits_of(sources, UNRELATED).train


def shares(batches):
    counts = Counter(chr(token // 10) for token in targets_of(batches) if token < 70_000)
    return {name: pytest.approx(count / counts.total(), abs=0.03) for name, count in counts.items()}


def test_a_mixture_is_by_tokens_and_follows_its_stages_from_any_step(words):
    def stages(step):
        plan = [Stage(1, 32, 4)] * 10 + [Stage(11, 32, 8, {"a": 0})] * 10 + [Stage(21, 32, 6, {"b": 3, "c": 0})] * 99
        return iter(plan[step:])

    corpora = mixture(a=3, b=1, c=1)
    straight = take(corpora, words, 30, stages=stages(0))
    assert [len(tokens) for tokens, _, _ in straight] == [4] * 10 + [8] * 10 + [6] * 10
    assert shares(straight[:10]) == {"a": 0.6, "b": 0.2, "c": 0.2}
    assert shares(straight[10:20]) == {"b": 0.5, "c": 0.5} and shares(straight[20:]) == {"a": 0.5, "b": 0.5}
    for step in (5, 10, 11, 20, 25):
        assert take(corpora, words, 4, cursors=straight[step - 1][2], stages=stages(step)) == straight[step : step + 4]


def weighted(a=3, b=1):
    return [{"inline": prose(30, seed), "weight": w, "name": name} for seed, name, w in ((2, "a", a), (3, "b", b))]


def test_a_staged_run_resumes_exactly_and_each_data_curve_moves(configure):
    stages = [{"start": 0.3, "batch_size": 6, "weights": {"a": 0}}, {"start": 0.7}]
    straight, broken = (configure(name, data__train=weighted(), training__stages=stages) for name in "ab")
    results = train_model(straight)
    Trainer(broken, stop_at=6).fit()
    train_model(broken)
    assert_same_run(straight, broken)
    curves = [name for name in results if name.startswith("data/")]
    assert len(curves) == 4 and all(len({value for _, value in series(straight, name)}) > 1 for name in curves)
    for weights, message in (({"c": 1}, "'c', but data.train has a, b"), ({"a": 0, "b": 0}, "every source")):
        with pytest.raises(UserError, match=message):
            Trainer(configure("c", data__train=weighted(), training__stages=[{"start": 0.5, "weights": weights}]))


def test_a_branch_with_a_new_mixture_keeps_the_known_places(configure):
    parent = Trainer(configure("parent", data__train=weighted(), training__max_steps=3))
    parent.fit()
    train = [{"inline": prose(9, 4), "weight": 1}, *weighted(1, 5)[::-1]]
    cursors = Trainer(configure(data__train=train, training__resume_from=parent.config.run_dir)).plan.cursors
    assert [each.place for each in cursors] == [None, *(each.place for each in parent.progress.cursors[::-1])]
    assert not any(each.tokens for each in cursors)
    with pytest.raises(UserError, match=r"weights in data.train were \[3.0, 1.0\]"):
        Trainer(configure("parent", data__train=weighted(1, 1), training__max_steps=3))


def test_bad_records_count_once_and_stop_the_stream_at_their_shard(tmp_path, tokenizer):
    records = [{"text": None} if n % 100 == 0 else text for n, text in zip(count(), prose(300))]
    path = write_jsonl(tmp_path / "a.jsonl", records)
    batches = take([corpus_of(path, on_bad_record="skip")], tokenizer, shape=(64, 32), epochs=2)
    assert batches[0][2][0].bad < batches[-1][2][0].bad == 3
    with pytest.raises(UserError, match=r"a.jsonl, line \d?0?1: the field 'text' must be a string"):
        take([corpus_of(path)], tokenizer, shape=(64, 32), epochs=1)


def test_a_million_workers_are_refused():
    with pytest.raises(UserError, match="data.workers.*64"):
        corpus_of({"inline": "a"}, workers=1_000_000)
