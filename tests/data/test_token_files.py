from collections import Counter

import numpy as np
import pytest
import tokenizers
import torch
import torch.nn.functional as F
from corpora import UNRELATED, corpus_of, splits_of, take, targets_of
from fixtures import assert_same_run, prose

from config import UserError
from data import OrderedBatches
from evaluation import evaluate_model
from interop import load_model
from model import IGNORED
from training import Trainer, train_model


def write(path, ids, layout="nanoGPT"):
    """As nanoGPT does, or llm.c for GPT-2 and for Llama 3."""
    header = np.zeros(256, np.int32)
    header[:3] = (20240801, 7, len(ids)) if layout == "llm.c 32" else (20240520, 1, len(ids))
    tokens = np.asarray(ids, np.uint32 if layout == "llm.c 32" else np.uint16)
    path.write_bytes((b"" if layout == "nanoGPT" else header.tobytes()) + tokens.tobytes())
    return str(path)


@pytest.mark.parametrize("layout", ["nanoGPT", "llm.c", "llm.c 32"])
def test_every_token_is_a_target_once_in_each_epoch(tmp_path, words, layout):
    first = 66_000 if layout == "llm.c 32" else 0x8B1F if layout == "nanoGPT" else 0  # 0x8B1F is gzip's signature
    files = [np.arange(first, first + 700), np.arange(first + 1000, first + 1333)]
    corpus = corpus_of([write(tmp_path / f"{n}.bin", ids, layout) for n, ids in enumerate(files)])
    batches = take([corpus], words, shape=(8, 16), epochs=3)
    pairs = [pair for tokens, targets, _ in batches for rows in zip(tokens, targets) for pair in zip(*rows)]  # noqa: B905
    assert Counter(pair for pair in pairs if pair[1] != IGNORED) == {(n, n + 1): 3 for ids in files for n in ids[:-1]}
    assert batches[-1][2][0].epochs == 3 and batches[-1][2][0].tokens == 3 * 1031
    assert len({row[0] for tokens, _, _ in batches for row in tokens}) > 100  # later epochs cut elsewhere


def test_batches_and_held_out_tokens_come_from_all_over_the_corpus(tmp_path, words, scaled_down):
    for n in range(4):
        write(tmp_path / f"{n}.bin", np.arange(150_000) % 15_000 + 15_000 * n)
    splits = splits_of(tmp_path)
    assert len({token // 6000 for token in targets_of(take(splits.train, words, 1, (32, 16)))}) >= 9
    (first, second) = splits.validation[0].sources
    assert [(span.name[-5], span.start, span.stop) for span in (first, second)] == [
        ("1", 144_000, 150_000),
        ("3", 144_000, 150_000),
    ]


def test_held_out_tokens_are_not_trained_on(tmp_path, words, scaled_down):
    splits = splits_of(write(tmp_path / "a.bin", np.arange(20_000)))
    trained = set(targets_of(take(splits.train, words, shape=(64, 16), epochs=1)))
    validation = OrderedBatches(splits.validation[0], words, (8, 16))
    held = {token for batch in validation for token in batch.targets.flatten().tolist()} - {IGNORED}
    assert held == set(range(19_601, 20_000)) and trained == set(range(1, 19_600))
    assert splits.estimate_tokens(words) == len(trained)


def test_token_files_mix_with_text_and_resume(tmp_path, tokenizer):
    path = write(tmp_path / "a.bin", np.random.RandomState(0).randint(300, size=1000))
    corpora = splits_of([{"path": path, "weight": 3}, {"inline": prose(9), "weight": 1}], UNRELATED).train
    straight = take(corpora, tokenizer, 30)
    assert straight[-1][2][0].tokens / straight[-1][2][1].tokens == pytest.approx(3, rel=0.05)
    assert take(corpora, tokenizer, 19, cursors=straight[10][2]) == straight[11:]


def test_an_id_outside_the_tokenizer_is_an_error(tmp_path, tokenizer):
    corpus = corpus_of(write(tmp_path / "a.bin", [5] * 500 + [300] + [5] * 99))
    with pytest.raises(UserError, match="a.bin, token 500: the id 300 is outside"):
        take([corpus], tokenizer, 1)
    with pytest.raises(UserError, match="token 500"):
        list(OrderedBatches(corpus, tokenizer, (4, 16)))
    write(tmp_path / "a.bin", [5] * 20)
    with pytest.raises(UserError, match="changed during the run"):
        take([corpus], tokenizer, 1)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("a.bin", lambda whole: whole[:-2], "cut off"),
        ("a.bin", lambda whole: whole[1024:-1], "cut off"),
        ("a.bin", lambda whole: whole[:4] + b"\2" + whole[5:], "no token file"),
        ("a.bin", lambda _: np.arange(1, 99, dtype=np.int32).tobytes(), "no token file"),
        ("a.bin", lambda _: b"Plain text.\n", "no token file"),
        ("a.bin", lambda _: b"PK\3\4\0\0", "zip archive"),
        ("a.bin", lambda _: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("a.dat", lambda whole: whole[1024:], "binary file.*.bin"),
    ],
)
def test_what_is_not_a_whole_token_file_is_refused(tmp_path, name, change, message):
    write(tmp_path / name, np.arange(1, 99), "llm.c")
    (tmp_path / name).write_bytes(change((tmp_path / name).read_bytes()))
    with pytest.raises(UserError, match=message):
        corpus_of(tmp_path / name)


@pytest.fixture
def like_gpt2(tmp_path, configure):
    """Settings for files whose byte-level tokenizer has one special token, as GPT-2's has."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: n for n, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>"])
    backend.save(str(tmp_path / "gpt2.json"))
    ids = backend.encode("".join(f"<|endoftext|>{text}" for text in prose(30))).ids
    data = {"train": write(tmp_path / "train.bin", ids), "validation": write(tmp_path / "val.bin", ids[:900], "llm.c")}

    def make(name="run", **changes):
        return configure(name, **{"data": data, "tokenizer__file": tmp_path / "gpt2.json"} | changes)

    return make, ids


def test_a_run_resumes_and_validates_by_the_speedrun_rule(like_gpt2):
    make, ids = like_gpt2
    straight, broken = (make(name, data__validation_max_tokens=320, training__max_steps=6) for name in "ab")
    results = train_model(straight)
    Trainer(broken, stop_at=3).fit()
    train_model(broken)
    assert_same_run(straight, broken)

    model, tokenizer = load_model(straight.run_dir)
    assert tokenizer.bos_id == tokenizer.eos_id == 256
    tokens, targets = torch.tensor(ids[:320]).view(10, 32), torch.tensor(ids[1:321])
    expected = F.cross_entropy(model(tokens).flatten(0, 1), targets).item()
    scores = evaluate_model(straight.run_dir)
    assert results["validation/loss"] == pytest.approx(expected, rel=1e-5) == scores["loss"]
    assert (scores["tokens"], scores["bytes"]) == (320, 320 - ids[1:321].count(256))


def test_the_document_mask_starts_at_each_end_of_text_and_still_learns_it(like_gpt2):
    make, ids = like_gpt2
    plan = Trainer(make(data__document_mask=True)).plan
    batch = next(iter(OrderedBatches(plan.splits.validation[0], plan.tokenizer, (1, 800))))
    assert batch.targets[0].tolist() == ids[1:801]
    assert torch.equal(batch.positions == 0, batch.tokens == 256)


def test_mistakes_in_the_settings_are_named(like_gpt2, tmp_path):
    make, _ = like_gpt2
    appended = write(tmp_path / "other.bin", [1, 2, 999, 5] * 99)
    for changes, message in (
        ({"tokenizer__file": None}, "tokenizer.file has to name"),
        ({"data__train": appended}, "the id 999 is outside the tokenizer"),
        ({"data__train": [appended, {"inline": "text"}]}, "give each source a weight"),
        ({"data__format": "chat"}, "no turns"),
    ):
        with pytest.raises(UserError, match=message):
            Trainer(make(**changes))


def test_nanogpts_character_level_files_are_refused_and_their_pickle_is_not_read(like_gpt2, tmp_path):
    make, _ = like_gpt2
    (tmp_path / "meta.pkl").mkdir()  # so that reading it would fail
    for file in (None, tmp_path / "meta.pkl", tmp_path / "gpt2.json"):
        with pytest.raises(UserError, match="never loaded.*input.txt"):
            Trainer(make(tokenizer__file=file))


def test_a_cap_in_tokens_applies_to_text_too(tokenizer):
    whole, capped = (
        OrderedBatches(corpus_of({"inline": prose(9)}, validation_max_tokens=cap), tokenizer, (99, 16))
        for cap in (None, 80)
    )
    (all_targets,), (targets,) = ([batch.targets for batch in batches] for batches in (whole, capped))
    assert torch.equal(targets, all_targets[:5])
    assert capped.bytes == len(tokenizer.backend.decode(targets.flatten().tolist()).encode())
