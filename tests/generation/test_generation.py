import dataclasses
import io

import pytest
import torch
from commands import generate_command
from fixtures import continue_ids, lively_model
from hypothesis import given
from hypothesis import strategies as st
from transformers import RepetitionPenaltyLogitsProcessor, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from config import GenerationConfig, RunError, UserError
from generation import Chat, generate, reply, sample_replies, stream_text
from generation.continuation import Continuation, Prompt
from generation.terminal import show
from model import build_gpt
from model.sampling import Sample, choose_tokens, continue_prompts
from tokenizer import Tokenizer
from tokenizer.chat import ChatEncoder, Message


def continuations(model, prompts, **settings):
    return continue_ids(model, prompts, GenerationConfig(**settings))


@pytest.mark.parametrize("cache_is_exact", [True, False])
def test_a_batch_of_unequal_prompts_equals_uncached_decoding_past_the_context(cache_is_exact):
    model, prompts = lively_model(seq_len=16), [[0], [0, 40, 41, 42, 43], list(range(20, 50))]
    if not cache_is_exact:
        model.cache_is_exact, model.new_cache = False, None
    for prompt, continued in zip(prompts, continuations(model, prompts, temperature=0, max_new_tokens=30), strict=True):
        context = prompt
        for token in continued:
            context = context if len(context) <= 16 else context[:1] + context[-11:]
            assert token == model(torch.tensor([context]))[0, -1].argmax()
            context = [*context, token]


def test_padding_rows_are_never_sampled():
    sampled = continuations(build_gpt(300, 32, 16, 1), [[0]] * 100, temperature=1, max_new_tokens=30, seed=0)
    assert max(map(max, sampled)) == 299


def test_a_seed_repeats_and_leaves_the_global_generator_alone(tokenizer):
    model, state = lively_model(), torch.get_rng_state()
    texts = [generate(model, tokenizer, ["A"], GenerationConfig(seed=seed, max_new_tokens=9)) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2] and torch.equal(state, torch.get_rng_state())


def test_the_distribution_is_that_of_transformers():
    logits, earlier = torch.tensor([[2.0, 1.5, 1.0, 0.5, -0.2, -0.5, -3.0]]), torch.tensor([[0, 4]])
    expected = logits.clone()
    for step in (
        RepetitionPenaltyLogitsProcessor(1.7),
        TemperatureLogitsWarper(0.7),
        TopKLogitsWarper(5),
        TopPLogitsWarper(0.9),
    ):
        expected = step(earlier, expected)
    settings = GenerationConfig(repetition_penalty=1.7, temperature=0.7, top_k=5, top_p=0.9)
    drawn = choose_tokens(logits.expand(20_000, -1), [Sample([0, 4, 0], 1, (), "0")] * 20_000, settings)
    torch.testing.assert_close(drawn[:, 0].bincount(minlength=7) / 20_000, expected[0].softmax(0), atol=0.015, rtol=0)


@given(st.text("aé🙂ก \n", max_size=30), st.text("aé🙂 ", min_size=1, max_size=3))
def test_output_never_splits_a_character_or_shows_a_stop_string(tokenizer, text, stop):
    sample, shown = written(tokenizer, Prompt(tokenizer.encode_prompt("ก🙂")), tokenizer.encode(text), [stop])
    assert shown == sample.text == text.partition(stop)[0]


def written(tokenizer, prompt, ids, stops=()):
    sample, shown = Continuation(tokenizer, prompt, GenerationConfig(stop=stops, max_new_tokens=200), None), ""
    for token in [*ids, tokenizer.eos_id]:
        if not sample.stopped:
            sample.add(token, 0.0)
            shown += sample.new_text()
    return sample, shown


@pytest.mark.parametrize(
    ("opening", "text", "stop", "expected"),
    [
        ("", "<think>Take 2.\n\nAdd 3.</think>\n\n5\n\nmore", "\n\n", ("Take 2.\n\nAdd 3.", "5")),
        ("<think>", "a\n\nb</think>5\n\nmore", "\n\n", ("a\n\nb", "5")),
        ("", "\ngreen\nThat is all.", "\n", ("", "green")),
        ("", "\nQuestion: more", "\nQuestion:", ("", "")),
        ("", "<search_start>x<search_end>made up", "\n", ("", "<search_start>x<search_end>")),
    ],
)
def test_stop_strings_apply_to_the_answer(tokenizer, opening, text, stop, expected):
    prompt = Prompt([0, tokenizer.special_ids[opening]] if opening else [0], is_question=True)
    sample, shown = written(tokenizer, prompt, tokenizer.encode(text), [stop])
    assert (sample.reply().thought, sample.reply().answer) == expected and shown == sample.text


def with_template(tokenizer, template):
    return Tokenizer(tokenizer.definition, dataclasses.replace(tokenizer.conventions, chat_template=template))


def test_the_token_that_ends_a_turn_stops_a_reply(tokenizer):
    template = "{% for m in messages %}<user>{{ m.content }}<mask>\n{% endfor %}{{ '<user>' if add_generation_prompt }}"
    ours, end, model = with_template(tokenizer, template), tokenizer.special_ids["<mask>"], lively_model()
    ids, loss_mask = ChatEncoder(ours).encode([Message("user", "q"), Message("assistant", "a")])
    assert ours.decode([token for token, counts in zip(ids, loss_mask, strict=True) if counts]) == "a<mask>"
    model.project = lambda hidden: 100 * torch.eye(300)[[end] * len(hidden)]
    assert sample_replies(model, ours, ["q"])[0][0].ids == [end] and Chat(model, ours).reply("q") == ""
    assert not ChatEncoder(tokenizer).stop_ids - {tokenizer.eos_id}


def test_a_template_is_told_the_date_that_is_given(tokenizer):
    dated, days = with_template(tokenizer, "{{ strftime_now('%d %b %Y') }}"), ("2024-02-29", "2024-03-01")
    assert dated.decode(ChatEncoder(dated, days[0]).encode_prompt([])) == "29 Feb 2024"
    assert [len({ChatEncoder(each, day).fingerprint for day in days}) for each in (dated, tokenizer)] == [2, 1]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_are_an_error(value, temperature):
    model = lively_model()
    model.project = lambda hidden: torch.zeros(len(hidden), 300).index_fill(1, torch.tensor(7), value)
    with pytest.raises(RunError, match="not finite"):
        continuations(model, [[0]], temperature=temperature)


def test_the_core_continues_prompts_as_generate_does(tokenizer):
    model, prompts = lively_model(), ["", "A heron", "The"]
    settings = GenerationConfig(seed=3, max_new_tokens=12, stop=["e", "a"])
    texts = continue_prompts(model, tokenizer, prompts, settings)
    assert texts == generate(model, tokenizer, prompts, settings, heal=False) and all(texts)


@pytest.mark.parametrize(("function", "prompts"), [(reply, ["A"]), (generate, ["A"]), (stream_text, [[0]])])
def test_a_dict_is_no_settings(tokenizer, function, prompts):
    with pytest.raises(UserError, match="GenerationConfig, not a dict"):
        list(function(lively_model(), tokenizer, prompts, {"temperature": 0}))


def test_a_message_that_does_not_fit_is_refused_and_the_chat_goes_on(tokenizer):
    chat = Chat(lively_model(), tokenizer, GenerationConfig(max_new_tokens=2))
    chat.reply("A")
    with pytest.raises(UserError, match="32 fit"):
        chat.reply("z" * 40)
    assert [turn.role for turn in chat.messages] == ["user", "assistant"]


@pytest.mark.parametrize("terminal", [True, False])
def test_thinking_is_dim_only_in_a_terminal_and_text_cannot_drive_it(capsys, monkeypatch, terminal):
    monkeypatch.setattr("sys.stdout.isatty", lambda: terminal)
    monkeypatch.delenv("NO_COLOR", raising=False)
    show(["<think>", "hm", "</think>", "yes\x1b[2J"])
    output = capsys.readouterr().out
    assert ("\x1b[2mhm\x1b[0m" in output) == ("\x1b" in output) == terminal
    assert output.endswith(("\x1b[0m" if terminal else "</think>") + "yes\\x1b[2J\n")


def test_the_chat_knows_its_commands(trained_run, capsys, monkeypatch):
    typed = "Hello\r\n/help\n/rest\n/usr/bin\n /reset \nAgain\n/exit\nNever\n"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed.encode())))
    histories = []

    def encode_prompt(encoder, messages):
        histories.append([turn.content for turn in messages if turn.role != "assistant"])
        return [0]

    monkeypatch.setattr(ChatEncoder, "encode_prompt", encode_prompt)
    generate_command(trained_run, "--chat", "--system", "Be brief.")
    assert histories == [["Be brief.", "Hello"], ["Be brief.", "Hello", "/usr/bin"], ["Be brief.", "Again"]]
    errors = capsys.readouterr().err
    assert errors.count("/reset forgets") == 2 and "There is no command /rest." in errors
