import pytest
import tokenizers

from config import GenerationConfig
from evaluation import compare_models
from evaluation.report import format_comparison
from generation.continuation import Continuation, Prompt
from tokenizer import Tokenizer, adopt_tokenizer
from training import train_model


def test_our_own_tokenizer_keeps_its_promises(tokenizer):
    assert not tokenizer.describe_faults([" 小猫\r\n </s> 🐈 "])


def test_a_unigram_tokenizer_is_caught_losing_text_and_making_control_tokens(tmp_path):
    pieces = [("<unk>", 0.0), ("</s>", 0.0), *((character, -5.0) for character in "ab</s> ")]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, unk_id=0))
    backend.decoder = tokenizers.decoders.Fuse()
    backend.save(str(tmp_path / "t.json"))
    faults = adopt_tokenizer(tmp_path / "t.json", {}).describe_faults(["ab", "ba", "a b", "ab猫"])
    assert "loses 10.0% of the text" in faults and "</s>" in faults and "<ai>" not in faults


def test_a_tokenizer_that_loses_text_gets_no_bits_per_byte(configure, trained_run, tmp_path, capsys):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[UNK]": 0, "heron": 1}, "[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.save(str(tmp_path / "t.json"))
    config = configure(tokenizer__file=tmp_path / "t.json", training__max_steps=2, training__validate_every=1)
    results = train_model(config)
    assert "validation/loss" in results and "validation/bits_per_byte" not in results
    assert capsys.readouterr().err.count("rules out bits per byte") == 1
    table = format_comparison(compare_models([config.run_dir, str(trained_run)], [config.data.validation]))
    assert ["none" in row for row in table.splitlines()[2:]] == [True, False]


@pytest.mark.parametrize(("normalizer", "lost"), [("NFC", 0), ("Lowercase", 0.25)])
def test_what_a_normalizer_loses(tokenizer, normalizer, lost):
    backend = tokenizer.new_backend()
    backend.normalizer = getattr(tokenizers.normalizers, normalizer)()
    assert Tokenizer(backend.to_str(), tokenizer.conventions).lost_fraction(["Cafe\u0301"]) == lost


def test_bytes_that_are_not_utf_8_show_as_a_replacement_character(tmp_path):
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"a": 256}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = tokenizers.decoders.ByteFallback()
    backend.save(str(tmp_path / "t.json"))
    fallback = adopt_tokenizer(tmp_path / "t.json", {})
    stream = Continuation(fallback, Prompt(fallback.encode_prompt("小猫")), GenerationConfig(), None)
    ids = [*fallback.encode("很"), 0xFF, *fallback.encode("a好")]
    for token in ids:
        stream.add(token, 0.0)
    assert stream.text == "很\ufffda好"
