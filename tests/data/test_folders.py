"""Which files of a folder are trained on, and what happens when they change."""

import gzip
import json
import os

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from corpora import UNRELATED, as_jsonl, corpus_of, documents, documents_of, fill, splits_of
from fixtures import prose

from config import UserError
from data import find_files
from training import Trainer

TEXTS = prose(20)


def trained_on(train, validation=UNRELATED):
    return sorted(documents(splits_of(train, validation).train))


def test_a_folder_gives_all_its_text_and_the_summary_names_the_rest(tmp_path, tokenizer):
    texts = {name: f"in {name}" for name in ("a.txt", "b.rst", "c.tex", "deep/d.py", "Makefile", "license.py")}
    texts["e.html"] = "<html>in e</html>"
    others = {
        "README.md": "About",
        "package.json": "{}",
        "logo.png": b"\x89PNG\0\0",
        "empty.jsonl": "",
        "__init__.py": "",
        ".hidden": "no",
    }
    splits = splits_of(fill(tmp_path / "set [1]", texts | others | {"f.jsonl": as_jsonl(["in f"])}), UNRELATED)
    assert sorted(documents(splits.train)) == sorted([*texts.values(), "in f"])
    left_out = splits.summary(tokenizer, 32)["left out"]
    assert all(name in left_out for name in ("README.md", "package.json", "logo.png", "empty.jsonl"))
    assert documents_of(tmp_path / "set [1]/*.txt") == ["in a.txt"]
    assert [path.name for path in find_files(str(tmp_path))] == ["a.txt", "empty.jsonl", "f.jsonl"]


def test_test_and_validation_splits_are_left_out_unless_they_are_named(tmp_path):
    kept = ["contest.jsonl", "the_turing_test.txt", "test_model.py", "train.jsonl", "wiki.train.raw"]
    splits = ["dev/0.txt", "validation-00000-of-00001.jsonl", "gsm8k_test.jsonl", "wiki.test.raw", "Val.txt"]
    files = {name: as_jsonl([name]) if "json" in name else name for name in kept + splits}
    folder = fill(tmp_path / "test", files)
    assert trained_on(folder) == trained_on(f"{folder}/**/*.*") == sorted(kept)
    assert trained_on([f"{folder}/{name}" for name in splits]) == sorted(splits)
    assert trained_on(f"{folder}/dev") == ["dev/0.txt"] and len(trained_on(f"{folder}/*test*")) == 5
    assert len(documents(splits_of({"inline": "a"}, folder).validation)) == 10


def test_a_file_that_validation_names_is_left_out(tmp_path):
    folder = fill(tmp_path, {"a.txt": "one", "b.txt": "a far longer one", "c.txt": "two"})
    for train in (folder, f"{folder}/*.txt", [{"path": folder, "weight": 1}]):
        assert trained_on(train, {"b": f"{folder}/../{tmp_path.name}/b.txt"}) == ["one", "two"]


@pytest.mark.parametrize(("run", "pattern"), [("data/runs/a", "data"), ("data", "data"), ("data/a", "data/**/*.*")])
def test_a_run_never_reads_what_it_wrote(tmp_path, configure, run, pattern):
    fill(tmp_path, {"data/a.jsonl": as_jsonl(TEXTS)})
    tokenizer = {"file": str(tmp_path / "data/vocabulary.json"), "vocab_size": 280}
    changes = {"data__train": tmp_path / pattern, "data__cache_dir": tmp_path / "data/shards", "tokenizer": tokenizer}
    config = configure(run, data__validation=UNRELATED, training__max_steps=2, **changes)
    Trainer(config, stop_at=1).fit()
    resumed = Trainer(config)
    assert resumed.step == 1 and documents(resumed.plan.splits.train) == TEXTS


def test_a_saved_dataset_gives_its_rows_once(tmp_path):
    import datasets

    datasets.Dataset.from_dict({"id": range(20), "text": TEXTS}).save_to_disk(tmp_path / "set", num_shards=2)
    datasets.load_from_disk(tmp_path / "set").map(lambda row: {"text": "cached"})
    assert list((tmp_path / "set").glob("cache-*")) and documents_of(tmp_path / "set") == TEXTS
    pyarrow.feather.write_feather(pa.table({"Text": TEXTS}), tmp_path / "a.feather", chunksize=6)
    assert documents_of(tmp_path / "a.feather") == TEXTS
    (tmp_path / "a.arrow").write_bytes(next((tmp_path / "set").glob("data-*")).read_bytes()[:-90])
    with pytest.raises(UserError, match="a.arrow.*cut off"):
        documents_of(tmp_path / "a.arrow")


WRITERS = {
    "a.jsonl": lambda path, texts: path.write_text(as_jsonl(texts)),
    "a.jsonl.gz": lambda path, texts: path.write_bytes(gzip.compress(as_jsonl(texts).encode(), 0, mtime=0)),
    "a.txt": lambda path, texts: path.write_text("\n".join(texts)),
    "a.csv": lambda path, texts: path.write_text("\n".join(["text", *texts])),
    "a.json": lambda path, texts: path.write_text(json.dumps(texts)),
    "a.parquet": lambda path, texts: pq.write_table(pa.table({"text": texts}), path),
    "a.feather": lambda path, texts: pyarrow.feather.write_feather(pa.table({"text": texts}), path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_that_changes_is_noticed(tmp_path, name):
    def write(texts, time):
        WRITERS[name](tmp_path / name, texts)
        os.utime(tmp_path / name, (time, time))

    write(["one", "two"], 1)
    corpus = corpus_of(tmp_path / name, text_unit="line")
    assert next(corpus.documents()) == "one"
    write(["one", "twa"], 3)
    for reader in (corpus.documents(), corpus.shards(0)):
        with pytest.raises(UserError, match=f"{name} changed during the run"):
            list(reader)
    (tmp_path / name).unlink()
    with pytest.raises(UserError, match="changed during the run"):
        list(corpus.documents())
