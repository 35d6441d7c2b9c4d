import json
import re
import runpy

import pytest
from fixtures import ROOT, lively_model, series, write_jsonl
from hypothesis import example, given
from hypothesis import strategies as st

from config import GenerationConfig, UserError
from evaluation import compare_models, evaluate_model
from evaluation.answers import Gsm8kQuestion, encode_question, grade, is_right, last_number
from evaluation.items import with_examples
from evaluation.report import format_comparison
from evaluation.scoring import Scorer
from evaluation.tasks import load_tasks
from generation import Reply
from generation.conversations import Question
from interop import export_model
from tokenizer.chat import Message
from training import train_model


def test_the_rule_for_answers():
    same = [(" The  River. ", "the river"), ("$1,234,567", "1234567"), ("2+2\n#### 4", "4"), ("Cafe\u0301", "café")]
    same += [("5", "5.0"), ("$14.00.", "14"), (".5", "0.50"), ("1e-05", "0.00001"), ("\N{MINUS SIGN}4", "-4")]
    same += [("1200", "1\N{NO-BREAK SPACE}200"), ("12", "\uff11\uff12")]
    different = [("1 200", "1200"), ("1,5", "15"), ("1.5", "15"), ("-4", "4"), ("It is 4", "4"), ("10", "1")]
    different += [("007", "7"), ("\uff10\uff17", "7"), ("", "0"), ("9007199254740993", "9007199254740992")]
    assert [pair for pair in same + different if is_right(*pair)] == same


def test_the_last_number_is_read_whole():
    replies = {"It costs $14.00.": "14.00", "3 or 3.0 euros": "3.0", "It is 1,250.": "1250", "So -$5": "-5"}
    replies |= {"10-3": "3", "1,2,3": "3", "It is 3/4": "3/4", "about .5": ".5", "Hm...7": "7", "None.": ""}
    assert {reply: last_number(reply) for reply in replies} == replies


@pytest.mark.parametrize("kind", [Question, Gsm8kQuestion])
def test_a_reply_that_was_cut_off_is_never_right(kind):
    item = kind([], "1", {})
    assert [grade(item, Reply(answer="1", cut_off=cut_off))["correct"] for cut_off in (False, True)] == [True, False]


def test_examples_come_before_a_question(tokenizer):
    system = Message("system", "s")
    first, second = (Question([system, Message("user", f"q{n}")], f"a{n}", {}) for n in (1, 2))
    item = with_examples([first, second], 1, None, "")[1]
    assert item.turns == [system, Message("user", "q1"), Message("assistant", "a1"), Message("user", "q2")]
    gsm8k = with_examples([Gsm8kQuestion(each.turns[1:], each.answer, {}) for each in (first, second)], 1, None, "")[1]
    texts = [tokenizer.decode(encode_question(each, tokenizer, None, 99).ids[1:]) for each in (item, gsm8k)]
    assert texts == ["s\n\nq1\na1\n\nq2", "Question: q1\nAnswer: a1\n\nQuestion: q2\nAnswer:"]


def test_a_base_model_answers_on_the_next_line_and_so_does_its_export(configure, tmp_path):
    answers = {"The miller?": "5", "A heron?": "7"}
    texts = write_jsonl(tmp_path / "texts.jsonl", [f"{q}\n{answer}\nNobody." for q, answer in answers.items()] * 20)
    train_model(config := configure(data__train=texts, data__validation=texts, training__max_steps=60))
    export_model(config.run_dir, "transformers", str(tmp_path / "export"))
    (tmp_path / "a.csv").write_text("problem,answer\n" + "".join(f"{q},{answer}.0\n" for q, answer in answers.items()))
    models, tasks = [config.run_dir, str(tmp_path / "export")], [f"mine={tmp_path / 'a.csv'}"]
    with pytest.raises(UserError, match="a.csv, line 2: .*data.question_key"):
        compare_models(models, tasks=tasks)
    results = compare_models(models, tasks=tasks, overrides=["data.question_key=problem"])
    assert [each["tasks"]["mine"]["exact_match"] for each in results.values()] == [1, 1]


@given(st.lists(st.sampled_from(["#### ", "1", "200", ",", ".", "$", "-", " so ", "\n"]), max_size=9).map("".join))
@example("It costs $1,200.")
@example("#### 1,200. Or 7")
def test_gsm8k_answers_are_found_as_by_the_harness(text):
    """The patterns are those of its gsm8k.yaml, version 3."""
    flexible = ["".join(groups) for groups in re.findall(r"(-?[$0-9.,]{2,})|(-?[0-9]+)", text)][-1:]
    for found, strict in ((flexible, False), (re.findall(r"#### (\-?[0-9\.\,]+)", text)[:1], True)):
        expected = "".join(found)
        for ignored in (",", r"\$", "(?s).*#### ", r"\.$"):
            expected = re.sub(ignored, "", expected)
        assert grade(Gsm8kQuestion([], "1", {}), Reply(answer=text), strict)["prediction"] == expected


def test_pass_at_k_and_the_standard_errors(tokenizer, tmp_path, monkeypatch):
    def complete(model, tokenizer, prompts, settings, samples, progress, indices):
        answers = ["yy", "yn", "nn", "nn"] if settings.temperature else "yyyn"
        return [[Reply(answer=answer, cut_off=answer == "n") for answer in group] for group in answers]

    monkeypatch.setattr("evaluation.scoring.complete", complete)
    path = write_jsonl(tmp_path / "a.jsonl", [{"question": "q", "answer": "Y."}] * 4)
    scores = Scorer(lively_model(), tokenizer, GenerationConfig(), samples=2).score(
        "a", load_tasks([f"a={path}"], None)["a"]
    )
    expected = {"exact_match": 0.75, "exact_match_standard_error": 0.25, "cut_off_fraction": 0.25, "pass_at_1": 0.375}
    expected |= {"pass_at_2": 0.5, "pass_at_2_standard_error": (0.25 / 3) ** 0.5}
    assert {key: scores[key] for key in expected} == pytest.approx(expected)


def test_a_chat_model_is_scored_on_what_follows_its_thought(configure, trained_run, tmp_path, monkeypatch, capsys):
    learned = [{"question": "Who?", "reasoning": "9", "answer": "12"}, {"question": "A heron?", "answer": "no"}]
    chats = write_jsonl(tmp_path / "chats.jsonl", learned * 8)
    rows = [{"question": "Who?", "answer": 12.0}, {"question": "Who?", "answer": 9}, learned[1], learned[1]]
    task = f"mine={write_jsonl(tmp_path / 'task.jsonl', rows)}"
    settings = {"data": {"train": chats, "validation": chats, "format": "chat"}, "generation": {"max_new_tokens": 9}}
    train_model(config := configure(**settings, training__max_steps=50, training__tasks=[task]))
    assert series(config, "tasks/mine/exact_match")[-1] == (50, 0.75)

    capsys.readouterr()
    output = tmp_path / "replies.jsonl"
    monkeypatch.setattr("sys.argv", ["", config.run_dir, "--task", task, "--json", "--samples=3", f"--output={output}"])
    runpy.run_path(str(ROOT / "evaluate.py"))["main"]()
    scores = json.loads(capsys.readouterr().out)["tasks"]["mine"]
    expected = {"exact_match": 0.75, "pass_at_3": 0.75, "thinking_fraction": 0.5, "thought_tokens": 1}
    assert {key: scores[key] for key in expected} == expected and scores["cut_off_fraction"] == 0
    written = list(map(json.loads, output.read_text().splitlines()))
    assert len(written) == 4 + 4 * 3 and (written[1]["reply"], written[1]["correct"]) == ("<think>9</think>12", False)

    short = evaluate_model(config.run_dir, tasks=[task], overrides=["generation.max_new_tokens=2"])["tasks"]["mine"]
    assert short["cut_off_fraction"] >= 0.5 and short["predictions"][:2] == ["", ""]
    both = compare_models([config.run_dir, str(trained_run)], tasks=[task])
    assert [each["tasks"]["mine"]["chat"] for each in both.values()] == [True, False]
    assert "0.7500 ± 0.2500" in format_comparison(both)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "q"}, "'answer' must be a text or a number"),
        ({"question": "q", "answer": ["a"]}, "'answer' must be a text or a number"),
        ({"question": None, "answer": "a"}, "has no prompt"),
        ({"question": "q", "story": "Mira owns a red kite.", "answer": "a"}, "'story' holds text"),
        ({"question": "z" * 40, "answer": "a"}, "no room for a reply"),
    ],
)
def test_a_bad_question_names_its_line(trained_run, tmp_path, row, message):
    path = write_jsonl(tmp_path / "a.jsonl", [{"question": "q", "answer": 0}, row])
    with pytest.raises(UserError, match=f"a.jsonl, line 2: .*{message}"):
        evaluate_model(str(trained_run), tasks=[f"mine={path}"])
