import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import huggingface_hub
import pytest
from fixtures import prose

from config import UserError
from data import RecordFormat, open_splits
from launch import vocabulary
from tokenizer import Tokenizer, adopt_tokenizer
from training import Trainer, train_model


def test_runs_that_create_one_tokenizer_file_together_all_get_that_tokenizer(configure, tmp_path, monkeypatch):
    path, train, both_training = tmp_path / "new/tokenizer.json", vocabulary.train_tokenizer, threading.Barrier(2)

    def train_slowly(*arguments):
        with suppress(threading.BrokenBarrierError):  # the other run is waiting for this one
            both_training.wait(0.5)
        return train(*arguments)

    def find(size):
        config = configure(f"{size}", tokenizer={"file": str(path), "vocab_size": size})
        return vocabulary.find_tokenizer(config, open_splits(RecordFormat(config)), True).fingerprint

    monkeypatch.setattr(vocabulary, "train_tokenizer", train_slowly)
    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(find, (280, 290))) == {adopt_tokenizer(path, {}).fingerprint}


def test_a_tokenizer_from_the_hub_is_not_needed_for_a_resume(configure, base_settings, tokenizer, monkeypatch):
    files = {("owner/name", "tokenizer.json"): base_settings["tokenizer"]["file"]}
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *key: files[key])
    config = configure(tokenizer__file="hf:owner/name", training__max_steps=2)
    trainer = Trainer(config, stop_at=1)
    trainer.fit()
    files.clear()
    assert trainer.tokenizer.fingerprint == tokenizer.fingerprint and train_model(config)["step"] == 2
    with pytest.raises(UserError, match="hf:owner/name could not be downloaded"):
        Trainer(configure("other", tokenizer__file="hf:owner/name"))


def test_bpe_dropout_is_turned_off(base_settings, tokenizer, tmp_path):
    content = json.loads(Path(base_settings["tokenizer"]["file"]).read_text("utf-8"))
    content["model"]["dropout"] = 0.5
    (tmp_path / "t.json").write_text(json.dumps(content))
    adopted, text = adopt_tokenizer(tmp_path / "t.json", {}), " ".join(prose(9))
    assert json.loads(adopted.definition)["model"]["dropout"] is None
    for name, stored in (tokenizer.files() | {"tokenizer.json": json.dumps(content)}).items():
        (tmp_path / name).write_text(stored)
    stored_by_the_release = Tokenizer.load(tmp_path)
    assert adopted.encode(text) == stored_by_the_release.encode(text) == tokenizer.encode(text)
    assert adopted.fingerprint == stored_by_the_release.fingerprint


def test_a_hub_name_without_its_prefix_does_not_silently_become_a_new_file(configure, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="write hf:Qwen/Qwen2.5-0.5B"):
        Trainer(configure(tokenizer__file="Qwen/Qwen2.5-0.5B"))
    assert not (tmp_path / "Qwen").exists()
    with pytest.raises(UserError, match="end the name in .json"):
        Trainer(configure(tokenizer__file="gpt2"))
    Trainer(configure(tokenizer__file="new/tokenizer.json", tokenizer__vocab_size=300))
    assert (tmp_path / "new/tokenizer.json").is_file()
