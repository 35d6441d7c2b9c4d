import copy
import json
import pickle

import pytest
import tokenizers
from fixtures import ROOT, prose
from hypothesis import example, given
from hypothesis import strategies as st

from config import TokenizerConfig, UserError
from tokenizer import SPECIAL_TOKENS, Tokenizer, adopt_tokenizer, bpe, train_tokenizer
from tokenizer.learning import QWEN2_PATTERN


@pytest.fixture(scope="module")
def narrow():
    return train_tokenizer(["abc abc"], TokenizerConfig())


def test_special_tokens_have_the_first_ids(tokenizer):
    names = "<s> </s> <pad> <unk> <mask> <user> <ai> <search_start> <search_end> <think> </think>"
    assert " ".join(tokenizer.decode([index]) for index in range(11)) == names


@given(st.text())
@example("  สวัสดี 🙂\0\r\n e\u0301 \ufeff")
def test_any_text_round_trips(narrow, text):
    assert narrow.decode(narrow.encode(text)) == text


@pytest.mark.parametrize("text", ["हिन्दी में लिखिए", "আমি বাংলায় লিখি", "தமிழில் எழுதுங்கள்", "น้ำ ที่นี่", "cafe\u0301s"])
def test_a_word_keeps_its_combining_marks(text):
    learned = train_tokenizer([f"{text}."] * 2, TokenizerConfig())
    pieces = [learned.decode([index]).strip() for index in learned.encode(f"{text}.")]
    assert pieces == [*text.split(), "."]


def test_a_stored_tokenizer_keeps_its_pattern():
    path = ROOT / "tests/formats/version-2/run/tokenizer.json"
    split = json.loads(adopt_tokenizer(path, {}).definition)["pre_tokenizer"]["pretokenizers"][0]
    assert split == json.loads(path.read_text("utf-8"))["pre_tokenizer"]["pretokenizers"][0]
    assert split["pattern"]["Regex"] == QWEN2_PATTERN  # by which the GGUF export knows it


def test_spelled_special_tokens_stay_text_in_every_copy(tokenizer, tmp_path):
    for name, content in tokenizer.files().items():
        (tmp_path / name).write_text(content)
    text = "a".join(SPECIAL_TOKENS)
    for each in (tokenizer, Tokenizer.load(tmp_path), copy.deepcopy(tokenizer), pickle.loads(pickle.dumps(tokenizer))):
        assert min(each.encode(text)) > 10 and each.decode(each.encode(text)) == text


def test_pieces_give_the_ids_of_the_whole(tokenizer, monkeypatch):
    monkeypatch.setattr(bpe, "PIECE_LENGTH", 40)
    monkeypatch.setattr(bpe, "CALL_LENGTH", 100)
    texts = ["\n\n  ".join(prose(20)), "", "it's  here,\nand there"]
    assert list(map(list, tokenizer.encode_batch(texts))) == [tokenizer.backend.encode(text).ids for text in texts]
    assert tokenizer.decode(tokenizer.encode("x" * 500)) == "x" * 500


def test_a_text_without_spaces_is_learned_from():
    assert len(train_tokenizer(["ab" * 100_000], TokenizerConfig(vocab_size=300)).encode("abab")) == 1


def test_a_foreign_file_is_adopted(tmp_path):
    foreign = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[BOS]": 0, "a": 1}, unk_token="a"))
    foreign.post_processor = tokenizers.processors.TemplateProcessing("[BOS] $A", special_tokens=[("[BOS]", 0)])
    foreign.enable_padding(length=8)
    foreign.save(str(tmp_path / "t.json"))
    adopted = adopt_tokenizer(tmp_path / "t.json", {"<s>": "[BOS]"})
    assert adopted.encode_prompt("a") == [0, 1] and (adopted.eos_id, adopted.vocab_size) == (2, 12)
    with pytest.raises(UserError, match="EOS.*not in"):
        adopt_tokenizer(tmp_path / "t.json", {"</s>": "[EOS]"})
