"""Nothing that is scored is trained on, and a stored run finds its held-out documents again."""

import gzip
import json
import random
import shutil
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
from corpora import UNRELATED, documents, fill, format_of, splits_of, take
from fixtures import prose, write_jsonl

from checkpoint import find_checkpoint
from config import UserError
from data import held_out, open_splits
from evaluation.command import validation_of
from training import Trainer, train_model


def noise(count, seed=0, length=400, letters="abcdefghij  "):
    rng = random.Random(seed)
    return ["".join(rng.choices(letters, k=length)).strip() for _ in range(count)]


TEXTS = noise(400)
CHATS = [{"question": question, "answer": f"{n}"} for n, question in enumerate(noise(400, length=20))]
NEAR_COPIES = {
    "exact": lambda text: text,
    "line break": lambda text: text + "\n",
    "capitals": str.upper,
    "white space": lambda text: "\r\n\t".join(text.split()),
    "new beginning": lambda text: "Posted on Tuesday by the editor. " + text[20:],
    "excerpt": lambda text: text[100:300],
    "edited": lambda text: text[:200] + "?" + text[201:],
}


@pytest.mark.parametrize("letters", ["abcdefghij  ", "天地玄黄宇宙洪荒"], ids=["latin", "chinese"])
@pytest.mark.parametrize("kind", NEAR_COPIES)
def test_copies_of_validation_text_are_left_out_and_counted(tokenizer, kind, letters):
    texts, validation = noise(50, letters=letters), noise(12, seed=1, letters=letters)
    splits = splits_of({"inline": texts + [*map(NEAR_COPIES[kind], validation[:9])]}, {"inline": validation})
    assert documents(splits.train) == texts and documents(splits.validation) == validation
    assert splits.summary(tokenizer, 32)["copies"].startswith("9 training documents")


@pytest.mark.parametrize("kind", NEAR_COPIES)
def test_a_held_out_document_takes_its_copies_along_in_every_shard_and_source(tmp_path, scaled_down, tokenizer, kind):
    near = [*map(NEAR_COPIES[kind], TEXTS[:150])]
    sources = [write_jsonl(tmp_path / "a.jsonl", TEXTS[:150]), write_jsonl(tmp_path / "b.jsonl", near)]
    for train in (sources, [{"path": path, "weight": 1} for path in sources]):
        splits = splits_of(train)
        held = {(TEXTS[:150] + near).index(text) % 150 for text in documents(splits.validation)}
        kept = [text for n, text in enumerate(TEXTS[:150] + near) if n % 150 not in held]
        assert held and documents(splits.train) == kept
    trained = [
        row
        for corpus in splits.train
        for rows, _, _ in take([corpus], tokenizer, shape=(1, 9999), epochs=1)
        for row in rows
    ]
    assert sum(row.count(tokenizer.bos_id) - row[::-1].index(next(filter(None, row[::-1]))) for row in trained) == len(
        kept
    )


def test_a_long_text_loses_only_the_passages_around_a_copy():
    before, middle, after = noise(3, length=30_000)
    kept = documents(splits_of({"inline": before + middle[:5000] + after}, {"inline": middle[:5000]}).train)
    assert len(kept) == 2 and before.startswith(kept[0]) and after.endswith(kept[1]) and min(map(len, kept)) > 27_500


def test_repeated_lines_templates_and_shared_phrases_are_no_copies():
    licence = noise(1, seed=5, length=600)[0]
    play = [line for text in TEXTS[:40] for line in ("First Citizen:", text)]
    for train, validation in (
        ([*play, "Ay, my lord."], ["First Citizen:", "Ay, my lord.", *noise(99, seed=1)]),
        ([licence + text[:100] for text in TEXTS[:40]], [licence + "Something else."]),
        (TEXTS[:9], [TEXTS[0][:80] + noise(1, seed=1)[0]]),
    ):
        assert documents(splits_of({"inline": train}, {"inline": validation}).train) == train
    assert documents(splits_of({"inline": play}).train).count("First Citizen:") == 40
    assert documents(splits_of({"inline": ["Emma", "Olivia", "Ava"]}, {"inline": "emma"}).train) == ["Olivia", "Ava"]


def test_the_very_same_file_tests_overfitting_and_a_copy_of_it_is_refused(tmp_path, tokenizer):
    path = write_jsonl(tmp_path / "a.jsonl", TEXTS[:20])
    splits = splits_of(path, f"{tmp_path}/../{tmp_path.name}/a.jsonl")
    assert (
        documents(splits.train) == TEXTS[:20] and "training data itself" in splits.summary(tokenizer, 32)["validation"]
    )
    with pytest.raises(UserError, match="Most of the text in .*a.jsonl copies the validation data"):
        splits_of(path, write_jsonl(tmp_path / "b.jsonl", TEXTS[:15]))


def test_a_chat_under_another_system_prompt_or_with_another_answer_is_a_copy(tmp_path):
    again = [row | {"system": " ".join(TEXTS[:3]), "answer": "other"} for row in CHATS]
    splits = splits_of(write_jsonl(tmp_path / "a.jsonl", CHATS + again), format="chat")
    held, trained = ({chat[-2].content for chat in documents(each)} for each in (splits.validation, splits.train))
    assert 7 <= len(held) <= 9 and not held & trained and len(documents(splits.train)) == 2 * (400 - len(held))


def test_one_prompt_with_very_many_answers_is_told_apart_by_them(tmp_path):
    rows = [{"prompt": "Write a poem.", "response": text} for text in TEXTS[:100]]
    splits = splits_of(write_jsonl(tmp_path / "a.jsonl", rows), format="chat")
    assert (len(documents(splits.validation)), len(documents(splits.train))) == (2, 98)


def test_what_chat_tuning_holds_out_is_held_out_by_grpo(tmp_path, configure, trained_run):
    def questions(corpora):
        return {getattr(document, "turns", document)[0].content for document in documents(corpora)}

    def rewarded(name, base, rows):
        data = {"train": write_jsonl(tmp_path / f"{name}.jsonl", rows)}
        return Trainer(configure(name, data=data, grpo={}, training__init_from=base)).plan.splits

    data = {"train": write_jsonl(tmp_path / "a.jsonl", CHATS), "format": "chat"}
    tuning = Trainer(configure(data=data, training__init_from=trained_run, training__max_steps=1))
    tuning.fit()
    held = questions(tuning.plan.splits.validation)
    more = [{"question": text, "answer": "1"} for text in noise(900, seed=3, length=20)]
    # The same file gives the same choice by itself. In other data, the run before has to say what it was.
    for splits in (rewarded("b", trained_run, CHATS), rewarded("c", tuning.config.run_dir, CHATS + more)):
        assert questions(splits.validation) == held and not held & questions(splits.train)


def test_two_percent_are_held_out_whatever_the_order_and_one_long_text_gives_its_end():
    splits = splits_of({"inline": TEXTS})
    held = documents(splits.validation)
    assert len(held) in (8, 9) and held == documents(splits_of({"inline": TEXTS[::-1]}).validation)
    for text in ("".join(TEXTS), "ab cd " * 5000):
        splits = splits_of({"inline": text})
        ((head,), (tail,)) = documents(splits.train), documents(splits.validation)
        assert head + tail == text and len(tail) == round(len(text) / 50)
    with pytest.raises(UserError, match="too little data"):
        splits_of({"inline": "a"})


def test_a_mixture_shares_the_cap(scaled_down):
    splits = splits_of([{"inline": noise(900, seed, length=60), "weight": 1} for seed in range(4)])
    assert len(splits.validation) == 4 and 1900 < sum(map(len, documents(splits.validation))) < 2300


@pytest.mark.parametrize("records", [TEXTS, CHATS, [" ".join(TEXTS)]], ids=["text", "chat", "one long text"])
def test_the_stored_choice_is_read_and_not_made_again(tmp_path, monkeypatch, records):
    settings = {"train": write_jsonl(tmp_path / "a.jsonl", records), "format": "chat" if records is CHATS else "text"}
    first = splits_of(**settings)
    assert not any(text[:20] in json.dumps(first.state()) for text in TEXTS)
    monkeypatch.setattr(held_out, "HELD_OUT_FRACTION", 0.1)
    again = splits_of(**settings, stored=first.state())
    assert documents(again.validation) == documents(first.validation) != documents(splits_of(**settings).validation)
    assert documents(again.train) == documents(first.train) and again.state() == first.state()


def test_a_stored_runs_documents_are_found_again_in_changed_data(tmp_path, configure, scaled_down):
    config = configure(data={"train": write_jsonl(tmp_path / "a.jsonl", TEXTS[:99])}, training__max_steps=1)
    trainer = Trainer(config)
    trainer.fit()
    own, checkpoint = documents(trainer.plan.splits.validation), find_checkpoint(config.run_dir)
    assert documents(validation_of(checkpoint, config)) == own
    write_jsonl(tmp_path / "a.jsonl", TEXTS)
    assert documents(validation_of(checkpoint, config)) == own
    with pytest.raises(UserError, match="is not what .* was trained on"):
        train_model(config)
    write_jsonl(tmp_path / "a.jsonl", [text for text in TEXTS if text != own[0]])
    with pytest.raises(UserError, match="a.jsonl has changed.* Give --data"):
        validation_of(checkpoint, config)


def test_the_validation_state_is_equal_exactly_for_the_same_text(tmp_path, monkeypatch):
    def state(validation, train=TEXTS[:99], **settings):
        return splits_of({"inline": train}, validation, **settings).validation_state()

    texts = prose(9, seed=1)
    path, longer = write_jsonl(tmp_path / "a.jsonl", texts), write_jsonl(tmp_path / "b.jsonl", [*texts, "more"])
    fill(tmp_path, {"a.gz": gzip.compress(Path(path).read_bytes()), "a.bin": bytes(range(4)) * 300})
    assert state(path) == state(tmp_path / "a.gz", TEXTS[:9]) == state(path, validation_max_bytes=10**6)
    assert state(path, validation_max_bytes=99) == state(longer, validation_max_bytes=99)
    assert state({"x": path, "y": longer}) == {"x": state(path)[""], "y": state(longer)[""]}
    assert state(tmp_path / "a.bin") == state(shutil.copy(tmp_path / "a.bin", tmp_path / "moved.bin"))
    different = [state(None), state(None, TEXTS[99:200])]
    for each in (path, tmp_path / "a.bin"):
        different += [state(each), state(each, validation_max_bytes=99), state(each, validation_max_tokens=99)]
    monkeypatch.setattr("data.ordered.HASHED_LENGTH", 100)  # so that the two differ only in what is not read
    different += [state(path), state(longer), state(path, validation_max_bytes=500)]
    assert len({each[""] for each in different}) == len(different)


def test_documents_are_not_read_letter_by_letter_or_column_by_column():
    table, record_format = {"text": TEXTS[:60]}, format_of(validation=UNRELATED)
    for mistake in ("one text", b"one text", Path("a.txt"), table, pd.DataFrame(table), pa.table(table)):
        with pytest.raises(UserError, match=f"documents must be a list .* a {type(mistake).__name__}"):
            open_splits(record_format, mistake)
    for meant in (pd.DataFrame(table)["text"], pd.DataFrame(table).to_dict("records"), iter(TEXTS[:60])):
        assert documents(open_splits(record_format, meant).train) == TEXTS[:60]
    with pytest.raises(UserError, match="data.train is missing"):
        open_splits(record_format)


def test_bad_or_empty_data_fails_at_the_start(tmp_path):
    with pytest.raises(UserError, match="no field 'text'"):
        splits_of({"inline": "a"}, write_jsonl(tmp_path / "a.jsonl", [{"body": "b"}]))
    for train, validation in (("", "a"), ("a", "")):
        with pytest.raises(UserError, match="no usable document"):
            splits_of({"inline": train}, {"inline": validation})


@pytest.mark.parametrize("kind", ["mixture", "list", "books"])
def test_each_language_gets_its_share_of_the_tokenizers_sample_in_bytes(tmp_path, kind):
    rng = random.Random(0)  # 600 kB of each. Their lines count up, from 0 to 99, so that a sample shows its origin.
    chinese = ["".join(rng.choices("天地玄黄宇宙洪荒", k=32)) + f"，{n // 60:02}" for n in range(6000)]
    english = [" ".join(rng.choices(["heron", "river", "apple"], k=16)) + f" .{n // 60:02}" for n in range(6000)]
    train = [write_jsonl(tmp_path / "a.jsonl", chinese), write_jsonl(tmp_path / "b.jsonl", english)]
    if kind == "books":
        train = fill(tmp_path / "books", {"a.txt": "\n".join(chinese), "b.txt": "\n".join(english)})
    elif kind == "mixture":
        train = [{"path": train[0], "weight": 1}, {"path": train[1], "weight": 3}]
    splits = splits_of(train, UNRELATED)
    for cap in (60_000, 700_000):
        sample = list(splits.tokenizer_sample(cap))
        size = sum(len(text.encode()) for text in sample)
        share = sum(len(text.encode()) for text in sample if not text.isascii()) / size
        assert 0.9 * cap < size <= cap and share == pytest.approx(0.25 if kind == "mixture" else 0.5, abs=0.03)
        assert all(f"{mark}{tenth}" in "".join(sample) for mark in "，." for tenth in range(10))
    assert kind == "books" or list(splits.tokenizer_sample(10**7)) == chinese + english


@pytest.mark.parametrize("records", [TEXTS[:100], CHATS[:100]], ids=["text", "chat"])
def test_a_run_goes_on_when_new_validation_data_takes_away_the_rest_of_its_shard(tmp_path, tokenizer, records):
    settings = {
        "train": write_jsonl(tmp_path / "a.jsonl", records),
        "format": "chat" if "answer" in records[0] else "text",
    }
    before = splits_of(**settings, validation=write_jsonl(tmp_path / "b.jsonl", records[:1]))
    cursors = take(before.train, tokenizer, shape=(1, 64), epochs=1)[-3][2]
    after = splits_of(**settings, validation=write_jsonl(tmp_path / "c.jsonl", records[:30]))
    assert take(after.train, tokenizer, shape=(1, 64), cursors=cursors, epochs=1)[-1][2][0].epochs == 1
