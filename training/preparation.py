"""What can be known and done before a run: `train.py --dry-run` and `prepare.py`."""

from collections.abc import Iterator

import torch

from checkpoint import RunFolder
from config import Config, notice
from data import describe_splits, missing_downloads, remove_downloads, show_examples
from evaluation import load_tasks
from model import GPT, choose_precision
from training import hardware
from training.learner import PASS_TOKENS
from training.parallel import World
from training.plan import make_plan

PROCESS_BYTES = 500_000_000  # on the CPU: Python, torch and a window of text


def dry_run(config: Config) -> Iterator[str]:
    """Checks the settings and the data, and writes nothing."""
    precision, training = choose_precision(config.runtime), config.training
    load_tasks(training.tasks, training.task_limit)
    if missing := missing_downloads(config.data):
        notice(f"{' and '.join(map(str, missing))} would be downloaded first, so the data is not checked.")
        vocab_size = config.tokenizer.vocab_size
        steps = training.max_steps or -(-(training.max_tokens or 0) // (training.batch_size * config.model.seq_len))
    else:
        plan = make_plan(config, World(), write=False)
        for corpus in plan.splits.train:
            corpus.sample(8_000_000)
        config, vocab_size, steps = plan.config, plan.vocab_size, plan.total_steps
    with torch.device("meta"):
        parameters = sum(parameter.numel() for parameter in GPT(config.model, vocab_size).parameters())
    seq_len, flops = config.model.seq_len, hardware.flops_per_token(config.model, vocab_size)
    rows = min(training.batch_size, training.micro_batch_size or max(1, PASS_TOKENS["other"] // seq_len))
    memory = hardware.expected_memory(config, vocab_size, precision, rows)
    memory |= {"Python, torch and text": PROCESS_BYTES} if precision.device.type == "cpu" else {}
    tokens = steps * training.batch_size * seq_len
    yield f"parameters  {parameters:,}"
    yield f"tokens      {tokens:,} in {steps:,} steps" if steps else "tokens      unknown until the data is there"
    yield f"FLOPs       {flops * tokens:.3g} ({flops:.3g} per token)"
    setting = f"on {precision.device} in {precision.name}, with passes of {rows} rows"
    yield f"memory      {sum(memory.values()) / 1e9:.2f} GB {setting}"
    yield from (f"  {size / 1e9:14.2f} GB  {name}" for name, size in memory.items())


def prepare(config: Config, show: int = 0, limit: int | None = None) -> Iterator[str]:
    """Download what is missing, train the tokenizer, and describe the data."""
    folder = RunFolder(config.run_dir)
    folder.claim(config.tokenizer.file)
    if not (config.training.max_steps or config.training.max_tokens or folder.checkpoint_paths()):
        config = config.model_copy(deep=True)
        config.training.num_epochs, config.training.max_steps = None, 1  # the report needs no length
    with folder.lock():
        plan = make_plan(config, World())
    yield from describe_splits(plan.splits, plan.tokenizer, plan.config.model.seq_len, limit)
    for corpus in plan.splits.train if show else ():
        yield from (
            f"\n{example}" for example in show_examples(corpus, plan.tokenizer, plan.config.model.seq_len, show)
        )


def clean(config: Config) -> Iterator[str]:
    yield from [f"removed {path}" for path in remove_downloads(config.data)] or ["There are no downloads to remove."]
