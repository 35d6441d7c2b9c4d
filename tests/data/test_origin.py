"""What `prepare.py` downloads and reports."""

import os
from pathlib import Path

import pytest
from corpora import documents_of
from fixtures import prose, write_jsonl

from data import RecordFormat
from data.origin import download_missing, remove_downloads
from experiments.dry_run import dry_run
from experiments.preparation import prepare
from training import train_model

TEXTS = prose(90)


@pytest.fixture
def with_origin(configure, tmp_path):
    texts = prose(2600, sentences=(1, 1))
    source = write_jsonl(tmp_path / "origin.jsonl", texts)
    return texts, configure(
        data__train=tmp_path / "dataset/train.jsonl",
        data__validation=tmp_path / "dataset/test.jsonl",
        data__origin={"source": source, "train_documents": 2500, "validation_documents": 10},
    )


def test_a_download_resumes_is_disjoint_and_is_cleaned(with_origin, monkeypatch):
    texts, config = with_origin
    written = []
    monkeypatch.setattr("data.readers.file.PART_BYTES", 2000)
    monkeypatch.setattr(RecordFormat, "to_record", lambda _, text: written.append(text) or {"text": text})
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(RecordFormat, "to_record", lambda _, text: 1 / 0 if text == texts[1500] else {"text": text})
        download_missing(RecordFormat(config))
    assert not os.path.exists(config.data.train)
    train_model(config)
    assert texts[1400] not in written and texts[1500] in written
    assert (documents_of(config.data.validation), documents_of(config.data.train)) == (texts[:10], texts[10:2510])

    folder = Path(config.data.train).parent
    (folder / "notes.txt").write_text("mine")
    write_jsonl(Path(config.data.validation), ["edited by hand"])
    remove_downloads(config.data)
    assert {path.name for path in folder.iterdir()} == {"notes.txt", "test.jsonl", "test.jsonl.download.json"}


def test_a_dry_run_downloads_nothing(with_origin, tmp_path):
    assert "12 steps, 1,536 tokens" in " ".join(dry_run(with_origin[1]))
    assert [path.name for path in tmp_path.iterdir()] == ["origin.jsonl"]


def test_prepare_reports_and_its_tokenizer_is_reused(configure, tmp_path, capsys):
    train = write_jsonl(tmp_path / "t.jsonl", [*TEXTS, {"text": 7}])
    config = configure(
        data__train=train,
        data__validation={"inline": [TEXTS[3], "new"]},
        data__on_bad_record="skip",
        tokenizer__file=None,
    )
    report = " ".join(" ".join(prepare(config)).split())
    assert f"documents 89 bytes {sum(len(text.encode()) for text in TEXTS if text != TEXTS[3]):,}" in report
    assert "bad records 1" in report and "copies: 1 training documents" in report
    assert train_model(config)["data/bad_records"] == 1
    assert capsys.readouterr().err.count("Training a tokenizer") == 1
