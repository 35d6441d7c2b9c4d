"""Text, files, models and processes that several test modules use."""

import json
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from checkpoint import read_metrics
from config import given_settings
from interop import load_model
from model import IGNORED, build_gpt
from model.sampling import Sample, grow, sample_seed

ROOT = Path(__file__).parents[1]
SUBJECTS = ["The miller", "A heron", "My aunt", "The old clock", "Nobody"]
VERBS = ["watches", "carries", "forgets", "paints", "follows"]
OBJECTS = ["the river", "a green door", "seven apples", "the café", "her letters"]


def prose(count, seed=0, sentences=(2, 9)):
    rng = random.Random(seed)

    def sentence():
        return " ".join(map(rng.choice, (SUBJECTS, VERBS, OBJECTS))) + "."

    return [" ".join(sentence() for _ in range(rng.randint(*sentences))) + f" ({seed}.{n})" for n in range(count)]


def write_jsonl(path, records):
    lines = (json.dumps({"text": record} if isinstance(record, str) else record) + "\n" for record in records)
    path.write_text("".join(lines))
    return str(path)


def lively_model(vocab_size=300, seq_len=32, **options):
    """Fresh blocks are the identity, which would hide most faults. These weights make every part matter."""
    torch.manual_seed(0)
    model = build_gpt(vocab_size, seq_len, **{"d_model": 32, "N": 2, "q_head": 4, "kv_head": 2, "d_ff": 64} | options)
    for name, parameter in model.named_parameters():
        parameter.data[:vocab_size].normal_(1.0 if "norm" in name else 0.0, 0.3)
    return model.eval()


def series(config, key="train/loss"):
    return [(row["step"], row[key]) for row in read_metrics(Path(config.run_dir)) if key in row]


def saved_steps(config):
    return sorted(int(path.name[5:]) for path in Path(config.run_dir, "checkpoints").glob("step-*"))


def assert_same_run(one, other):
    assert series(one) == series(other)
    torch.testing.assert_close(*(load_model(config.run_dir)[0].state_dict() for config in (one, other)), rtol=0, atol=0)


def settings_file(config):
    path = Path(config.run_dir + ".json")
    path.write_text(json.dumps(given_settings(config)))
    return str(path)


def start(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.PIPE, "text": True, "cwd": ROOT}
    return subprocess.Popen([sys.executable, *map(str, arguments)], **pipes | options)


def finish(process, status=0, typed=None):
    try:
        output, errors = process.communicate(typed, timeout=240)
    except subprocess.TimeoutExpired:
        process.terminate()
        raise
    assert process.returncode == status, errors[-4000:]
    return output, errors


def run(*arguments, status=0, **options):
    return finish(start(*arguments, **options), status)


def wait_for(condition, process):
    deadline = time.monotonic() + 240
    while not condition():
        assert process.poll() is None, process.stderr.read()[-4000:]
        assert time.monotonic() < deadline
        time.sleep(0.002)


def tensorboard_steps(config, tag):
    events = EventAccumulator(str(Path(config.run_dir, "tensorboard")))
    events.Reload()
    return [event.step for event in events.Tensors(tag)]


def loss_problem(rows=50, vocab_size=300, padded=320):
    torch.manual_seed(0)
    targets = torch.randint(vocab_size, (rows,)).masked_fill(torch.rand(rows) < 0.3, IGNORED)
    return torch.randn(rows, 16, requires_grad=True), (torch.randn(padded, 16) * 0.3).requires_grad_(), targets


def reference_loss(hidden, head, targets, vocab_size, smoothing=0.0):
    loss = F.cross_entropy(
        hidden.double() @ head.double()[:vocab_size].T, targets, reduction="sum", label_smoothing=smoothing
    )
    return loss, torch.autograd.grad(loss, (hidden, head))


TORCHRUN = ("-m", "torch.distributed.run", "--local-addr", "127.0.0.1")
TWO_RANKS = (*TORCHRUN, "--standalone", "--nproc-per-node", 2)
needs_torchrun = pytest.mark.skipif(sys.platform == "win32", reason="torchrun needs libuv, which torch lacks there")
needs_signals = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no POSIX signals or terminals")


def continue_ids(model, prompts, settings, tokenizer=None):
    """The new ids for each prompt. With a tokenizer, they end before its first stop token."""
    stops, most = tokenizer.stop_ids if tokenizer else (), settings.max_new_tokens
    samples = [Sample(prompt, most, stops, sample_seed(settings, index)) for index, prompt in enumerate(prompts)]
    list(grow(model, samples, settings, (tokenizer or model).vocab_size))
    return [sample.ids[:-1] if sample.stopped else sample.ids for sample in samples]
