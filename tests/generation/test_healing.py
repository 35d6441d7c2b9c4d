import pytest
import tokenizers
from commands import generate_command
from fixtures import OBJECTS, lively_model, write_jsonl
from hypothesis import given
from hypothesis import strategies as st

from config import GenerationConfig
from generation import generate
from generation.continuation import Continuation, Prompt
from interop import load_model
from tokenizer import adopt_tokenizer
from training import train_model


def test_a_text_goes_on_from_wherever_it_is_cut(configure, tmp_path, capsys):
    text = "The miller watches the river."
    data = write_jsonl(tmp_path / "one.jsonl", [text] * 20)
    train_model(config := configure(data={"train": data, "validation": data}, training__max_steps=40))
    model, greedy = load_model(config.run_dir), GenerationConfig(temperature=0, max_new_tokens=24)
    prompts, rests = zip(*((text[:cut], text[cut:]) for cut in range(len(text) + 1)), strict=True)
    assert generate(*model, prompts, greedy) == list(rests) != generate(*model, prompts, greedy, heal=False)
    capsys.readouterr()
    generate_command(config.run_dir, "--prompt", "The miller ", "--temperature", 0, "--max-new-tokens", 24)
    assert capsys.readouterr().out == text + "\n"


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    backend = tokenizers.SentencePieceBPETokenizer()
    backend.train_from_iterator([*OBJECTS, "<s🙂ก\n"] * 9, vocab_size=70, show_progress=False)
    backend.save(str(path := tmp_path_factory.mktemp("sentencepiece") / "tokenizer.json"))
    return adopt_tokenizer(path, {})


@given(st.lists(st.sampled_from([" ", "the", " riv", "caf", "é", "🙂", "ก", "<", "\n"]), max_size=4), st.data())
def test_whatever_is_allowed_keeps_the_text_as_typed(tokenizer, sentencepiece, pieces, data):
    for each in (tokenizer, sentencepiece):
        prompt = each.encode_prompt("".join(pieces))
        stream, written = Continuation(each, Prompt(prompt, heal=True), GenerationConfig(), None), []
        while stream.allowed:
            written.append(data.draw(st.sampled_from(stream.allowed)))
            stream.add(written[-1], 0.0)
        stream.add(each.eos_id, 0.0)
        assert not set(written) & set(each.special_ids.values())
        assert each.decode(prompt) + stream.text == each.decode(stream.context + written)


def test_what_is_written_again_neither_counts_nor_stops(tokenizer):
    model, settings = lively_model(), GenerationConfig(temperature=0, max_new_tokens=1, stop=["the "])
    assert all(generate(model, tokenizer, ["the ", "A her", "the riv"], settings))
