import json
import re

import pytest
from fixtures import series, write_jsonl

from config import DataConfig, UserError
from evaluation import evaluate_model
from evaluation.items import Item
from evaluation.likelihood import encode_item
from evaluation.report import format_results
from evaluation.tasks import load_tasks
from training import train_model

HELLASWAG = {"activity_label": "Art", "ctx_a": "[header] Paint [title] Go.", "ctx_b": "he", "endings": ["a [x] b", "c"]}
ARC = {"question": "q", "choices": {"text": ["a", "b"], "label": ["1", "2"]}, "answerKey": "2"}
CHOICE = {"question": "q", "choices": ["a", "b"], "answer": "B"}
SECOND = Item(["q"], ["a", "b"], 1)


def items_of(tmp_path, rows, name="mine", **options):
    return load_tasks([f"{name}={write_jsonl(tmp_path / 'a.jsonl', rows)}"], options.pop("limit", None), **options)[
        name
    ]


def item_of(tmp_path, name="mine", **row):
    return items_of(tmp_path, [row], name)[0]


@pytest.mark.parametrize(
    ("name", "row", "item"),
    [
        ("lambada", {"text": "A heron paints"}, Item(["A heron"], ["paints"])),
        ("hellaswag", HELLASWAG | {"label": "1"}, Item(["Art: Paint. Go. He"], ["a b", "c"], 1)),
        ("arc_easy", ARC, Item(["Question: q\nAnswer:"], ["a", "b"], 1)),
        ("blimp", {"sentence_good": "a", "sentence_bad": "b"}, Item([""], ["a", "b"])),
        ("mine", CHOICE, SECOND),
        ("mine", ARC, SECOND),
        ("mine", {"Question": "q", "options": '["a", "b"]', "Answer": "b", "subject": "high school art"}, SECOND),
        ("mine", {"question": "q", "option_a": "a", "option_b": "b", "answer": "b"}, SECOND),
        (
            "mine",
            {"question": "q", "A": "B", "B": "A", "C": "", "D": 4, "answer": "B"},
            Item(["q"], ["B", "A", "4"], 1),
        ),
        (
            "mine",
            CHOICE | {"context": "p", "explanation": "It is so for this reason."},
            Item(["p\n\nq"], ["a", "b"], 1),
        ),
        ("mine", {"context": "q ", "continuation": "a"}, Item(["q"], ["a"], is_core=True)),
        (
            "mine",
            {"context_options": ["p", "q"], "continuation": "a", "gold": 1},
            Item(["p", "q"], ["a"], 1, " ", True),
        ),
    ],
)
def test_each_layout(tmp_path, name, row, item):
    assert item_of(tmp_path, name, **row) == item


def test_piqa_takes_its_labels_from_beside_it(tmp_path):
    (tmp_path / "a-labels.lst").write_text("1\n")
    assert item_of(tmp_path, "piqa", goal="g", sol1="1", sol2="2") == Item(["Question: g\nAnswer:"], ["1", "2"], 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("separator", [",", ";"])
def test_lettered_columns_are_choices(tmp_path, encoding, separator):
    text = "question,A,B,C,D,answer\nCapital of France?,Rome,Paris,Oslo,Bern,B\n".replace(",", separator)
    (tmp_path / "a.csv").write_text(text, encoding)
    expected = Item(["Capital of France?"], ["Rome", "Paris", "Oslo", "Bern"], 1)
    assert load_tasks([f"mine={tmp_path / 'a.csv'}"], None) == {"mine": [expected]}


def test_operands_are_no_choices(tmp_path):
    assert item_of(tmp_path, question="1 + 0 =", a=1, b=0, answer=1).answer == "1"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"query": "q", "choices": ["a", "b"], "gold": 2}, "the answer 2"),
        (CHOICE | {"choices": ["a"]}, "two or more"),
        (CHOICE | {"choices": ["a", None]}, "must be a string"),
        (CHOICE | {"story": "Mira owns a red kite."}, "'story' holds text .* data.question_key"),
        ({"problem": "q", "choices": ["a", "b"], "answer": 0}, "data.question_key"),
        ({"question": "q", "choices": ["a", "b"], "key": 0}, "data.answer_key"),
        ({"question": "q", "option1": "a", "option2": "b", "answer": 1}, "numbered choices"),
        ({"question": "q", "answer": "a"}, "no choices, but others do"),
    ],
)
def test_a_bad_item_names_its_line(tmp_path, row, message):
    with pytest.raises(UserError, match=f"a.jsonl, line 2: .*{message}"):
        items_of(tmp_path, [CHOICE, row])


def test_named_fields_apply_to_the_files_that_have_them(tmp_path):
    data = DataConfig(question_key=["story", "problem"], answer_key="key")
    row = {"problem": "q", "story": "Mira owns a red kite.", "choices": ["a", "b"], "key": 1}
    assert items_of(tmp_path, [row], data=data) == [Item(["Mira owns a red kite.\n\nq"], ["a", "b"], 1)]
    assert items_of(tmp_path, [CHOICE], data=data) == [SECOND]
    with pytest.raises(UserError, match="data.question_key"):  # and not the question without its story
        items_of(tmp_path, [row], data=DataConfig(question_key=["stroy", "problem"], answer_key="key"))


def test_a_number_that_is_both_an_index_and_a_choice_is_refused(tmp_path):
    row = {"question": "4 - 3 =", "choices": ["1", "2", "7"]}
    for answer in (1, 1.0):
        with pytest.raises(UserError, match="line 1: 1 may be a choice or an index.*quotes.*gold"):
            item_of(tmp_path, **row, answer=answer)
    clear = [{"answer": "1"}, {"gold": 1}, {"answer": 7}, {"answer": 0}, {"answer": 1, "choices": ["0", "1"]}]
    assert [item_of(tmp_path, **row | each).answer for each in clear] == [0, 1, 2, 0, 1]
    assert item_of(tmp_path, "piqa", goal="g", sol1="1", sol2="2", label=1).answer == 1


def test_a_question_may_be_empty_but_not_null(tmp_path):
    assert item_of(tmp_path, question="", choices=["a", "b"], answer=0).contexts == [""]
    for question in (None, 0, float("nan")):
        with pytest.raises(UserError, match="line 1: .*question"):
            item_of(tmp_path, question=question, choices=["a", "b"], answer=0)


@pytest.mark.parametrize(
    ("name", "row", "text"),
    [
        ("mine", {"question": "答案是:"}, "答案是:猫"),
        ("mine", {"question": "สัตว์นี้คือ"}, "สัตว์นี้คือ猫"),
        ("mine", {"question": ""}, "猫"),
        ("mine", {"question": "In Chinese:"}, "In Chinese: 猫"),
        ("mine", {"question": "정답은"}, "정답은 猫"),
        ("mine", {"question": "是", "delimiter": " "}, "是 猫"),
        ("mine", {"question": "So", "delimiter": "\n"}, "So\n猫"),
        ("mine", {"question": "So", "delimiter": ""}, "So猫"),
        ("hellaswag", {"query": "是"}, "是 猫"),
    ],
)
def test_what_comes_between_a_question_and_a_choice(tokenizer, tmp_path, name, row, text):
    request = encode_item(tokenizer, item_of(tmp_path, name, **row, choices=["猫", "狗"], answer=0), 64)[0]
    assert tokenizer.decode(request.ids[1:].tolist()) == text


def test_examples_are_other_rows_with_their_answers_whatever_the_limit(tmp_path):
    rows = [{"question": f"q{n}", "choices": ["no", f"a{n}"], "answer": 1} for n in range(4)]
    items = items_of(tmp_path, rows, shots=3)
    for n, item in enumerate(items):
        *examples, question = item.contexts[0].split("\n\n")
        assert question == f"q{n}" and sorted(examples) == [f"q{other} a{other}" for other in range(4) if other != n]
    assert items_of(tmp_path, rows, shots=3, limit=2) == items[:2]
    with pytest.raises(UserError, match="a.jsonl has 4 rows, which cannot give"):
        items_of(tmp_path, rows, shots=4)


def test_tasks_in_training_equal_evaluate_and_a_long_choice_is_wrong(configure, tmp_path):
    pairs = [
        {"sentence_good": f"{who} watches the river.", "sentence_bad": f"{who} river the watches."} for who in "ABC"
    ]
    long = [{"question": "q", "choices": choices, "answer": 0} for choices in (["z" * 40, "a"], ["a", "z" * 40])]
    tasks = [f"blimp={write_jsonl(tmp_path / 'pairs.jsonl', pairs)}", f"long={write_jsonl(tmp_path / 'l.jsonl', long)}"]
    train_model(config := configure(training__tasks=tasks, training__tasks_every=15, training__max_steps=40))
    results = evaluate_model(config.run_dir, tasks=tasks)
    assert [step for step, _ in series(config, "tasks/blimp/accuracy")] == [15, 30, 40]
    assert series(config, "tasks/blimp/accuracy")[-1][1] == results["tasks"]["blimp"]["accuracy"] == 1
    assert series(config, "tasks/long/too_long")[-1][1] == results["tasks"]["long"]["too_long"] == 2
    assert results["tasks"]["long"]["accuracy"] == 0 and json.dumps(results)
    assert "1.0000 ± 0.0000" in format_results(results) and re.search("long/too_long +2", format_results(results))
