import gzip
import json

import numpy as np
import pytest
import tokenizers
from fixtures import prose, write_jsonl

from config import UserError
from data import RecordFormat, corpus, open_splits
from data.shards import ShardLoader
from experiments.preparation import prepare
from experiments.tokenizing import tokenize
from tokenizer import Tokenizer
from training import Trainer, train_model

TEXTS = prose(80)


@pytest.fixture
def config(configure, tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "SHARD_BYTES", 3000)
    (tmp_path / "b.txt.gz").write_bytes(gzip.compress("\n".join(TEXTS[40:]).encode()))
    train = [write_jsonl(tmp_path / "a.jsonl", [{"text": None}, *TEXTS[:40]]), str(tmp_path / "b.txt.gz")]
    return configure("prepared", data={"train": train, "text_unit": "line", "on_bad_record": "skip"})


def read(folder, pattern="*.bin", dtype=np.uint16):
    """As llm.c's loader does."""
    ids = []
    for path in sorted(folder.glob(pattern)):
        header, tokens = np.fromfile(path, np.int32, 256), np.fromfile(path, dtype, offset=1024)
        assert header[:3].tolist() == [*((20240520, 1) if dtype == np.uint16 else (20240801, 7)), len(tokens)]
        ids += tokens.tolist()
    return ids


def test_the_folder_holds_the_training_text_and_brings_its_tokenizer_and_held_out_set(config, configure, tmp_path):
    folder = tmp_path / "tokens"
    list(tokenize(config, folder))
    splits, tokenizer = open_splits(RecordFormat(config)), Tokenizer.load(folder)
    expected = sorted(f"{text}</s>" for text in splits.train[0].documents())
    assert sorted(tokenizer.decode(read(folder)).split("<s>")[1:]) == expected and len(list(folder.glob("*.bin"))) > 1

    on_tokens = configure(data={"train": str(folder)}, tokenizer={}, training__num_epochs=1, training__batch_size=32)
    trainer = Trainer(on_tokens)
    assert trainer.tokenizer.fingerprint == tokenizer.fingerprint
    assert list(trainer.plan.splits.validation[0].documents()) == list(splits.validation[0].documents())
    assert trainer.fit()["train/tokens"] == len(read(folder)) - len(list(folder.glob("*.bin")))
    assert f"tokens {len(read(folder)) - len(list(folder.glob('*.bin'))):,}" in " ".join(
        " ".join(prepare(on_tokens, show=1)).split()
    )


def test_an_interruption_at_any_shard_gives_the_same_files(config, configure, tmp_path, monkeypatch):
    list(tokenize(config, tmp_path / "straight"))
    load, folder, loaded = ShardLoader.tokenize, tmp_path / "broken", []

    def load_one_and_die(self, documents):
        if len(loaded) > attempt:
            raise KeyboardInterrupt
        loaded.append(tuple(documents))
        return load(self, documents)

    monkeypatch.setattr(ShardLoader, "tokenize", load_one_and_die)
    for attempt in range(len(list(tmp_path.glob("straight/*.bin"))) - 1):  # noqa: B007
        with pytest.raises(KeyboardInterrupt):
            list(tokenize(config, folder))
        with pytest.raises(UserError, match="not finished"):
            open_splits(RecordFormat(configure(data__train=folder)))
    attempt += 1
    list(tokenize(config, folder))
    files = [{path.name: path.read_bytes() for path in each.glob("[!.]*")} for each in (tmp_path / "straight", folder)]
    assert len(set(loaded)) == len(loaded) > 3 and files[0] == files[1]


def test_a_mixture_keeps_its_weights_and_wide_ids_fit(configure, tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(65_537)}, "w0"))
    words.save(str(tmp_path / "wide.json"))
    train = [{"inline": ["w65536"], "weight": 3, "name": "../a"}, {"inline": ["w1"], "weight": 1, "name": "b"}]
    list(tokenize(configure(data__train=train, tokenizer__file=tmp_path / "wide.json"), tmp_path / "tokens"))
    assert read(tmp_path / "tokens", dtype=np.uint32) == [65_537, 65_536, 65_538, 65_537, 1, 65_538]
    files = sorted(map(str, tmp_path.glob("tokens/*.bin")))
    for named in (tmp_path / "tokens", tmp_path / "tokens/*.bin", files):
        corpora = open_splits(RecordFormat(configure(data__train=named))).train
        assert [(corpus.name, corpus.weight) for corpus in corpora] == [("../a", 3), ("b", 1)]
    with pytest.raises(UserError, match="weighted mixture, so it has to be the only source"):
        open_splits(RecordFormat(configure(data__train=[{"path": files, "weight": 1}, train[0]])))


def test_the_command_restores_a_lost_file_and_refuses_one_that_is_cut_off(config, tmp_path):
    report = list(tokenize(config, folder := tmp_path / "tokens"))
    first = min(folder.glob("*.bin"))
    for path in (first, folder / "train-held-out.jsonl", folder / "tokenizer.json"):
        content = path.read_bytes()
        path.unlink()
        assert list(tokenize(config, folder)) == report and path.read_bytes() == content
    first.write_bytes(first.read_bytes()[:-2])
    with pytest.raises(UserError, match="cut off"):
        list(tokenize(config, folder))


def test_nothing_is_overwritten_or_mixed_up(config, configure, tmp_path, trained_run):
    folder = tmp_path / "tokens"
    with pytest.raises(UserError, match="not written by --tokenize"):
        list(tokenize(config, tmp_path))
    with pytest.raises(UserError, match="loss mask"):
        list(tokenize(configure(data__format="chat"), folder))
    list(tokenize(configure("own", tokenizer={"vocab_size": 280}), folder))
    with pytest.raises(UserError, match="begun with other data"):
        list(tokenize(config, folder))
    assert json.loads((folder / "token_files.json").read_text())["complete"]
    with pytest.raises(UserError, match="leave tokenizer.file out"):
        train_model(configure(data__train=folder))
    with pytest.raises(UserError, match="another tokenizer than the model's"):
        train_model(configure(data__train=folder, tokenizer={}, training__init_from=trained_run))
