"""Stopped runs of older formats go on, and are scored only on text that they never trained on.

The older releases wrote `released/tokens` and `released/runs.json`, the latter with the small units below. For each
corpus it holds what a checkpoint stored, and a digest of each document that was validated on.
"""

import hashlib
import json
from pathlib import Path

import pytest
from corpora import documents, fill, splits_of, take

from data import Cursor, migration
from data.readers import file
from tokenizer import Tokenizer, adopt_tokenizer
from training import Trainer

FOLDER = Path(__file__).parent / "released"
RUNS = json.loads((FOLDER / "runs.json").read_text())
# Their samples came from files that cannot seek, or their rows were read otherwise, so their choice is not known.
UNKNOWN = {1: {"hub", "chat"}, 2: {"whole files", "compressed", "parquet", "table", "hub", "mixture"}, 3: set()}


@pytest.fixture(autouse=True)
def small_units(monkeypatch):
    monkeypatch.chdir(FOLDER)
    monkeypatch.setattr(file, "PART_BYTES", 900)
    monkeypatch.setattr(migration, "SAMPLE_LENGTH", 5000)


def digests(corpora):
    texts = ["\0".join(corpus.format.texts(each)) for corpus in corpora for each in corpus.documents()]
    return {hashlib.sha256(text.encode()).hexdigest()[:12] for text in texts}


def stored_by(run, version):
    if version == 2:  # which read as format 3 does, but stored no hashes
        return [
            {key: value for key, value in entry.items() if key != "held_out"} | {"version": 2}
            for entry in run["format 3"]
        ]
    return run[f"format {version}"]


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_run_goes_on_from_its_fraction_and_is_scored_on_what_it_held_out(name, version):
    run, tokenizer = RUNS[name], adopt_tokenizer(FOLDER / "tokenizer.json", {})
    splits = splits_of(**run["data"], stored=stored_by(run, version))
    assert splits.known == stored_by(run, version)
    summary, held_out = splits.summary(tokenizer, 32), set(run[f"held out by {1 if version == 1 else 3}"])
    assert summary["order"].startswith("new") and ("unscored" in summary) == (name in UNKNOWN[version])
    held_out = digests(splits.validation) if name == "chat validation" else held_out  # the user's own rows
    assert digests(splits.validation) <= held_out and ("unscored" in summary or digests(splits.validation) == held_out)
    assert name == "chat validation" or not digests(splits.train) & digests(splits.validation)

    cursors = [Cursor.from_json(cursor) for cursor in run["cursors"]]
    ((_, _, after),) = take(splits.train, tokenizer, 1, (1, 32), cursors=cursors)
    assert (
        not splits.train[0].has_size
        or 0 <= sum(b.epochs - a.epochs for a, b in zip(cursors, after, strict=True)) < 0.15
    )

    again = splits_of(**run["data"], stored=splits.state())
    assert again.known == again.state() == splits.state() and "order" not in again.summary(tokenizer, 32)
    assert documents(again.validation) == documents(splits.validation)


@pytest.mark.parametrize("version", [1, 3])
def test_other_data_is_not_taken_for_an_older_runs(tmp_path, version):
    path = fill(tmp_path, {"a.jsonl": (FOLDER / "a.jsonl").read_text() + '{"text": "more"}'})
    assert splits_of(path, stored=stored_by(RUNS["jsonl"], version)).known == [{}]


def test_a_small_corpus_that_cannot_seek_was_its_own_sample(monkeypatch):
    monkeypatch.setattr(migration, "SAMPLE_LENGTH", 32_000_000)
    plain, packed = (
        splits_of(**RUNS[name]["data"], stored=stored_by(RUNS[name], 2)) for name in ("jsonl", "compressed")
    )
    assert documents(packed.validation) == documents(plain.validation) != []


def test_an_older_token_folder_opens_with_its_tokenizer_and_its_held_out_text(configure):
    trainer = Trainer(
        configure(data={"train": "tokens"}, tokenizer={}, training__num_epochs=1, training__batch_size=64)
    )
    held_out = [
        json.loads(line)["text"] for line in (FOLDER / "tokens/train-held-out.jsonl").read_text("utf-8").splitlines()
    ]
    assert trainer.tokenizer.fingerprint == Tokenizer.load(FOLDER / "tokens").fingerprint
    assert documents(trainer.plan.splits.validation) == held_out
    assert (
        trainer.fit()["train/tokens"]
        == json.loads(Path("tokens/token_files.json").read_text())["corpora"][0]["tokens"] - 1
    )
