"""While the weights are sound, every way out of a run saves them."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from fixtures import (
    assert_same_run,
    needs_signals,
    needs_torchrun,
    run,
    saved_steps,
    series,
    settings_file,
    start,
    wait_for,
)
from forked import Forked

from config import RunError, UserError, get_config
from training import Callback, Trainer, train_model

ENDLESS = {"training__max_steps": 10**6}


def assert_saved_its_last_step(config):
    assert saved_steps(config)[-1] == series(config)[-1][0]


@needs_signals
def test_ctrl_c_saves_although_the_pipe_has_closed(configure):
    config = configure(**ENDLESS)
    process = start("train.py", "--config", settings_file(config), stderr=subprocess.STDOUT)
    wait_for(lambda: series(config), process)
    process.stdout.close()  # as `tee` does, which gets the Ctrl-C too
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 0
    assert_saved_its_last_step(config)


@needs_signals
@pytest.mark.parametrize("nohup", [False, True])
def test_a_closed_terminal_saves_and_under_nohup_the_run_goes_on(configure, nohup):
    import fcntl
    import termios

    def attach():
        fcntl.ioctl(0, termios.TIOCSCTTY)
        signal.signal(signal.SIGHUP, signal.SIG_IGN if nohup else signal.SIG_DFL)

    config, (window, terminal) = configure(**ENDLESS), os.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    process = start("train.py", "--config", settings_file(config), start_new_session=True, preexec_fn=attach, **streams)
    os.close(terminal)
    wait_for(lambda: series(config), process)
    os.close(window)
    if nohup:
        reached = len(series(config))
        wait_for(lambda: len(series(config)) > reached + 20, process)
        process.terminate()
    assert process.wait(60) == 0
    assert_saved_its_last_step(config)


@needs_signals
def test_a_signal_before_the_first_step_is_a_clean_exit(configure):
    config = configure(tokenizer__file=None, data__train="stdlib:")
    process = Forked("train.py", "--config", settings_file(config))
    wait_for(Path(config.run_dir).exists, process)
    process.send_signal(signal.SIGUSR1)
    assert "same command" in process.finish(0)[1] and not saved_steps(config)


@pytest.fixture(scope="module")
def undisturbed(base_settings, tmp_path_factory):
    settings = base_settings | {"run_dir": str(tmp_path_factory.mktemp("undisturbed"))}
    train_model(
        config := get_config(settings, ["training.max_steps=7", "training.validate_every=3", "model.dropout=0.1"])
    )
    return config


@pytest.mark.parametrize("event", ["on_step", "on_log", "on_validation", "on_sample", "on_save", "state_dict"])
def test_a_failing_callback_saves_first(configure, undisturbed, event):
    straight, config = undisturbed, configure(training__max_steps=7, training__validate_every=3, model__dropout=0.1)
    trainer = Trainer(config, [type("Failing", (Callback,), {event: lambda *_: 1 / (trainer.step < 3) and {}})()])
    with pytest.raises(ZeroDivisionError):
        trainer.fit()
    assert saved_steps(config)[-1] == trainer.step >= 3
    train_model(config)
    assert_same_run(straight, config)


def test_a_failure_in_the_forward_pass_saves_the_step_before_but_one_in_the_update_does_not(configure):
    def fail_in_step_4(*_):
        assert trainer.step < 3

    trainer = Trainer(forward := configure("forward"))
    trainer.model.norm.register_forward_hook(fail_in_step_4)
    with pytest.raises(AssertionError):
        trainer.fit()
    trainer = Trainer(update := configure("update"))
    trainer.optimizer.register_step_post_hook(fail_in_step_4)
    with pytest.raises(AssertionError):
        trainer.fit()
    assert (saved_steps(forward), saved_steps(update)) == ([3], [])


@needs_torchrun
def test_a_log_that_cannot_be_written_saves_all_shards_and_names_the_file(configure):
    config = configure(**ENDLESS, runtime__strategy="fsdp")
    process, log = Forked("train.py", "--config", settings_file(config), ranks=2), Path(config.run_dir, "metrics.jsonl")
    wait_for(lambda: series(config), process)
    log.with_name("link").symlink_to(config.run_dir)
    log.with_name("link").replace(log)
    errors = process.finish(1, 1)[1]
    assert f"error: Cannot write {log}" in errors and 'train.py", line' not in errors
    assert len(list(Path(config.run_dir).glob("checkpoints/step-*/model/*.safetensors"))) == 2


@needs_signals
def test_ranks_give_up_on_one_that_does_not_answer(configure):
    config = configure(**ENDLESS, runtime__rank_timeout_seconds=8)
    process = Forked("train.py", "--config", settings_file(config), ranks=2)
    wait_for(lambda: series(config), process)
    process.send_signal(signal.SIGSTOP, rank=1)
    process.ranks[0].join(240)
    process.send_signal(signal.SIGKILL, rank=1)
    assert "has not answered within runtime.rank_timeout_seconds" in process.finish(1, -signal.SIGKILL)[1]
    assert_saved_its_last_step(config)


def test_a_users_file_survives_a_second_try_after_a_refusal_or_a_preparation(configure):
    with pytest.raises(UserError, match="does not exist"):
        Trainer(configure(data__train="missing.jsonl"))
    assert not Path(configure().run_dir).exists()
    Trainer(config := configure(tokenizer__file=None))  # which leaves a marker and a tokenizer
    Path(config.run_dir, "config.json").write_text("mine")
    with pytest.raises(UserError, match="overwrite"):
        Trainer(config)


def test_a_run_whose_checkpoints_are_gone_is_refused_but_one_that_had_none_starts_again(configure, tmp_path):
    trainer = Trainer(config := configure())
    trainer.optimizer.register_step_post_hook(lambda *_: 1 / (trainer.step < 2))
    with pytest.raises(ZeroDivisionError):
        trainer.fit()
    Trainer(config, stop_at=4).fit()
    shutil.move(Path(config.run_dir, "checkpoints"), tmp_path / "elsewhere")
    with pytest.raises(UserError, match="Put the checkpoints back"):
        Trainer(config)
    assert len(series(config)) == 4


def test_a_divergence_and_a_lack_of_memory_name_their_remedies(configure):
    trainer = Trainer(configure(training__max_skipped_steps=2))
    trainer.model.norm.weight.data.fill_(float("nan"))
    with pytest.raises(RunError, match="2 steps in a row.*optimizer.lr.*bf16"):
        trainer.fit()
    trainer = Trainer(configure("memory", training__micro_batch_size=1, runtime__activation_checkpointing=True))
    trainer.model.norm.register_forward_hook(lambda *_: bytearray(2**60))
    with pytest.raises(RunError, match="Out of memory.*model.d_model"):
        trainer.fit()


def test_run_dir_is_text_and_never_empty():
    assert [get_config("demo", [f"run_dir={name}"]).run_dir for name in ("2024", "1.10")] == ["2024", "1.10"]
    assert "run_dir is empty" in run("train.py", "--config", "demo", "--set", "run_dir=", status=2)[1]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.json", '{\n"seed": 1, // mine\n"data": {}}', "line 2.*no comments"),
        ("a.json", '{"seed": 1,\n}', "trailing comma"),
        ("a.json", '{"data": {"train": ["a",]}}', "trailing comma"),
        ("a.json", "{'seed': 1}", "double quotes"),
        ("a.json", '{"data": {"train": "C:\\data"}}', "backslash"),
        ("a.yaml", "# mine\nseed: 1", "YAML"),
        ("a.toml", "[model]\nseq_len = 8", "TOML"),
        ("a.cfg", "seed = 1", "YAML or TOML"),
        ("a.json", "```json\n{}\n```", "at '```json"),
        ("a.json", "\n", "is empty"),
    ],
)
def test_settings_that_are_not_quite_json_get_their_cause(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=cause):
        get_config(tmp_path / name)


def test_a_stop_on_one_rank_after_a_step_stops_all(configure):
    config = configure()
    program = f"""
from config import get_config
from training import Trainer
trainer = Trainer(get_config({settings_file(config)!r}))
for metrics in trainer.steps():
    if metrics.step == 3 and trainer.world.rank == 1:
        trainer.stop()
"""
    Forked("-c", program, ranks=2).finish(0, 0)
    assert saved_steps(config) == [3] and series(config, "validation/loss")[-1][0] == 3


def test_a_checkpoint_is_still_there_when_it_is_announced(configure):
    class Upload(Callback):
        def on_save(self, trainer, path):
            trainer.saver.finish_write(trainer)  # as a slow upload would let the next write finish
            found.append(path.exists())

    found = []
    Trainer(configure(training__checkpoint_every=1, training__keep_last=1), [Upload()]).fit()
    assert found == [True] * 12
