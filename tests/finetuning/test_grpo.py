"""Learning from rewards, with a model that answers yes or no at random, and sometimes thinks first."""

import copy
import json
import math
import random
import statistics
from collections import Counter

import pytest
import torch
from fixtures import assert_same_run, saved_steps, series, settings_file, tensorboard_steps, write_jsonl
from forked import run_forked

from config import GenerationConfig, RunError, UserError, get_config
from evaluation import evaluate_model
from experiments.dry_run import dry_run
from finetuning.grpo.rewards import REWARDS, apply_reward
from generation import Reply, reply
from generation.conversations import Row, read_question
from interop import export_model, load_model
from training import Trainer, train_model

QUESTIONS = [{"question": f"Is {number} odd?", "answer": "yes"} for number in range(20)]


@pytest.fixture(scope="module")
def undecided(base_settings, tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("undecided"), random.Random(0)
    rows = [
        row | {"answer": rng.choice(["yes", "no", "no"]), "reasoning": rng.choice(["", "hm"])} for row in QUESTIONS * 10
    ]
    data = {"train": write_jsonl(folder / "chats.jsonl", rows), "format": "chat"}
    train_model(get_config(base_settings | {"run_dir": str(folder / "run"), "data": data}, ["training.max_steps=50"]))
    return str(folder / "run")


@pytest.fixture
def configure(base_settings, undecided, tmp_path):
    settings = {
        "grpo": {"group_size": 4},
        "data": {"train": write_jsonl(tmp_path / "questions.jsonl", QUESTIONS)},
        "training": {"init_from": undecided, "batch_size": 3, "max_steps": 4, "log_every": 1},
        "runtime": base_settings["runtime"],
        "generation": {"max_new_tokens": 10},
    }

    def make(name="run", **changes):
        overrides = [f"{key.replace('__', '.')}={json.dumps(value)}" for key, value in changes.items()]
        return get_config(settings | {"run_dir": str(tmp_path / name)}, overrides)

    return make


def weights(run):
    return load_model(run)[0].state_dict()


@pytest.mark.parametrize("variant", ["standard", "speedrun"])
def test_the_loss_and_its_gradient_are_those_of_a_loop_without_dropout(configure, base_settings, tmp_path, variant):
    def reward(row, reply):
        return 1.0 if row["question"] == "Is 1 odd?" else len(reply)  # so one group has no signal

    grpo, validation = {"temperature": 1.3, "group_size": 5}, configure().data.train
    shape = [f"model.variant={variant}", "model.dropout=0.5"]  # the speedrun has a pointer head
    train_model(get_config(base_settings | {"run_dir": str(tmp_path / "base")}, shape))
    changes = {"training__init_from": str(tmp_path / "base"), "model__dropout": 0.5, "data__validation": validation}
    step = Trainer(configure(grpo=grpo, training__micro_batch_size=4, **changes), reward=reward).method
    model = copy.deepcopy(step.model).eval()
    loss = step.forward_backward([read_question(Row(QUESTIONS[n])) for n in (0, 1, 12, 3)], 1)["train/loss"]
    groups = step.groups

    terms = []
    for group in groups:
        mean, deviation = statistics.mean(group.rewards), statistics.stdev(group.rewards)
        for each, value in zip(group.replies, group.rewards, strict=True):
            logits = model(torch.tensor([group.prompt + each.ids]))[0, len(group.prompt) - 1 : -1]
            assert each.log_probs == pytest.approx(
                logits.log_softmax(1)[range(len(each.ids)), each.ids].tolist(), abs=1e-4
            )
            log_probs = (logits / 1.3).log_softmax(dim=1)[range(len(each.ids)), each.ids]
            terms.append(-(value - mean) / (deviation or 1) * log_probs)
    expected = torch.cat(terms).mean()
    expected.backward()
    assert {len(set(group.rewards)) > 1 for group in groups} == {True, False}
    torch.testing.assert_close(loss, expected)
    for ours, theirs in zip(step.model.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.to_dense(), theirs.grad, rtol=1e-4, atol=1e-6)


def test_the_model_learns_what_is_rewarded_and_every_tool_takes_the_run(configure, undecided, tmp_path):
    task = f"odd={configure().data.train}"
    config = configure(training__max_steps=10, training__batch_size=8, optimizer__lr=0.003, training__tasks=[task])
    assert "8 questions per step, with 4 replies to each" in "\n".join(dry_run(config))
    assert evaluate_model(undecided, tasks=[task])["tasks"]["odd"]["exact_match"] < 0.5
    last = train_model(config)
    assert last["tasks/odd/exact_match"] == last["validation/reward"] == 1
    assert evaluate_model(config.run_dir)["tasks"]["validation"]["exact_match"] == 1
    for tag in ("1 reward", "2 reply length", "3 fraction that thinks"):
        assert tensorboard_steps(config, f"Overview/{tag}") == list(range(1, 11))
    assert tensorboard_steps(config, "tasks/odd/exact_match") == [0, 5, 10]

    exported = export_model(config.run_dir, "transformers", tmp_path / "export")
    assert reply(*load_model(exported), ["Is 3 odd?"], GenerationConfig(temperature=0))[0].endswith("yes")
    assert "`validation/reward`: 1.0000" in (exported / "README.md").read_text()


@pytest.mark.parametrize("changes", [{}, {"lora": {"rank": 2}}])
def test_a_resume_and_a_branch_are_exact(configure, undecided, changes):
    whole, parts = (configure(name, training__batch_size=8, **changes) for name in ("whole", "parts"))
    train_model(whole)
    Trainer(parts, stop_at=2).fit()  # the next step crosses the end of an epoch
    start = {"training__init_from": None, "training__max_steps": None, "training__resume_from": parts.run_dir}
    branch = configure("branch", training__batch_size=8, **start, **changes)
    train_model(branch)
    train_model(parts)
    assert_same_run(whole, parts)
    assert series(branch, "grpo/reward") == series(whole, "grpo/reward")[2:]
    before, after = weights(undecided), weights(whole.run_dir)
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed and ("norm.weight" in changed) == (not changes)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_learn_what_one_does(configure, strategy):
    one, two = configure("one"), configure("two", runtime__strategy=strategy, training__micro_batch_size=2)
    train_model(one)
    run_forked("train.py", "--config", settings_file(two), ranks=2)
    for key in ("grpo/reward", "grpo/reply_tokens", "train/tokens", "validation/reward"):
        assert series(one, key) == series(two, key)
    norms = [[norm for _, norm in series(config, "train/grad_norm")] for config in (one, two)]
    assert all(norms[0]) and norms[0] == pytest.approx(norms[1], rel=1e-3)


def test_an_epoch_asks_each_question_once_and_none_that_is_held_out(configure):
    asked = Counter()
    config = configure(training__max_steps=None, training__validate_every=0)
    rows = [{"Question": row["question"], "id": number} for number, row in enumerate(QUESTIONS)]  # with no answer
    Trainer(config, documents=rows, reward=lambda row, reply: asked.update([row.pop("id")]) or len(reply)).fit()
    assert sorted(asked.values()) == [2] + [4] * 19  # the one that is held out, before and after


@pytest.mark.parametrize("rewards", [(0, 0), (0.1 + 0.2, 0.3), (0.1 + 0.2 - 0.3, 0)])
def test_a_run_without_a_signal_says_so_and_leaves_the_weights_alone(configure, undecided, capsys, rewards):
    config = configure(optimizer__weight_decay=0.5, training__max_steps=100)
    Trainer(config, reward=lambda row, reply: rewards[len(reply) % 2], stop_at=3).fit()
    assert capsys.readouterr().err.count("nothing learned") == 3
    torch.testing.assert_close(weights(config.run_dir), weights(undecided), rtol=0, atol=0)


def test_a_step_without_a_signal_is_not_moved_by_momentum(configure):
    trainer = Trainer(configure(), reward=lambda row, reply: len(reply) * (trainer.step == 0))
    states = [copy.deepcopy(trainer.model.state_dict()) for _ in trainer.steps()]
    assert series(trainer.config, "train/grad_norm")[0][1] > 0
    torch.testing.assert_close(states[0], states[-1], rtol=0, atol=0)


@pytest.mark.parametrize("failure", [lambda: 1 / 0, lambda: math.nan, lambda: None])
def test_a_reward_that_fails_saves_and_names_the_question(configure, failure):
    rows = []

    def reward(row, reply):
        rows.append(row)
        return failure() if trainer.step == 2 else len(reply)

    trainer = Trainer(configure(), reward=reward)
    with pytest.raises(RunError, match="the reward failed") as error:
        trainer.fit()
    assert f"questions.jsonl, line {QUESTIONS.index(rows[-1]) + 1}:" in str(error.value)
    assert saved_steps(trainer.config)[-1] == 2
    with pytest.raises(UserError, match="grpo.reward"):  # and not with the default reward
        Trainer(configure())
    assert Trainer(configure(), reward=lambda row, reply: len(reply)).fit()["step"] == 4


def test_a_reward_that_fails_on_one_rank_stops_both(configure):
    config = configure()
    code = f"""
from config import get_config, run_command
from training import Trainer
trainer = Trainer(get_config({settings_file(config)!r}), reward=lambda *_: 1 / (trainer.step * trainer.world.rank - 1))
run_command(trainer.fit)"""
    _, errors = run_forked("-c", code, ranks=2, status=1)
    assert "ZeroDivisionError" in errors and "questions.jsonl, line" in errors and saved_steps(config) == [1]


def test_named_fields_and_a_mixture_give_the_questions(configure, tmp_path):
    def source(name, weight):
        rows = [{"q": row["question"], "a": name, "context": "z" * 40} for row in QUESTIONS]
        return {"path": write_jsonl(tmp_path / f"{name}.jsonl", rows), "weight": weight}

    data = {"train": [source("yes", 3), source("no", 1)], "question_key": "q", "answer_key": "a"}
    config = configure(data=data, training__batch_size=4, training__max_steps=2)
    last = Trainer(config, reward=lambda row, reply: row["answer"] == "yes").fit()
    assert (last["grpo/reward"], last["validation/reward"]) == (0.75, 0.5)


def test_a_fork_adds_a_reward_to_the_table(configure, monkeypatch):
    monkeypatch.setitem(REWARDS, "seven", lambda row, reply: 7)
    assert train_model(configure(grpo__reward="seven", training__max_steps=1))["grpo/reward"] == 7


def test_a_question_that_leaves_no_room_is_a_bad_record(configure, tmp_path):
    long = {"question": "z" * 40, "answer": "yes"}
    path = write_jsonl(tmp_path / "long.jsonl", [*QUESTIONS * 10, long])
    with pytest.raises(UserError, match="long.jsonl, line 201: .*no room for a reply"):
        Trainer(configure(data__train=path))
    questions = Trainer(configure(data__train=path, data__on_bad_record="skip")).method.questions.train[0]
    assert {question.row["question"] for question in questions} <= {row["question"] for row in QUESTIONS}


def test_a_reply_that_was_cut_off_earns_nothing_for_being_right():
    question = read_question(Row({"question": "q", "answer": 1}))
    for reward in (*REWARDS.values(), lambda row, reply: "1" in reply):
        assert [apply_reward(reward, question, Reply(answer="1", cut_off=cut)) for cut in (False, True)] == [1, 0]
    assert apply_reward(lambda row, reply: -len(reply), question, Reply(answer="1 and 1")) == -7


@pytest.mark.parametrize(
    ("text", "answer", "right"),
    [("It costs $14.00.", "14", 1), ("It is 1,250.", 1250, 1), ("It costs $14.50.", 14.0, 0), ("$140.", "14", 0)],
)
def test_the_last_number_is_read_whole(text, answer, right):
    assert REWARDS["last_number"]({"answer": answer}, text) == right


def test_rows_with_choices_are_refused_and_rows_without_weight_left_out(configure, tmp_path):
    choices = [row | {"choices": ["no", "yes"], "answer": 1} for row in QUESTIONS]
    with pytest.raises(UserError, match=r"choices.jsonl, line \d+: grpo cannot learn from choices"):
        Trainer(configure(data__train=write_jsonl(tmp_path / "choices.jsonl", choices)))
    asked, rows = set(), [row | {"weight": number % 2} for number, row in enumerate(QUESTIONS)]
    config = configure(data__train=write_jsonl(tmp_path / "weights.jsonl", rows), training__max_steps=None)
    Trainer(config, reward=lambda row, reply: asked.add(row["question"]) or 0).fit()
    assert asked == {row["question"] for row in QUESTIONS[1::2]}


def test_what_chat_tuning_holds_out_of_a_file_is_held_out_here_too(configure, tmp_path):
    rows = [{"question": f"Is {number} odd?", "answer": "yes", "reasoning": "hm"} for number in range(300)]
    data = {"train": write_jsonl(tmp_path / "both.jsonl", rows), "format": "chat"}
    chats = Trainer(configure("chat", grpo=None, data=data)).plan.splits.validation[0].documents()
    held_out, method = {turns[0].content for turns in chats}, Trainer(configure(data=data, seed=5)).method
    assert held_out and held_out == {question.turns[0].content for question in method.questions.validation[""]}
    assert {row["question"] for row in rows} - held_out == {each.turns[0].content for each in method.questions.train[0]}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"training__init_from": None}, "Name one in training.init_from"),
        ({"grpo__reward": "os.system"}, "the rewards are exact_match"),
        ({"grpo__group_size": 1}, "grpo.group_size"),
        ({"training__max_steps": None, "training__max_minutes": 1}, "does not go with grpo"),
        ({"training__input_noise": 0.1}, "does not go with grpo"),
        ({"runtime__compile": True}, "runtime.compile does not go with grpo"),
        ({"data__question_key": "question", "data__answer_key": "result"}, "'result'"),
    ],
)
def test_bad_settings_are_refused_by_the_run_and_by_the_dry_run(configure, changes, message):
    for start in (Trainer, lambda config: list(dry_run(config))):
        with pytest.raises(UserError, match=message):
            start(configure(**changes))


def test_pretraining_does_not_import_the_package(base_settings, tmp_path):
    config = get_config(base_settings | {"run_dir": str(tmp_path / "run")}, ["training.max_steps=1"])
    with pytest.raises(UserError, match='a section "grpo"'):
        Trainer(config, reward=lambda row, reply: 1)
    code = f"import firstlight as f, sys; f.train_model(f.get_config({settings_file(config)!r}))"
    run_forked("-c", f"{code}; assert 'finetuning.grpo' not in sys.modules")
