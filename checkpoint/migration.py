"""Turning what an earlier format version stored into what today's code expects. Settings have config/migration.py."""

from collections.abc import Mapping
from datetime import date
from typing import Any

from config import Config


def upgrade_state(
    state: dict[str, Any], version: int, optimizer_shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, Any]:
    """Return the content of `state.json`."""
    if version < 2:
        state["progress"]["fraction"] = state["progress"].pop("share")
        step = state["train_step"] = state.pop("learner")
        step["loss_scale"] = step.pop("scaler")
        step["optimizer_groups"] = []
        step["lr_is_given"] = False  # `optimizer.lr` did not reach an optimizer of the user's own
        for name, shape in optimizer_shapes.items():
            step["optimizer_values"][name] = {"$tensor": name, "dtype": "float32", "on_device": len(shape) > 0}
    return state


def upgrade_run(run: dict[str, Any], config: Config, state: dict[str, Any], manifest: dict[str, Any]) -> dict[str, Any]:
    """Return the content of `run.json`, and complete `state`. Versions 1 and 2 kept its parts in `state.json`."""
    if not run:
        progress = state["progress"]
        steps = state.get("total_steps") or round(progress["step"] / progress["fraction"])
        run = {
            "given": state["given"],
            "lr_is_given": state["train_step"]["lr_is_given"],
            "length": {"steps": steps, "epochs": config.training.epochs},
            "vocab_size": manifest["vocab_size"],
            "train": [{key: corpus[key] for key in corpus.keys() - {"cursor"}} for corpus in state["data"]],
        }
    length = run["length"]
    averaged = round(manifest["step"] - (1 - config.training.average_share) * length["steps"])
    # A branch's mean of the weights may hold untrained ones, so it starts again.
    state["train_step"]["averaged_steps"] = 0 if length.get("start_step") else max(0, averaged)
    batch_size = config.training.batch_size
    stage = {"first_step": length.pop("start_step", 0) + 1, "seq_len": config.model.seq_len, "batch_size": batch_size}
    length.pop("batch_tokens", None)
    length.update(stages=[stage], sequence_tokens=config.batch_tokens // batch_size)
    run.pop("reasons", None)
    is_chat = config.data.format == "chat"
    return run | {"trained_context": config.model.seq_len, "is_chat": is_chat, "date": date.today().isoformat()}
