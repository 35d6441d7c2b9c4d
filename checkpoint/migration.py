"""Turns what an earlier format version stored into what today's code expects. Settings have config/migration.py."""

from datetime import date
from typing import Any

from checkpoint.folder import Checkpoint
from config import read_json


def upgrade(state: dict[str, Any], checkpoint: Checkpoint) -> None:
    """Update the content of `state.json` in place. That of `run.json` goes into it too, under the key `run`."""
    config = checkpoint.config
    progress = state["progress"]
    if checkpoint.version < 2:
        progress["fraction"] = progress.pop("share")
        step = state["train_step"] = state.pop("learner")
        step["loss_scale"] = step.pop("scaler")
        step["optimizer_groups"] = []
        step["lr_is_given"] = False  # `optimizer.lr` did not reach an optimizer of the user's own
        if any(checkpoint.path.glob("optimizer*")):  # users remove it from a model that they only evaluate
            for name, shape in checkpoint.shapes("optimizer").items():
                step["optimizer_values"][name] = {"$tensor": name, "dtype": "float32", "on_device": len(shape) > 0}

    if checkpoint.version < 3:
        steps = state.get("total_steps") or round(progress["step"] / progress["fraction"])
        run = {
            "given": state["given"],
            "lr_is_given": state["train_step"]["lr_is_given"],
            "length": {"steps": steps, "epochs": config.training.epochs},
            "vocab_size": checkpoint.manifest["vocab_size"],
            "train": [{key: corpus[key] for key in corpus.keys() - {"cursor"}} for corpus in state["data"]],
        }
    else:
        run = read_json(checkpoint.path / "run.json")

    length = run["length"]
    start_step = length.pop("start_step", 0)
    averaged = round(checkpoint.step - (1 - config.training.average_share) * length["steps"])
    # A branch's mean of the weights may hold untrained ones, so it starts again.
    state["train_step"]["averaged_steps"] = 0 if start_step else max(0, averaged)
    batch_size = config.training.batch_size
    length["stages"] = [{"first_step": start_step + 1, "seq_len": config.model.seq_len, "batch_size": batch_size}]
    length["sequence_tokens"] = config.batch_tokens // batch_size
    length.pop("batch_tokens", None)
    run.pop("reasons", None)
    run.update(trained_context=config.model.seq_len, is_chat=config.data.format == "chat", date=str(date.today()))
    state["run"] = run
