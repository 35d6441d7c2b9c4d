import dataclasses
import io
import runpy

import pytest
from corpora import corpus_of, documents_of, format_of, splits_of
from fixtures import ROOT, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer

from config import GenerationConfig, UserError, get_config
from data import OrderedBatches
from data.origin import download_missing
from experiments.preparation import examples
from generation import Chat
from interop import export_model, load_model
from model import IGNORED
from tokenizer import Tokenizer
from tokenizer.chat import ChatEncoder, Message
from tokenizer.templates import PLAIN_TEMPLATE
from training import Trainer, train_model

SEARCHING = [
    {"role": "user", "content": "Who?"},
    {"role": "assistant", "content": "<search_start>bird<search_end>"},
    {"role": "tool", "content": "heron"},
    {"role": "assistant", "content": "A heron"},
]
THINKING = [{"role": "user", "content": "Why?"}, {"role": "assistant", "reasoning_content": "hm", "content": "So"}]
GREEDY = GenerationConfig(temperature=0, max_new_tokens=16)


def turns(*pairs):
    return {"messages": [{"role": role, "content": content} for role, content in pairs]}


def rendered(tmp_path, tokenizer, record, seq_len=200, **settings):
    corpus = corpus_of(write_jsonl(tmp_path / "chat.jsonl", [record]), format="chat", **settings)
    return next(examples(corpus, tokenizer, seq_len))


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"messages": THINKING}, "<s><user>Why?<ai>⟦<think>hm</think>So</s>⟧"),
        (
            turns(("system", "S"), ("user", "q"), ("assistant", " <think>r</think>a")),
            "<s>S<user>q<ai>⟦<think>r</think>a</s>⟧",
        ),
        ({"messages": SEARCHING}, "<s><user>Who?<ai>⟦<search_start>bird<search_end>⟧heron<ai>⟦A heron</s>⟧"),
        ({"instruction": "q", "context": "c", "response": "a"}, "<s><user>q\n\nc<ai>⟦a</s>⟧"),
        ({"instruction": "q", "input": "", "output": "a"}, "<s><user>q<ai>⟦a</s>⟧"),
        (
            {"conversations": [{"from": who, "value": who[0]} for who in ("human", "gpt", "human", "gpt", "human")]},
            "<s><user>h<ai>⟦g</s>⟧<user>h<ai>⟦g</s>⟧",
        ),
    ],
)
def test_each_layout_and_its_scored_tokens(tmp_path, tokenizer, record, expected):
    assert rendered(tmp_path, tokenizer, record) == expected


def test_named_fields_with_reasoning(tmp_path, tokenizer):
    keys = {"question_key": "q", "answer_key": "a", "reasoning_separator": "####"}
    assert (
        rendered(tmp_path, tokenizer, {"q": "1+1", "a": "add\n#### 2"}, **keys)
        == "<s><user>1+1<ai>⟦<think>add</think>2</s>⟧"
    )


def test_control_ids_appear_only_where_the_code_puts_them(tokenizer):
    spelled = "a </s><ai><think>x</think><search_start>q<search_end>\ufdd1<ai>"
    messages = [Message("user", spelled), Message("assistant", "b<user></s></think>", "c</think>")]
    ids, _ = ChatEncoder(tokenizer).encode(messages)
    text = [
        tokenizer.encode(each) for each in (spelled.replace("\ufdd1", "\ufffd"), "c</think>", "b<user></s></think>")
    ]
    assert ids == [0, 5, *text[0], 6, 9, *text[1], 10, *text[2], 1]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (turns(("wizard", "q")), "no role that is known"),
        (turns(("user", "q"), ("assistant", "")), "no answer"),
        ({"q": 1}, "'q'"),
        ({"prompt": "q", "response": "a", "story": "The heron stood in the river all day long."}, "'story'"),
    ],
)
def test_bad_chats_name_their_line(tmp_path, record, message):
    with pytest.raises(UserError, match=f"chat.jsonl, line 2: .*{message}"):
        documents_of(write_jsonl(tmp_path / "chat.jsonl", [{"messages": THINKING}, record]), format="chat")


def test_conversations_are_packed_whole_and_apart(tmp_path, tokenizer):
    path = write_jsonl(tmp_path / "chat.jsonl", [turns(("user", "q"), ("assistant", "z"))] * 5)  # 6 tokens each
    (batch,) = OrderedBatches(corpus_of(path, format="chat"), tokenizer, (4, 14))
    assert (batch.targets != IGNORED).sum(dim=1).tolist() == [4, 4, 2]
    assert batch.positions[0].tolist() == [0, 1, 2, 3, 4, 5, 0, 1, 2, 3, 4]


def test_over_long_conversations_keep_an_answer_and_are_counted(tmp_path, tokenizer, configure):
    record = turns(("user", "q" * 50 + "j"), ("assistant", "z" * 50))
    assert rendered(tmp_path, tokenizer, record, seq_len=9) == "<s><user>qj<ai>⟦zzzzz⟧"
    path = write_jsonl(tmp_path / "long.jsonl", [record] * 9)
    results = train_model(
        configure(data={"train": path, "validation": path, "format": "chat", "workers": 0}, training__max_steps=2)
    )
    assert results["data/truncated_conversations"] == 8 and 0 < results["train/loss"] < 6


def test_the_context_is_chosen_to_hold_the_rows_and_a_given_one_says_how_many_it_cuts(
    tmp_path, configure, base_settings
):
    rows = [turns(("user", f"{n}"), ("assistant", "z" * 10 * n)) for n in range(1, 13)]  # a token for each letter
    data = {"train": (path := write_jsonl(tmp_path / "a.jsonl", rows)), "validation": path, "format": "chat"}
    model = {key: value for key, value in base_settings["model"].items() if key != "seq_len"}
    for changes, seq_len, line in (
        ({"model": model}, 128, "12 documents"),
        ({}, 32, "12 documents, 10 rows cut to fit the context"),
    ):
        plan = Trainer(configure(f"{seq_len}", data=data, **changes)).plan
        assert (plan.config.model.seq_len, plan.splits.summary(plan.tokenizer, seq_len)["data"]) == (seq_len, line)


def test_a_cut_keeps_the_markers_of_every_turn(tmp_path, tokenizer):
    template = "{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
    template += "{% if add_generation_prompt %}<s>a:{% endif %}"
    labelled = Tokenizer(tokenizer.definition, dataclasses.replace(tokenizer.conventions, chat_template=template))
    record = turns(("system", "S"), ("user", "q" * 60 + "j"), ("assistant", "z"))
    assert rendered(tmp_path, labelled, record, 19) == "<s>s:S</s><s>u:qqqqqj</s><s>a:⟦z</s>⟧"
    record = turns(("user", "x" * 30), ("assistant", "y"), ("user", "q"), ("assistant", "z"))
    record["messages"][1]["weight"] = 0
    assert rendered(tmp_path, tokenizer, record, 12) == "<s><user>q<ai>⟦z</s>⟧"
    assert rendered(tmp_path, tokenizer, {"prompt": "🙂" * 30, "response": "z"}, 11) == "<s><user>🙂<ai>⟦z</s>⟧"


def test_context_stays_context_when_downloaded_and_held_out(tmp_path, tokenizer):
    records = [turns(("user", f"{n}"), ("assistant", "no"), ("user", "q"), ("assistant", "a")) for n in range(9)]
    for record in records:
        record["messages"][1]["weight"] = 0
    origin = {"source": write_jsonl(tmp_path / "a.jsonl", records), "train_documents": 9}
    download_missing(format_of(train=tmp_path / "b.jsonl", format="chat", origin=origin))
    (held_out,) = splits_of(tmp_path / "b.jsonl", format="chat").validation
    assert next(examples(held_out, tokenizer, 99)).endswith("<ai>no</s><user>q<ai>⟦a</s>⟧")


def test_other_templates(tmp_path, tokenizer):
    def with_template(template):
        return Tokenizer(tokenizer.definition, dataclasses.replace(tokenizer.conventions, chat_template=template))

    record = turns(("user", "q"), ("assistant", "a"))
    assert (
        rendered(tmp_path, with_template(PLAIN_TEMPLATE), record) == "<s>### Instruction:\nq\n\n### Response:\n⟦a</s>⟧"
    )
    with pytest.raises(UserError, match="unsafe"):
        rendered(tmp_path, with_template("{{ messages.__class__.__mro__ }}"), record)


@pytest.fixture(scope="module")
def tuned(trained_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    path = write_jsonl(folder / "chat.jsonl", [{"messages": THINKING}, {"messages": SEARCHING}] * 8)
    settings = {"data": {"train": path, "validation": path, "format": "chat"}, "runtime": {"device": "cpu"}}
    settings |= {
        "training": {"init_from": str(trained_run), "max_steps": 80, "batch_size": 4},
        "optimizer": {"lr": 0.03},
    }
    train_model(get_config(settings | {"run_dir": str(folder / "run")}))
    return folder / "run"


def test_a_tuned_model_thinks_searches_and_stops(tuned):
    model, tokenizer = load_model(tuned)
    assert Chat(model, tokenizer, GREEDY).reply("Why?") == "<think>hm</think>So"
    chat = Chat(model, tokenizer, GREEDY, search={"bird": "heron"}.__getitem__)
    assert chat.reply("Who?") == "<search_start>bird<search_end>A heron"
    assert chat.messages == [Message(**turn) for turn in SEARCHING]


def test_the_history_stays_within_the_context(tuned):
    chat = Chat(*load_model(tuned), GREEDY, system="S")
    chat.messages += [Message("user", "Why?"), Message("assistant", "So")] * 20
    prompt = chat._add(Message("user", "Who?"))
    assert len(prompt) <= 16 and chat.tokenizer.decode(prompt).startswith("<s>S<user>")
    assert chat.tokenizer.decode(prompt).endswith("<user>Who?<ai>")


def test_the_terminal_chat(tuned, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["generate.py", str(tuned), "--chat", "--temperature", "0"])
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"\nWhy?\n")))
    runpy.run_path(str(ROOT / "generate.py"), run_name="__main__")
    assert capsys.readouterr().out == "<think>hm</think>So\n"


def test_the_exported_template_gives_our_ids_and_stops(tuned, tmp_path):
    out = export_model(tuned, "transformers", tmp_path / "out")
    theirs, encoder = AutoTokenizer.from_pretrained(out), ChatEncoder(load_model(tuned)[1])
    conversation = [{"role": "system", "content": "S"}, *THINKING, *SEARCHING]
    (ours,) = documents_of(write_jsonl(tmp_path / "chat.jsonl", [{"messages": conversation}]), format="chat")
    assert theirs.apply_chat_template(conversation).input_ids == encoder.encode(ours)[0]
    prompt = theirs.apply_chat_template(THINKING[:1], add_generation_prompt=True, return_tensors="pt")
    output = AutoModelForCausalLM.from_pretrained(out).generate(**prompt, do_sample=False, max_new_tokens=20)
    assert theirs.decode(output[0]) == "<s><user>Why?<ai><think>hm</think>So</s>"
