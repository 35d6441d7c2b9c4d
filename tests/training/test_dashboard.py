import json
import struct
from pathlib import Path

from fixtures import series, tensorboard_steps, write_jsonl
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from training import Trainer, train_model


def events_of(config):
    return EventAccumulator(str(Path(config.run_dir, "tensorboard"))).Reload()


def test_the_first_group_has_the_losses_and_a_short_run_draws_a_curve(configure):
    train_model(config := configure(training__max_steps=48, training__validate_every=6))
    first = sorted(events_of(config).Tags()["tensors"])[:4]
    assert [tag.split(maxsplit=1)[1] for tag in first] == [
        "training loss",
        "validation loss",
        "tokens per second",
        "learning rate",
    ]
    assert tensorboard_steps(config, first[1]) == tensorboard_steps(config, "validation/loss") == list(range(6, 49, 6))


def test_a_chat_run_answers_its_validation_questions_in_lines_that_fit(configure, tmp_path):
    chats = write_jsonl(tmp_path / "chat.jsonl", [{"instruction": "Why so? " * 30, "output": "So."}] * 9)
    train_model(
        config := configure(data={"train": chats, "validation": chats, "format": "chat"}, training__max_steps=2)
    )
    text = events_of(config).Tensors("samples/1/text_summary")[-1].tensor_proto.string_val[0].decode()
    assert "Why so? " * 30 in text.replace("\n", "") and max(map(len, text.split("\n"))) <= 100


def records_in(log):
    """An offline run is a LevelDB log: after 7 bytes, fragments with 7-byte headers, in blocks of 32 KiB."""
    at, record = 7, b""
    while at < len(log):
        length, kind = struct.unpack_from("<HB", log, at + 4)
        record, at = record + log[at + 7 : at + 7 + length], at + 7 + length
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):  # whole, or the last fragment
            yield record
            record = b""


def test_a_resume_continues_the_same_run_in_weights_and_biases(configure, monkeypatch, tmp_path):
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "DATA_DIR": tmp_path,
        "CONFIG_DIR": tmp_path,
        "CACHE_DIR": tmp_path,
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    Trainer(config := configure(logging__wandb="mine"), stop_at=5).fit()
    train_model(config)
    wandb.teardown()
    runs, losses = set(), []
    for path in sorted(Path(config.run_dir).glob("wandb/offline-run-*/*.wandb")):
        for record in map(Record.FromString, records_in(path.read_bytes())):
            runs |= {(record.run.project, record.run.run_id)} if record.HasField("run") else set()
            row = {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
            losses += [(row["step"], row["train/loss"])] if "train/loss" in row else []
    assert [project for project, _ in runs] == ["mine"] and losses == series(config)
