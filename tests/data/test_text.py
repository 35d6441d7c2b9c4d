import gzip
import re

import pytest
from corpora import corpus_of, documents_of
from fixtures import prose
from hypothesis import given
from hypothesis import strategies as st

from config import UserError, get_config
from data.readers import file, text

SAVED_AS = {
    "plain": str.encode,
    "windows": lambda content: content.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda content: content.replace("\n", "\r\n").encode("utf-16"),
    "gzip": lambda content: gzip.compress(content.encode()),
}
UNITS = {
    "paragraph": {"text_unit": "paragraph"},
    "line": {"text_unit": "line"},
    "<end of text>": {"separator": "<end of text>"},
    "\n—\n": {"separator": "\n—\n"},
}


def reference(content, unit):
    """Line by line, and with the whole text in memory."""
    if unit == "paragraph":
        content, unit = "\n".join(line if line.strip() else "\0" for line in content.split("\n")), "\0"
    documents = []
    for piece in content.split("\n" if unit == "line" else unit):
        rows = piece.split("\n")
        filled = [index for index, row in enumerate(rows) if row.strip()]
        documents += ["\n".join(rows[filled[0] : filled[-1] + 1])] if filled else []
    return documents


@pytest.mark.parametrize("unit", UNITS)
@given(data=st.data())
def test_documents_depend_on_neither_the_parts_nor_how_the_file_is_saved(tmp_path, monkeypatch, unit, data):
    monkeypatch.setattr(file, "PART_BYTES", data.draw(st.integers(4, 60)))
    atoms = ["word", " ", "é🙂", "\n", "\n\n", "\n \t\n", "\n\u3000\n", "<end of text>", "x\n—\ny"]
    content = "".join(data.draw(st.lists(st.sampled_from(atoms), min_size=30, max_size=80)))
    for save in SAVED_AS.values():
        (tmp_path / "a.txt").write_bytes(save(content))
        assert documents_of(tmp_path / "a.txt", **UNITS[unit]) == reference(content, unit)


@pytest.mark.parametrize("saved", SAVED_AS)
@pytest.mark.parametrize("content", ["word é " * 2000 + ".", "小猫" * 3000, "\n\n".join(prose(80))], ids=len)
def test_one_long_text_is_cut_into_pieces_and_loses_nothing(tmp_path, scaled_down, saved, content):
    (tmp_path / "a.txt").write_bytes(SAVED_AS[saved](content))
    pieces = documents_of(tmp_path / "a.txt")
    assert "".join(pieces) == content and max(map(len, pieces)) <= text.LONGEST_WHOLE
    assert not content.startswith("word") or all(re.match(" (word|é|\\.)", piece) for piece in pieces[1:])
    (tmp_path / "a.txt").write_bytes(SAVED_AS[saved](content[:300] + "."))
    assert documents_of(tmp_path / "a.txt") == [content[:300] + "."]


@pytest.mark.parametrize("saved", ["plain", "gzip"])
def test_only_a_document_that_is_too_long_is_cut(tmp_path, scaled_down, saved):
    long, texts = "word " * 3000 + ".", [" ".join(prose(3, seed=n)) for n in range(8)]
    (tmp_path / "a.txt").write_bytes(SAVED_AS[saved]("\n\n".join([*texts, long, *texts])))
    documents = documents_of(tmp_path / "a.txt", text_unit="paragraph")
    assert documents[:8] == documents[-8:] == texts and "".join(documents[8:-8]) == long and len(documents) > 30


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("settings", [{}, *UNITS.values()])
def test_a_bad_byte_is_reported_with_its_line(tmp_path, scaled_down, pack, settings):
    paragraph = "one\r\ntwo<end of text>\r\n—\r\n\r\n".encode()
    (tmp_path / "a.txt").write_bytes(pack(paragraph * 100 + b"one\r\ncaf\xe9\r\n" + paragraph * 9))
    with pytest.raises(UserError, match="a.txt, line 402: byte 0xe9"):
        documents_of(tmp_path / "a.txt", **settings)


@pytest.mark.parametrize("saved", SAVED_AS)
def test_end_of_text_separates_the_stories_of_a_text_file_and_other_tokens_stay_text(tmp_path, scaled_down, saved):
    stories = [f"{story} <unk>\n\n</s> The end." for story in prose(40)]
    (tmp_path / "a.txt").write_bytes(SAVED_AS[saved]("\n<|endoftext|>\n".join(stories)))
    assert documents_of(tmp_path / "a.txt") == stories
    assert documents_of(tmp_path / "a.txt", text_unit="paragraph") == "\n\n".join(stories).split("\n\n")
    (tmp_path / "a.py").write_bytes(SAVED_AS[saved]('END = "<|endoftext|>"'))
    assert documents_of(tmp_path / "a.py") == ['END = "<|endoftext|>"']


def test_the_separator_is_part_of_the_data_and_a_source_may_have_its_own(tmp_path):
    (path := tmp_path / "a.txt").write_text("a|b\nc;d")
    assert corpus_of(path, separator="|").fingerprint != corpus_of(path, separator=";").fingerprint
    sources = [str(path), {"path": str(path), "separator": ";"}, {"path": str(path), "text_unit": "line"}]
    assert documents_of(sources, separator="|") == ["a", "b\nc;d", "a|b\nc", "d", "a|b", "c;d"]
    with pytest.raises(UserError, match="keep one"):
        get_config({"data": {"train": "a.txt", "separator": "|", "text_unit": "line"}})


@pytest.mark.parametrize("start", ["[Verse 1]\n", "[1] Smith", '["Go," she said]', "{{Infobox}}", "{ a poem }"])
def test_a_text_that_begins_with_a_bracket_is_text(tmp_path, start):
    (tmp_path / "notes").write_text(start + " and so on")
    assert documents_of(tmp_path / "notes") == [start + " and so on"]


@pytest.mark.parametrize("content", ['{"text": "a"}\n{"text": "b"}', '[\n {"text": "a"}, {"text": "b"}]', '["a", "b"]'])
def test_json_without_an_ending_is_still_json(tmp_path, content):
    (tmp_path / "rows").write_text(content)
    assert documents_of(tmp_path / "rows") == ["a", "b"]
