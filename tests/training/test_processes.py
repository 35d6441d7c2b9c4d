"""Real processes: signals, kills, and several ranks on loopback."""

import json
import os
import signal
import socket
from pathlib import Path

import psutil
import pytest
from fixtures import (
    ROOT,
    TORCHRUN,
    TWO_RANKS,
    assert_same_run,
    finish,
    needs_signals,
    prose,
    run,
    saved_steps,
    series,
    settings_file,
    start,
    wait_for,
    write_jsonl,
)
from forked import Forked, run_forked

from evaluation import evaluate_model
from interop import load_model
from training import Trainer, train_model

pytestmark = needs_signals


def passes_step(config, step):
    return lambda: len(series(config)) > step


def assert_close_run(one, other):
    for key in ("train/loss", "train/grad_norm", "validation/loss"):
        assert dict(series(other, key)) == pytest.approx(dict(series(one, key)), rel=2e-3)


def test_signals_and_kills_lose_nothing(configure):
    changes = {"training__max_steps": 80, "model__dropout": 0.1}
    straight, config = configure("straight", **changes), configure(training__checkpoint_every=3, **changes)
    train_model(straight)
    checkpoints = Path(config.run_dir, "checkpoints")
    for number in (signal.SIGINT, signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGUSR1):
        reached = len(series(config))
        process = Forked("train.py", "--config", settings_file(config))
        wait_for(passes_step(config, reached + 1), process)
        if number == signal.SIGKILL:
            wait_for(lambda: any(checkpoints.glob(".*.partial")), process)
        process.send_signal(number)
        errors = process.finish(-number if number == signal.SIGKILL else 0)[1]
        if number != signal.SIGKILL:
            assert "same command" in errors and saved_steps(config)[-1] == len(series(config))
    train_model(config)
    assert_same_run(straight, config)


def test_a_second_ctrl_c_leaves_at_once():
    script = "from config.signals import *\nwith StopSignals().listening():\n for _ in 'ab': signal.raise_signal(2)"
    assert run("-c", script, status=130)[1].count("Finishing") == 1


def test_one_run_moves_between_one_rank_ddp_and_fsdp(configure, tmp_path):
    files = [write_jsonl(tmp_path / "big.jsonl", prose(60)), write_jsonl(tmp_path / "small.jsonl", ["A heron"])]
    changes = {"data__train": files, "data__validation": {"inline": prose(9, seed=3)}, "model__tie_embeddings": True}
    changes |= {"training__batch_size": 5, "training__micro_batch_size": 2, "training__validate_every": 3}
    changes |= {"model__n_layers": 3, "training__max_steps": 18}
    straight, config = configure("straight", **changes), configure(**changes)
    train_model(straight)
    command = ("train.py", "--config", settings_file(config))
    sharded = (*command, "--set", "runtime.strategy=fsdp")
    Trainer(config, stop_at=3).fit()
    assert run_forked(*command, "--stop-at", 6, ranks=2)[1].count("trainable") == 1
    Trainer(config, stop_at=9).fit()
    run_forked(*sharded, "--stop-at", 12, ranks=2)
    Trainer(config, stop_at=14).fit()
    run_forked(*sharded, "--stop-at", 16, "--set", "logging.layer_norms=true", ranks=2)
    run_forked(*sharded, ranks=2)
    assert_close_run(straight, config)

    last = Path(config.run_dir, "checkpoints/step-00000018")
    assert len(list(last.glob("model/*.safetensors"))) == 2
    assert {path.suffix for path in last.rglob("*") if path.is_file()} == {".json", ".safetensors"}
    assert evaluate_model(config.run_dir)["loss"] == pytest.approx(series(config, "validation/loss")[-1][1])
    assert load_model(last)[0].head is None


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_ranks_weigh_tokens_share_muon_sync_once_and_skip_together(configure, tmp_path, strategy):
    answers = [{"instruction": "Go", "output": "a b c d e f g h i j"[:length]} for length in (1, 3, 19, 2, 11)]
    changes = {"data__train": write_jsonl(tmp_path / "chat.jsonl", answers * 4), "data__format": "chat"}
    changes |= {"data__validation": changes["data__train"], "training__max_steps": 5, "training__micro_batch_size": 1}
    changes |= {"runtime__cpu_precision": "fp16", "tokenizer__file": None, "runtime__strategy": strategy}
    one, two = configure("one", **changes), configure("two", **changes)
    alone = json.loads(run_forked("tests/instrumented_rank.py", settings_file(one))[0].splitlines()[-1])
    output, errors = run_forked("tests/instrumented_rank.py", settings_file(two), ranks=2)
    assert errors.count("Training a tokenizer") == 1
    assert dict(series(two)) == pytest.approx(dict(series(one)), rel=0.01)
    assert series(two, "train/loss_scale") == series(one, "train/loss_scale")
    ranks = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    assert [rank["unchanged_steps"] for rank in (alone, *ranks)] == [[3]] * 3
    # In each step, the ranks deal out the blocks' 14 matrices. The head is not sent anywhere.
    assert [rank["matrices"] for rank in (alone, *ranks)] == [5 * (14 + 1), 5 * (7 + 1), 5 * (7 + 1)]
    assert [rank["reductions"] for rank in ranks] == [
        5 * (1 if strategy == "ddp" else 3)
    ] * 2  # FSDP: 2 blocks and the root


FAILING_RANK = """
import sys, threading, time, torch.distributed as dist
from config import RuntimeConfig
from launch.world import join_world
dist.destroy_process_group = lambda: time.sleep(600)  # as under NCCL, while another rank is in a collective
world = join_world(RuntimeConfig(device="cpu"))
threading.Thread(target=time.sleep, args=(600,)).start()
if world.rank == 1:
    raise ValueError("a fault of one rank")
world.any(True)
"""


def test_a_rank_that_fails_exits_at_once(tmp_path):
    (tmp_path / "rank.py").write_text(FAILING_RANK)
    agent = start(*TWO_RANKS, tmp_path / "rank.py", env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert "ValueError: a fault of one rank" in finish(agent, status=1)[1]


def test_a_sharded_fine_tune_scores_tasks_before_its_first_step(configure, trained_run, tmp_path):
    rows = [{"question": "A heron", "choices": [" paints", " river"], "answer": index % 2} for index in range(3)]
    changes = {"training__tasks": [f"mine={write_jsonl(tmp_path / 'task.jsonl', rows)}"], "training__max_steps": 2}
    one, two = (configure(name, training__init_from=trained_run, runtime__strategy="fsdp", **changes) for name in "ab")
    train_model(one)
    run_forked("train.py", "--config", settings_file(two), ranks=2)
    assert series(two, "tasks/mine/accuracy") == series(one, "tasks/mine/accuracy") != []
    assert series(two, "tasks/mine/accuracy")[0][0] == 0
    assert_close_run(one, two)


def test_two_nodes_stop_together_on_one_ranks_signal(configure):
    straight, config = configure("straight", training__max_steps=200), configure(training__max_steps=200)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address = ("--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", port)
    agents = [
        start(*TORCHRUN, *address, "--node-rank", node, "train.py", "--config", settings_file(config))
        for node in (0, 1)
    ]
    wait_for(passes_step(config, 3), agents[0])
    psutil.Process(agents[1].pid).children()[0].send_signal(signal.SIGUSR1)
    for agent in agents:
        finish(agent)
    stopped = len(series(config))
    assert saved_steps(config)[-1] == stopped < 200
    Trainer(straight, stop_at=stopped).fit()
    assert dict(series(config)[:10]) == pytest.approx(dict(series(straight)[: min(10, stopped)]), rel=2e-3)


def test_a_killed_rank_is_restarted_and_the_run_is_bit_equal(configure):
    changes = {"training__max_steps": 40, "training__checkpoint_every": 4, "model__dropout": 0.1}
    straight, config = configure("straight", **changes), configure(**changes)
    run_forked("train.py", "--config", settings_file(straight), ranks=2)
    agent = start(*TWO_RANKS, "--max-restarts", 1, "train.py", "--config", settings_file(config))
    wait_for(passes_step(config, 9), agent)
    psutil.Process(agent.pid).children()[1].kill()
    assert "Resuming from step" in finish(agent)[1]
    assert_same_run(straight, config)
