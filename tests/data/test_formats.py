import bz2
import csv
import gzip
import io
import json
import lzma
import re
import tempfile
import tracemalloc
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpora import as_jsonl, corpus_of, documents_of, shard_documents
from fixtures import ROOT, write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from xopen import zstd

from config import UserError
from data import corpus as corpus_module
from data import read_rows
from data.readers import READERS, file

TEXTS = ["2021-03-04", "123", 'a "quoted", café;\nsecond line', "raw \u2028 separator 🙂"]


def as_table(texts, delimiter=","):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows([("id", "text"), *enumerate(texts)])
    return buffer.getvalue()


def as_parquet(texts):
    buffer = io.BytesIO()
    pq.write_table(pa.table({"id": range(len(texts)), "text": pa.array(texts, pa.string())}), buffer, row_group_size=3)
    return buffer.getvalue()


KINDS = {
    "a.jsonl": lambda texts: as_jsonl(texts).encode(),
    "a.jsonl.gz": lambda texts: gzip.compress(as_jsonl(texts).encode()),
    "a.ndjson.zst": lambda texts: zstd.compress(as_jsonl(texts).encode()),
    "a.jsonl.bz2": lambda texts: bz2.compress(as_jsonl(texts).encode()),
    "a.csv.xz": lambda texts: lzma.compress(as_table(texts).encode()),
    "lines.json.gz": lambda texts: gzip.compress(as_jsonl(texts).encode()),
    "array.json": lambda texts: json.dumps([{"text": text, "x": float("nan")} for text in texts], indent=1).encode(),
    "strings.json": lambda texts: json.dumps(texts).encode(),
    "a.tsv": lambda texts: as_table(texts, "\t").encode(),
    "a.parquet": as_parquet,
}
AS_PEOPLE_SAVE_THEM = {
    "joined.jsonl": lambda texts: as_jsonl(texts[:2]).encode("utf-8-sig") + as_jsonl(texts[2:]).encode("utf-8-sig"),
    "powershell.jsonl": lambda texts: as_jsonl(texts).replace("\n", "\r\n").encode("utf-16"),
    "gaps.jsonl": lambda texts: as_jsonl(texts).replace("\n", "\r\n \r\n").rstrip().encode(),
    "Données [v2] (1).JSONL": lambda texts: as_jsonl(texts, "Text").encode(),
    "drift.jsonl": lambda texts: "\n".join(
        json.dumps({"text": text} | extra)
        for text, extra in zip(texts, [{"m": None}, {"m": {"a": 1}}, {}, {"m": float("nan")}], strict=True)
    ).encode(),
    "pretty.json": lambda texts: "\n".join(json.dumps({"text": text}, indent=2) for text in texts).encode(),
    "excel.CSV": lambda texts: ("My export;\r\n;\r\n" + as_table(texts, ";").replace("text", "Text")).encode(
        "utf-8-sig"
    ),
    "pzstd.jsonl.zstd": lambda texts: b"\x50\x2a\x4d\x18\0\0\0\0" + zstd.compress(as_jsonl(texts).encode()),
    "unpacked by the browser.jsonl.gz": lambda texts: as_jsonl(texts).encode(),
    "packed without saying so.jsonl": lambda texts: gzip.compress(as_jsonl(texts).encode()),
    "padded.csv": lambda texts: (
        as_table(texts).replace("id,", "id, ").replace("\r\n0,", "\r\n0, ").replace("\r\n2,", "\r\n2, ").encode()
    ),
    "pandas.parquet.gz": as_parquet,
    "lines.txt": lambda texts: as_jsonl(texts).encode(),
    "table.txt": lambda texts: as_table(texts, "\t").encode("utf-16"),
    "pasted.csv": lambda texts: f"```csv\n{as_table(texts)}```\n".encode(),
    "joined.csv": lambda texts: as_table(texts[:2]).encode("utf-8-sig") + as_table(texts[2:]).encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", KINDS | AS_PEOPLE_SAVE_THEM)
def test_every_form_gives_the_same_texts(tmp_path, name):
    (tmp_path / name).write_bytes((KINDS | AS_PEOPLE_SAVE_THEM)[name](TEXTS))
    assert documents_of(tmp_path / name) == documents_of(tmp_path) == TEXTS


@pytest.mark.parametrize("kind", [*KINDS, "line", "paragraph", "file", "inline"])
@given(data=st.data())
def test_any_documents_in_any_files_are_in_one_shard_each(monkeypatch, kind, data):
    monkeypatch.setattr(file, "PART_BYTES", data.draw(st.integers(3, 200)))
    monkeypatch.setattr(corpus_module, "SHARD_BYTES", data.draw(st.integers(1, 1000)))
    plain = kind in ("line", "paragraph", "file")
    characters = st.characters(codec="utf-8", exclude_characters="\r\ufeff" + "\n" * plain)
    text = st.text(characters, max_size=30).map(lambda body: f"doc {body}.")
    files = data.draw(st.lists(st.lists(text, min_size=1, max_size=1 if kind == "file" else 8), min_size=1, max_size=4))
    with tempfile.TemporaryDirectory() as folder:
        for index, texts in enumerate(files if kind != "inline" else []):
            content = "\n\n".join(texts).encode() if plain else KINDS[kind](texts)
            Path(folder, f"{index}{'.txt' if plain else kind}").write_bytes(content)
        source = [{"inline": texts} for texts in files] if kind == "inline" else folder
        corpus = corpus_of(source, text_unit=kind if plain else "file")
        assert Counter(shard_documents(corpus)) == Counter(text for texts in files for text in texts)


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_a_table_of_one_column_has_no_delimiter(tmp_path, name):
    (tmp_path / name).write_text('Text\nFirst, a\tb; c,\nShe said,"no"\n"two\nlines, ""quoted"""\n')
    assert documents_of(tmp_path / name) == ["First, a\tb; c,", 'She said,"no"', 'two\nlines, "quoted"']


def test_rows_come_with_all_their_fields_and_their_lines(tmp_path, scaled_down):
    path = write_jsonl(tmp_path / "a.jsonl", [{"Question": n, "x": [n]} for n in range(50)])
    assert list(read_rows(path, ["question"])) == [
        (f"{path}, line {n + 1}", {"Question": n, "x": [n]}) for n in range(50)
    ]


@pytest.mark.parametrize("text", ["Dear Ann,\nwell, then,\nbye", "a\nb, c", "f(a,b)\ng(c,d)", "one\n\ntwo"])
def test_a_quoted_field_may_have_lines_with_commas(tmp_path, text):
    (tmp_path / "a.csv").write_text(f'id,text\n1,"{text}"\n')
    assert documents_of(tmp_path / "a.csv") == [text]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"body": "x", "id": 1}', r"line 1.*'text'.*\['body', 'id'\]"),
        ("a.jsonl", b'{"text": "a"},\n', "line 1.*trailing comma"),
        ("a.jsonl", b'{"text": "a", }\n', "line 1.*trailing comma"),
        ("a.jsonl", b'```json\n{"text": "a"}', "line 1.*Markdown fence"),
        ("a.csv", b"id,body\n1,x\n", "no column 'text'.*id,body"),
        ("a.csv", b"id,text\n1,x\n2,y,z\n", "line 3: 3 fields"),
        ("a.csv", b'id,text\n1,"x\n2,y\n', "line 2: the quoting is broken"),
        ("a.csv", b'text\n"Go," she said\n', "line 2: the quoting is broken"),
        ("a.csv", b"id,text,label\n1,first line\nsecond line of it,pos\n2,fine,neg\n", "line 2: 2 fields"),
        ("a.csv", b'id,text\n1,"Hello, she said\n2,second\n3,the end."\n4,x\n', "line 2: a quote runs on"),
        ("a.csv", b'text,label\n"Hello,pos\nsecond,neg\nthe end.",pos\n', "line 2: a quote runs on"),
        ("a.jsonl", b'{"text": ' + b"[" * 100_000, "line 1.*limit is about 1,000 levels"),
        ("a.json", b'[{"text": "a"},\n' + b"[" * 100_000, "line 2.*limit is about 1,000 levels"),
        ("a.jsonl", b'{"text": ' + b"[" * 990 + b"]" * 990 + b"}", "line 1.*must be a string"),
        ("a.jsonl", b'{"messages": []}', "set data.format to chat"),
        *(
            (f"a.{ending}.gz", gzip.compress(b"\n" * 10**6) * 10_000, "4 MB of blank lines, the limit")
            for ending in ("txt", "json")
        ),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\noid", "Git LFS pointer"),
        ("a.jsonl.gz", b"\n<!DOCTYPE html><title>403", "HTML page"),
        ("a.parquet", as_parquet(TEXTS)[:-20], "cut off"),
        ("a.json", b'[{"text": "a"},\n{"text": "b', "line 2.*cut off"),
        ("a.json", b'[{"text": "a"},\n', "cut off"),
        ("a.json", b'[{"text": "a"},\n{"text" "b"},\n' + b'{"text": "c"},\n' * 9999, "line 2.*broken.*':' delimiter"),
        ("a.jsonl.gz", KINDS["a.jsonl.gz"](TEXTS)[:20] + bytes(99), "damaged or cut-off archive"),
        ("a.dat", b"ab\1\2\0\0", "binary file of an unknown kind"),
        ("a.jsonl", '{"text": "a"}\n{"text": "café"}'.encode("cp1252"), "line 2.*legacy encoding"),
        ("a.txt", "a\ncafé".encode("cp1252"), "line 2.*legacy encoding"),
        *((name, KINDS[name](TEXTS * 9)[:-12], "cut-off archive") for name in list(KINDS)[1:5]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_cause_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        documents_of(tmp_path / name)


@pytest.mark.parametrize("bad", ['{"text": "cut', '{"text": "a"}{"text": "b"}', '{"text": null}', '{"text": 7}', "[1]"])
def test_a_bad_record_is_located_or_counted(tmp_path, monkeypatch, bad):
    monkeypatch.setattr(file, "PART_BYTES", 64)
    (path := tmp_path / "a.jsonl").write_text(as_jsonl(["good"] * 40) + "\n" + bad + "\n" + as_jsonl(["good"]))
    for read in (lambda corpus: list(corpus.documents()), shard_documents):
        with pytest.raises(UserError, match="a.jsonl, line 42:"):
            read(corpus_of(path))
    counts = Counter()
    assert list(corpus_of(path, on_bad_record="skip").documents(counts)) == ["good"] * 41
    assert (counts["records"], counts["bad"]) == (42, 1)


def test_too_many_bad_records_stop_a_skipping_run(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["good", {"text": None}] * 50)
    with pytest.raises(UserError, match="max_bad_share"):
        documents_of(path, on_bad_record="skip")
    assert len(documents_of(path, on_bad_record="skip", max_bad_share=0.6)) == 50


def test_endless_empty_records_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus_module, "MAX_EMPTY_RECORDS", 1000)
    with pytest.raises(UserError, match="1,000 empty records, the limit"):
        documents_of(write_jsonl(tmp_path / "a.jsonl", [""] * 2000))


def test_half_an_emoji_is_repaired_and_counted(tmp_path):
    counts = Counter()
    assert list(corpus_of(write_jsonl(tmp_path / "a.jsonl", ["a\ud83db"])).documents(counts)) == ["a\ufffdb"]
    assert counts["repaired"] == 1


def test_a_line_of_30_megabytes_arrives(tmp_path):
    texts = ["a", "word " * 6_000_000, "b"]
    assert documents_of(write_jsonl(tmp_path / "a.jsonl", texts)) == texts


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "array.json"])
def test_an_oversized_record_is_refused_without_being_held(tmp_path, monkeypatch, name):
    monkeypatch.setattr(file, "MAX_RECORD_BYTES", 1_000_000)
    (tmp_path / name).write_bytes(KINDS[name](["a", "x" * 20_000_000, "b"]))
    tracemalloc.start()
    with pytest.raises(UserError, match="line .*limit of 1 MB"):
        documents_of(tmp_path / name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6_000_000
    if "jsonl" in name:
        assert documents_of(tmp_path / name, on_bad_record="skip") == ["a", "b"]


def test_an_oversized_field_of_a_table_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(file, "MAX_RECORD_BYTES", 200_000)
    (tmp_path / "a.csv").write_text(as_table(["a", "x" * 1_000_000, "b"]))
    with pytest.raises(UserError, match="line 3.*limit"):
        documents_of(tmp_path / "a.csv")


def test_one_entry_is_all_that_a_new_format_needs(tmp_path, monkeypatch):
    """With the example in the manual."""
    subtitles = b"1\r\n00:01 --> 00:02\r\nHello,\r\nheron.\r\n\r\n2\r\n00:03 --> 00:04\r\nGoodbye.\r\n"
    (path := tmp_path / "film.SRT.gz").write_bytes(gzip.compress(subtitles))
    assert documents_of(path) == [subtitles.decode().replace("\r", "").strip()]  # unknown, so it is plain text

    section = (ROOT / "docs/data.md").read_text("utf-8").partition("## Adding a file format")[2]
    reader, entry = re.findall(r"```python\n(.*?)```", section, re.DOTALL)[:2]
    names = {}
    exec(f"{reader}\nentry = {{{entry}}}", names)
    monkeypatch.setitem(READERS, *names["entry"].popitem())
    assert documents_of(path) == documents_of(tmp_path) == ["Hello,\nheron.\nGoodbye."]
