import gzip
import json
from itertools import count

import numpy as np
import pytest
import tokenizers
from data.text import shuffling
from fixtures import prose, write_jsonl

from config import UserError
from data import Tally, open_corpus, open_splits
from experiments import tokenizing
from experiments.preparation import prepare
from experiments.tokenizing import tokenize
from tokenizer import Tokenizer
from training import Trainer, train_model

TEXTS = prose(80)


@pytest.fixture
def config(configure, tmp_path, monkeypatch):
    monkeypatch.setattr(shuffling, "GROUP_LENGTH", 1500)
    monkeypatch.setattr(tokenizing, "FILE_TOKENS", 3000)
    monkeypatch.setattr(tokenizing, "SAVE_SECONDS", 0)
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
    assert "without 1 bad records" in next(tokenize(config, folder))
    splits, tokenizer = open_splits(config.data), Tokenizer.load(folder)
    expected = "".join(f"<s>{text}</s>" for text in splits.train[0].documents(Tally()))
    assert tokenizer.decode(read(folder)) == expected and len(list(folder.glob("*.bin"))) > 1

    on_tokens = configure(data={"train": str(folder)}, tokenizer={}, training__num_epochs=1, training__batch_size=32)
    trainer = Trainer(on_tokens)
    assert trainer.tokenizer.fingerprint == tokenizer.fingerprint
    assert list(trainer.plan.splits.validation[0].documents(Tally())) == list(splits.validation[0].documents(Tally()))
    assert trainer.fit()["train/tokens"] == len(read(folder)) - len(list(folder.glob("*.bin")))
    assert f"tokens {len(read(folder)):,}" in " ".join(" ".join(prepare(on_tokens, show=1)).split())


def test_an_interruption_at_any_write_gives_the_same_files(config, tmp_path, monkeypatch):
    list(tokenize(config, tmp_path / "straight"))
    write, folder = tokenizing.write_atomically, tmp_path / "broken"
    for attempt in count():
        left = iter(range(min(attempt, 4)))  # each start gets a little further, and dies before noting its last write

        def write_or_die(path, text, left=left):
            if next(left, None) is None:
                raise KeyboardInterrupt
            write(path, text)

        monkeypatch.setattr(tokenizing, "write_atomically", write_or_die)
        try:
            list(tokenize(config, folder))
            break
        except KeyboardInterrupt:
            assert attempt < 40
        if attempt:
            with pytest.raises(UserError, match="not finished"):
                open_splits(config.data.model_copy(update={"train": str(folder)}))
    files = [{path.name: path.read_bytes() for path in each.glob("[!.]*")} for each in (tmp_path / "straight", folder)]
    assert attempt > 5 and files[0] == files[1]


def test_a_mixture_keeps_its_weights_and_wide_ids_fit(configure, tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(65_537)}, "w0"))
    words.save(str(tmp_path / "wide.json"))
    train = [{"inline": ["w65536"], "weight": 3, "name": "../a"}, {"inline": ["w1"], "weight": 1, "name": "b"}]
    list(tokenize(configure(data__train=train, tokenizer__file=tmp_path / "wide.json"), tmp_path / "tokens"))
    assert read(tmp_path / "tokens", dtype=np.uint32) == [65_537, 65_536, 65_538, 65_537, 1, 65_538]
    files = sorted(map(str, tmp_path.glob("tokens/*.bin")))
    for named in (tmp_path / "tokens", tmp_path / "tokens/*.bin", files):
        corpora = open_splits(configure(data__train=named).data).train
        assert [(corpus.name, corpus.weight) for corpus in corpora] == [("../a", 3), ("b", 1)]
    with pytest.raises(UserError, match="weighted mixture, so it has to be the only source"):
        open_splits(configure(data__train=[{"path": files, "weight": 1}, train[0]]).data)
    data = configure(data__train=files).data
    as_one = [open_corpus(files, data, "train").state()]  # as an earlier release stored it
    assert len(open_splits(data, stored=as_one).train) == 1


def test_a_folder_that_has_lost_something_is_not_called_complete(config, tmp_path):
    report = list(tokenize(config, folder := tmp_path / "tokens"))
    for name in ("train-000001.bin", "train-held-out.jsonl", "tokenizer.json"):
        (folder / name).rename(tmp_path / "aside")
        with pytest.raises(UserError, match=f"has lost {name}. Restore it"):
            list(tokenize(config, folder))
        (tmp_path / "aside").rename(folder / name)
    assert list(tokenize(config, folder)) == report
    (folder / "train-000000.bin").write_bytes((folder / "train-000000.bin").read_bytes()[:-2])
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
