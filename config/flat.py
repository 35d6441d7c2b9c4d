"""Flat settings files: a few keys at the top level, and no sections."""

from typing import Any

from config.messages import UserError
from config.settings import SECTIONS

ALIASES = {
    "seq_len": "model.seq_len",
    "d_model": "model.d_model",
    "N": "model.n_layers",
    "q_head": "model.q_head",
    "kv_head": "model.kv_head",
    "d_ff": "model.d_ff",
    "dropout": "model.dropout",
    "batch_size": "training.batch_size",
    "lr": "optimizer.lr",
    "num_epochs": "training.num_epochs",
    "train": "data.train",
    "test": "data.validation",
    "tokenizer_file": "tokenizer.file",
    "model_folder": "run_dir",
    "experiment_name": "logging.tensorboard_dir",
    "preload": "training.resume_from",
}

RECIPE = {
    "optimizer.name": "adamw",
    "optimizer.schedule": "constant",
    "optimizer.warmup_steps": 0,
    "optimizer.betas": [0.9, 0.95],
    "optimizer.weight_decay": 0.1,
    "training.label_smoothing": 0.05,
    "training.stages": [],
    "training.softmax_sample": 0,
    "runtime.precision": "fp16",
    "runtime.cpu_precision": "fp32",
}


def expand_flat_keys(settings: dict[str, Any], source: str) -> dict[str, Any]:
    """Move flat keys into their sections. A file with no sections also gets the plain recipe above."""
    moves = {ALIASES[key]: value for key, value in settings.items() if key in ALIASES}
    expanded = {key: value for key, value in settings.items() if key not in (*ALIASES, "model_basename")}
    if moves and not any(isinstance(expanded.get(name), dict) for name in SECTIONS):
        moves |= RECIPE
    if moves.get("training.resume_from") == "latest":  # which is what every run does
        del moves["training.resume_from"]
    for path, value in moves.items():
        section, _, key = path.rpartition(".")
        target = expanded.setdefault(section, {}) if section else expanded
        if isinstance(target, dict) and target.setdefault(key, value) != value:
            raise UserError(f"{source}: {path} is {target[key]!r}, but its flat key says {value!r}. Keep one.")
    return expanded
