"""Chat rows as other trainers write them."""

import dataclasses
import json
import re
from itertools import groupby

import pytest

from config import DataConfig, UserError
from data import BadRecord
from generation.conversations import Row, question_text, read_conversation, read_question
from tokenizer import Tokenizer
from tokenizer.chat import ChatEncoder


def user(content="q", **fields):
    return {"role": "user", "content": content, **fields}


def assistant(content="a", **fields):
    return {"role": "assistant", "content": content, **fields}


def call(name):
    return [{"type": "function", "function": {"name": name, "arguments": '{"query": "x"}'}}]


@pytest.fixture
def shown(tokenizer):
    """A row as it is learned: ⟦⟧ around what counts in the loss, and «» around text that spells a control token."""

    def show(record, template=None, **settings):
        conventions = dataclasses.replace(tokenizer.conventions, **({"chat_template": template} if template else {}))
        turns = read_conversation(Row(record, DataConfig(**settings)))
        if not turns:
            return None
        ids, loss_mask = ChatEncoder(Tokenizer(tokenizer.definition, conventions)).encode(turns)
        text = ""
        for counts, pairs in groupby(zip(ids, loss_mask, strict=True), lambda pair: pair[1]):
            part = ""
            for special, run in groupby((token for token, _ in pairs), lambda token: token < 11):
                decoded = tokenizer.decode(list(run))
                part += decoded if special else tokenizer.spelling.sub(r"«\g<0>»", decoded)
            text += f"⟦{part}⟧" if counts else part
        return text

    return show


THOUGHT = "<s><user>q<ai>⟦<think>hm</think>a</s>⟧"
CORRECTED = "<s><user>q<ai>no</s><user>q<ai>⟦a</s>⟧"


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        *(
            ({"messages": [user(), assistant("no", **flag), user(), assistant(weight=1)]}, CORRECTED)
            for flag in ({"weight": 0}, {"weight": 0.0}, {"train": False}, {"masked": True}, {"loss_mask": 0})
        ),
        ({"messages": [user(), assistant(), user(), assistant("no", weight=0)]}, "<s><user>q<ai>⟦a</s>⟧"),
        ({"prompt": [user(), assistant("no"), user()], "completion": [assistant()]}, CORRECTED),
        ({"prompt": "q", "completion": [user(), assistant()]}, "<s><user>q<ai>⟦a</s>⟧"),
        ({"prompt": "q", "completion": "a", "label": False}, None),
        ({"messages": [user(), assistant()], "weight": 0}, None),
        (
            {"instruction": "q", "output": "a", "history": [["p", "b"]], "system": "S"},
            "<s>S<user>p<ai>⟦b</s>⟧<user>q<ai>⟦a</s>⟧",
        ),
        ({"instruction": "i", "question": "q", "input": "n", "answer": "a"}, "<s><user>i\n\nq\n\nn<ai>⟦a</s>⟧"),
        ({"messages": [user(thinking=None), assistant(thinking="hm")]}, THOUGHT),
        ({"messages": [user(), assistant()], "reasoning": "hm"}, THOUGHT),
        ({"messages": json.dumps([user(), assistant("hm\n</think>\n\na")])}, THOUGHT),
        ({"messages": [user(), assistant([{"type": "thinking", "thinking": "hm"}, {"text": "a"}])]}, THOUGHT),
        ({"prompt": "q", "response": "End with </think> here"}, "<s><user>q<ai>⟦End with «</think>» here</s>⟧"),
        (
            {"messages": [user(), assistant(None, tool_calls=call("web_search"))]},
            "<s><user>q<ai>⟦<search_start>x<search_end>⟧",
        ),
    ],
)
def test_what_is_learned_from_a_row(shown, record, expected):
    assert shown(record) == expected


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [{"role": "user", "text": "q"}, assistant()]}, "has no text.*'text'"),
        ({"messages": [user(None), assistant()]}, "no prompt"),
        ({"messages": [assistant()]}, "no prompt"),
        ({"messages": [user(), assistant(None), user(), assistant()]}, "turn 2, by the assistant, is empty"),
        ({"messages": [user(), assistant(None, thinking="hm")]}, "turn 2, by the assistant, is empty"),
        ({"messages": [{"speaker": "user", "content": "q"}]}, "no role.*'speaker'"),
        ({"messages": [user([{"type": "image_url", "image_url": 7}]), assistant()]}, "only text"),
        ({"messages": [user(), assistant(None, tool_calls=call("run_sql"))]}, "'run_sql'"),
        ({"instruction": "", "output": "a"}, "no prompt"),
        ({"instruction": "q", "reply": "a"}, "no answer.*'reply'.*data.answer_key"),
        ({"question": "q", "answer": 42}, "'answer' must be a string"),
        ({"prompt": "q", "output": "a", "history": "none"}, "'history'"),
    ],
)
def test_nothing_missing_becomes_empty_and_errors_name_only_what_the_row_has(shown, record, message):
    with pytest.raises(BadRecord, match=message) as caught:
        shown(record)
    assert all(f'"{name}"' in json.dumps(record) for name in re.findall(r"'(\w+)'", str(caught.value)))


@pytest.mark.parametrize(
    ("question", "answer"), [("q", "Label"), ("train", "weight"), ("system", "reasoning"), ("history", "thought")]
)
def test_a_field_that_the_user_names_has_only_that_meaning(shown, question, answer):
    record = {question: "0", answer: "false"}
    assert shown(record, question_key=question, answer_key=answer.lower()) == "<s><user>0<ai>⟦false</s>⟧"


def test_a_usual_field_may_be_named_as_the_reasoning(shown):
    assert shown({"question": "q", "context": "hm", "answer": "a"}, reasoning_key="context") == THOUGHT
    assert shown({"question": "q", "output": "hm", "answer": "a"}, reasoning_key="output") == THOUGHT


STORY = "Mira owns a red kite."


@pytest.mark.parametrize("text", [STORY, "a b c d e f g h", "米拉有一只红色的风筝"])
def test_running_text_that_is_not_used_is_refused_with_the_way_to_name_it(shown, text):
    record = {"story": text, "question": "q", "answer": "a"}
    for read in (read_conversation, read_question):
        with pytest.raises(BadRecord, match="'story' holds text.*data.question_key"):
            read(Row(record))
    assert shown(record, question_key=["story", "question"]) == f"<s><user>{text}\n\nq<ai>⟦a</s>⟧"
    with pytest.raises(BadRecord, match="'story' holds text"):
        shown(record, question_key=["misspelt", "question"])
    assert shown(record, question_key="question") == "<s><user>q<ai>⟦a</s>⟧"


def test_a_list_of_running_texts_is_refused_too():
    with pytest.raises(BadRecord, match="'stories' holds text"):
        read_question(Row({"stories": [STORY], "question": "q", "answer": "a"}))


def test_a_passage_is_read_and_labels_and_copies_are_no_running_text(shown, capsys):
    labels = {"subject": "high school world history", "id": "x" * 64, "url": "https://example.org/a?b=c", "n": 3}
    assert shown({"passage": STORY, "question": "q", "answer": "a"} | labels) == f"<s><user>q\n\n{STORY}<ai>⟦a</s>⟧"
    assert shown({"prompt": STORY, "messages": [user(STORY), assistant()]}) == f"<s><user>{STORY}<ai>⟦a</s>⟧"
    assert not capsys.readouterr().err


def test_unused_text_in_a_turn_is_refused_too(shown):
    record = {"messages": [user(name=None), assistant(rationale=STORY)]}
    with pytest.raises(BadRecord, match="'rationale'.*data.reasoning_key"):
        shown(record)
    assert shown(record, reasoning_key="rationale") == THOUGHT.replace("hm", STORY)
    assert shown(record, question_key="messages") == "<s><user>q<ai>⟦a</s>⟧"


@pytest.mark.parametrize(
    ("record", "settings"),
    [
        ({"Question ": "q", "context": "c", "ANSWER": "5", "system": "S"}, {}),
        ({"instruction": "q", "output": "5", "history": [["p", "b"]], "reasoning": STORY}, {}),
        ({"messages": [user("p"), assistant("b"), user("half \ud83d"), assistant("hm</think>5")]}, {}),
        ({"problem": "q", "work": "hm #### 5"}, {"question_key": "problem", "answer_key": "work"}),
    ],
)
def test_a_row_gives_the_same_prompt_and_answer_as_a_chat_and_as_a_question(record, settings):
    row = Row(record, DataConfig(**settings, reasoning_separator="####"))
    turns, question = read_conversation(row), read_question(row)
    assert question.turns == list(turns[:-1]) and question.answer == question.row["answer"] == turns[-1].content == "5"
    assert question_text(question.turns).encode() == question_text(turns).encode()


def test_a_question_may_have_a_number_or_no_answer_and_never_shows_its_solution():
    assert read_question(Row({"question": "q", "answer": 5.0, "solution": STORY})).answer == "5"
    assert read_question(Row({"question": "q", "answer": {"a": 1}}), False).row["answer"] == {"a": 1}
    with pytest.raises(BadRecord, match="data.answer_key"):
        read_question(Row({"question": "q", "result": 5}))


def test_a_template_that_opens_a_turn_with_an_empty_thought(shown):
    template = "{% for m in messages %}{{ '<user>' if m.role == 'user' else '<ai>' }}{{ m.content }}</s>{% endfor %}"
    template += "{% if add_generation_prompt %}<ai><think></think>{% endif %}"
    record = {"messages": [user(), assistant(reasoning_content="hm")]}
    assert shown(record, template=template) == "<user>q</s><ai><think>⟦hm</think>a</s>⟧"
    with pytest.raises(UserError, match="rewrites earlier turns"):
        shown(record, template="{{ messages | length }}" + template)


def test_two_spellings_of_one_field_are_refused():
    with pytest.raises(BadRecord, match="several fields could be 'answer'"):
        read_question(Row({"question": "q", "Answer": "a", "ANSWER": "b"}))
