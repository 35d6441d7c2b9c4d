"""Real processes: sharing the machine, stopping, and the frozen code of `--against`."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from fixtures import ROOT, needs_signals, saved_steps, series, settings_file, wait_for

from config import UserError
from experiments import jobs
from experiments.jobs import share_machine
from experiments.sweep import sweep
from training import provenance, train_model

# It stands in for both child.py and train.py. Two such runs must meet, and one with another seed fails.
MEET = """
import json, os, pathlib, signal, sys, time
config = json.loads(pathlib.Path(sys.argv[-1]).read_text())
folder = pathlib.Path(config["run_dir"]).parents[1]
if config["seed"] == 5:
    exit("error: no luck")
(folder / ("slot-" + os.environ["SLOT"])).touch()
while len(list(folder.glob("slot-*"))) < 2:
    time.sleep(0.01)
os.kill(int(sys.argv[1]), signal.SIGINT) if os.environ["SLOT"] == "0" else None
time.sleep(100)
"""


@needs_signals
def test_runs_go_at_once_a_failure_ends_only_itself_and_ctrl_c_ends_all(configure, tmp_path, monkeypatch):
    (tmp_path / "child.py").write_text(MEET)
    monkeypatch.setattr(jobs, "__file__", str(tmp_path / "jobs.py"))
    cores = str(list(range(os.cpu_count())))
    monkeypatch.setattr("experiments.runs.share_machine", lambda *_: [{"CORES": cores, "SLOT": slot} for slot in "01"])
    before = set(psutil.Process().children())
    with pytest.raises(KeyboardInterrupt):
        sweep(configure(), arms=["bad seed=5", "a", "b", "c"], seeds=1, jobs=2)
    logs = {path.parent.name.split("-")[0]: path.read_text() for path in tmp_path.rglob("seed-*.log")}
    assert logs == {"bad,seed=5": "error: no luck\n", "a": "", "b": ""}
    assert set(psutil.Process().children()) <= before


@needs_signals
def test_a_run_saves_and_ends_when_its_sweep_is_killed(configure):
    config = configure(training__max_steps=10**6)
    script = "import sys; from experiments.jobs import *; run_job(Path(sys.argv[1]), Path.cwd(), {}, StopSignals())"
    sweeper = subprocess.Popen([sys.executable, "-c", script, settings_file(config)], cwd=ROOT, stderr=subprocess.PIPE)
    wait_for(lambda: Path(config.run_dir, "metrics.jsonl").exists() and series(config), sweeper)
    (run,) = psutil.Process(sweeper.pid).children()
    sweeper.send_signal(signal.SIGKILL)
    try:
        sweeper.communicate(timeout=120)  # the pipe closes when the run has gone too
    except subprocess.TimeoutExpired:
        run.kill()
        raise
    assert saved_steps(config)[-1] == series(config)[-1][0]


def test_each_job_gets_its_own_cores_and_card(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {2, 3, 6, 7}, raising=False)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,1")
    slots = share_machine(3, "cuda")
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in slots] == ["5", "1"]
    assert sorted(core for slot in slots for core in json.loads(slot["CORES"])) == [2, 3, 6, 7]
    assert [len(share_machine(9, device)) for device in ("cpu", "cuda:1")] == [4, 1]


def git(root, *arguments):
    command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false", *arguments]
    return subprocess.run(command, cwd=root, check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def fork(tmp_path, monkeypatch):
    """A user's checkout of the project, with one commit."""
    root = tmp_path / "fork"
    for file in (ROOT / "train.py", *ROOT.glob("[!.]*/__init__.py")):
        for source in [file] if file.name == "train.py" else file.parent.rglob("*.py"):
            (root / source.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, root / source.relative_to(ROOT))
    for command in (["init"], ["add", "."], ["commit", "-m", "first"]):
        git(root, *command)
    monkeypatch.setattr(provenance, "ROOT", root)
    return root


def test_against_compares_frozen_code_and_leaves_git_alone(fork, configure, monkeypatch):
    (fork / "training/idea.py").write_text("def lr_multiplier(*_):\n    return 0.0\n")
    with (fork / "training/schedule.py").open("a") as file:
        file.write("from training.idea import lr_multiplier\n")
    os.utime(fork / "train.py", (1, 1))  # which tempts git to refresh its index
    index = (fork / ".git/index").read_bytes()

    def run_job(*arguments, real=jobs.run_job):
        (fork / "training/idea.py").write_text("raise SystemExit('an edit in the middle of the sweep')")
        real(*arguments)

    monkeypatch.setattr("experiments.jobs.run_job", run_job)
    config = configure("fork/out", training__max_steps=4)
    sweep(config, seeds=1, against="HEAD")
    arms = json.loads(Path(config.run_dir, "results.json").read_text())["arms"]
    assert list(arms) == ["HEAD", "working"] and arms["HEAD"]["git_commit"] == git(fork, "rev-parse", "HEAD")

    alone = train_model(configure("alone", training__max_steps=4))
    assert arms["HEAD"]["scores"] == [alone["validation/bits_per_byte"]]
    working = configure(arms["working"]["run_dirs"][0])
    assert [rate for _, rate in series(working, "train/lr")] == [0] * 4
    record = json.loads(Path(working.run_dir, "provenance.jsonl").read_text())
    assert record["git_untracked"] == {"training/idea.py": "def lr_multiplier(*_):\n    return 0.0\n"}
    assert "+from training.idea" in record["git_diff"]
    assert (fork / ".git/index").read_bytes() == index and not git(fork, "stash", "list")
    assert list(provenance.git_state(fork)["git_untracked"]) == ["training/idea.py"]  # and none of the copies


def test_against_refuses_what_it_cannot_compare(fork, configure, tmp_path):
    with pytest.raises(UserError, match="no such revision"):
        sweep(configure(), against="nowhere")
    settings = fork / "config/model.py"
    settings.write_text(settings.read_text().replace("    norm_eps:", "    epsilon:"))
    git(fork, "commit", "-am", "second")
    with pytest.raises(UserError, match="HEAD cannot take these settings.*unknown key model.norm_eps"):
        sweep(configure(model__norm_eps=1e-5), against="HEAD")
    (fork / ".git").rename(fork / "moved")
    with pytest.raises(UserError, match="no git checkout"):
        sweep(configure(), against="HEAD")
    assert not list(tmp_path.glob("run/*/seed-*"))
