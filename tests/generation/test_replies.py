import json

import pytest
import torch
from commands import generate_command
from fixtures import lively_model, write_jsonl

from config import GenerationConfig, ModelConfig, UserError
from evaluation import compare_models, evaluate_model
from firstlight import reply, sample_replies, save_model, score
from generation import Chat, generate, stream_text
from generation.continuation import split_thought
from interop import load_model
from interop.transformers_model import TransformersModel
from model import build_model
from tokenizer.chat import ChatEncoder, Message

QUESTIONS = ["Who?", "My aunt paints the old river.", "A", "Who?", "Nobody follows a heron"]
SHAPE = {"seq_len": 32, "d_model": 32, "n_layers": 2, "q_head": 4, "kv_head": 2, "d_ff": 64}


def model_of(kind):
    if kind == "standard":
        return lively_model()
    torch.manual_seed(0)
    if kind == "speedrun":
        model = build_model(ModelConfig(**SHAPE, variant=kind).resolved(), 300)
    else:
        sizes = {"vocab_size": 300, "n_embd": 32, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 1}
        model = TransformersModel(ModelConfig(**SHAPE), {"model_type": kind, **sizes})
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.3)
    return model.eval()


@pytest.mark.parametrize("kind", ["standard", "speedrun", "gpt2"])
@pytest.mark.parametrize("temperature", [0, 1])
@torch.no_grad()
def test_replies_equal_uncached_passes_whatever_the_batch(tokenizer, kind, temperature):
    model, settings = model_of(kind), {"temperature": temperature, "seed": 1, "max_new_tokens": 20, "stop": ["e", "a"]}
    groups, apart = (
        sample_replies(model, tokenizer, QUESTIONS, GenerationConfig(**settings, batch_size=size), samples=2)
        for size in (None, 1)
    )
    assert [[each.ids for each in group] for group in groups] == [[each.ids for each in group] for group in apart]
    assert len({len(each.ids) for group in groups for each in group}) > 1  # so some left the batch early
    assert all(one.ids == other.ids for one, other in groups) == (temperature == 0)
    for question, group in zip(QUESTIONS, groups, strict=True):
        prompt = ChatEncoder(tokenizer).encode_prompt([Message("user", question)])
        for each in group:
            expected = model(torch.tensor([prompt + each.ids]))[0, len(prompt) - 1 : -1].log_softmax(dim=1)
            assert each.log_probs == pytest.approx(expected[range(len(each.ids)), each.ids].tolist(), abs=1e-3)
            assert temperature or each.ids == expected.argmax(dim=1).tolist()


def test_samples_follow_the_models_distribution(tokenizer):
    model, settings = lively_model(), GenerationConfig(temperature=0.5, max_new_tokens=1, seed=0)
    (group,) = sample_replies(model, tokenizer, ["A"], settings, samples=3000)
    logits = model(torch.tensor([ChatEncoder(tokenizer).encode_prompt([Message("user", "A")])]))[0, -1]
    drawn = torch.tensor([each.ids[0] for each in group]).bincount(minlength=300) / 3000
    torch.testing.assert_close(drawn, (logits / 0.5).softmax(dim=0), atol=0.03, rtol=0)


def test_a_prompt_is_read_once_and_a_finished_reply_costs_nothing(tokenizer):
    model, shapes = lively_model(), []
    model.embedding.register_forward_hook(lambda module, inputs, output: shapes.append(output.shape[:2]))
    groups = sample_replies(model, tokenizer, QUESTIONS, GenerationConfig(seed=0, stop=["e", "a"]), samples=4)
    assert shapes[0][0] == len(set(QUESTIONS))
    assert sum(rows * time for rows, time in shapes[1:]) == sum(len(each.ids) - 1 for g in groups for each in g)


def test_a_batch_is_sized_by_the_free_memory(tokenizer, monkeypatch):
    model, batches = lively_model(), []
    model.embedding.register_forward_hook(lambda module, inputs, output: batches[-1].append(len(output)))
    for free in (0, 200_000, 2**40):
        batches.append([])
        monkeypatch.setattr("generation.replies.free_memory", lambda device, free=free: free)
        sample_replies(model, tokenizer, ["A"], GenerationConfig(temperature=0, max_new_tokens=4), samples=30)
    none, little, much = map(max, batches)
    assert none == 1 < little < much == 30


def test_reply_is_what_a_chat_says(tokenizer):
    model, settings = lively_model(), GenerationConfig(temperature=0, max_new_tokens=5)
    turns = [{"role": "system", "content": "Hm."}, {"role": "user", "content": "Who?"}]
    expected = [Chat(model, tokenizer, settings, system).reply("Who?") for system in (None, "Hm.")]
    assert reply(model, tokenizer, ["Who?", turns], settings) == expected and reply(model, tokenizer, []) == []
    for bad, message in (("z" * 40, "no room"), ("", "nothing to reply to"), (turns[1], "list of turns")):
        with pytest.raises(UserError, match=rf"conversations\[1\]: .*{message}"):
            reply(model, tokenizer, ["Who?", bad])


def test_only_what_follows_a_closed_thought_is_the_answer():
    texts = ["<think>1+1</think> 2", "2", "<think>1+1=2", "1+1</think>2"]
    assert list(map(split_thought, texts)) == [("1+1", "2"), ("", "2"), ("1+1=2", ""), ("1+1", "2")]


@torch.no_grad()
def test_score_is_the_sum_of_the_log_probabilities(tokenizer):
    model, texts = lively_model(), ["A heron", "", "z" * 40]

    def plain(ids):
        return model(torch.tensor([ids[:-1]]))[0].log_softmax(dim=1)[range(len(ids) - 1), ids[1:]].sum().item()

    short, _, long = ([tokenizer.bos_id, *tokenizer.encode(text)] for text in texts)
    assert score(model, tokenizer, texts) == pytest.approx([plain(short), 0, plain(long[:33]) + plain(long[32:])])


@pytest.mark.parametrize("kind", ["standard", "speedrun", "gpt2"])
def test_a_saved_model_loads_as_it_was(tokenizer, tmp_path, kind):
    model, tokens = model_of(kind), torch.tensor([[0, 40, 41, 42]])
    expected = model(tokens)
    loaded, its_tokenizer = load_model(save_model(model, tokenizer, tmp_path / "saved"))
    torch.testing.assert_close([loaded(tokens), model(tokens)], [expected, expected])
    assert its_tokenizer.fingerprint == tokenizer.fingerprint
    with pytest.raises(UserError, match="exists already"):
        save_model(model, tokenizer, tmp_path / "saved")


def test_rows_in_and_jsonl_out(trained_run, tmp_path):
    rows = [
        {"prompt": "The old ", "id": 7},
        {"prompt": ""},
        {"question": "Who?", "context": "A heron"},
        {"messages": [{"role": "user", "content": "Who?"}]},
    ]
    arguments = (trained_run, "--input", write_jsonl(tmp_path / "in.jsonl", rows), "--temperature", 0)
    generate_command(*arguments, "--samples", 2, "--output", tmp_path / "out.jsonl")
    written = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    assert [(each["row"], each["sample"]) for each in written] == [(row, sample) for row in rows for sample in (0, 1)]
    model, settings = load_model(trained_run), GenerationConfig(temperature=0, max_new_tokens=4)
    expected = generate(*model, ["The old ", ""], settings) + reply(*model, ["Who?\n\nA heron", "Who?"], settings)
    assert [each["reply"] for each in written[::2]] == expected
    assert all(len(each["ids"]) == len(each["log_probs"]) for each in written)
    with pytest.raises(UserError, match="exists already"):
        generate_command(*arguments, "--output", tmp_path / "out.jsonl")

    write_jsonl(tmp_path / "in.jsonl", [*rows, {"question": None}])
    with pytest.raises(UserError, match="in.jsonl, line 5: the row has no prompt.*--question-key"):
        generate_command(*arguments, "--output", tmp_path / "never.jsonl")
    assert not (tmp_path / "never.jsonl").exists()


def test_flags_are_checked_and_can_name_the_fields_of_a_prompt(trained_run, tmp_path, capsys):
    with pytest.raises(UserError, match="--top-p: .*less than or equal to 1"):
        generate_command(trained_run, "--top-p", 2)
    path = write_jsonl(tmp_path / "in.jsonl", [{"story": "A heron paints the river.", "question": "Who?"}])
    with pytest.raises(UserError, match="line 1: the field 'story'.*--question-key"):
        generate_command(trained_run, "--input", path)
    generate_command(trained_run, "--input", path, "--question-key", "story", "--question-key", "question", "--seed", 1)
    settings = GenerationConfig(seed=1, max_new_tokens=4)
    expected = reply(*load_model(trained_run), ["A heron paints the river.\n\nWho?"], settings)
    assert [json.loads(capsys.readouterr().out)["reply"]] == expected


def test_a_stop_string_from_a_shell_has_escapes(monkeypatch):
    calls = []
    monkeypatch.setattr("generation.terminal.run_in_terminal", calls.append)
    generate_command("run", "--stop", r"é\n\t", "--stop", r"\\n", "--stop", "\\boxed\\")
    assert calls[0].stop == ["é\n\t", "\\n", "\\boxed\\"]


@pytest.mark.parametrize(
    "call",
    [
        lambda run, *model: generate(*model, "Once"),
        lambda run, *model: reply(*model, "Once"),
        lambda run, *model: score(*model, "Once"),
        lambda run, *model: list(stream_text(*model, ["Once"], GenerationConfig())),
        lambda run, *model: evaluate_model(run, "path"),
        lambda run, *model: evaluate_model(run, tasks="piqa"),
        lambda run, *model: evaluate_model(run, overrides="seed=1"),
        lambda run, *model: compare_models(run),
        lambda run, *model: sample_replies(*model, "Once"),
    ],
)
def test_a_string_is_not_read_letter_by_letter(trained_run, tokenizer, call):
    with pytest.raises(UserError, match="must be a list"):
        call(str(trained_run), lively_model(), tokenizer)
