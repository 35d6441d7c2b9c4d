"""Opens what a MODEL argument may be: a run folder, a checkpoint, a transformers folder or a Hub name."""

import re
from pathlib import Path

import torch

from checkpoint import Checkpoint, find_checkpoint
from checkpoint.stored_model import StoredModel
from config import UserError
from interop.adapters import AdaptedModel
from interop.any_architecture import ARCHITECTURE_FILE, ForeignCheckpoint
from interop.from_transformers import open_transformers
from model import LanguageModel
from tokenizer import Tokenizer


def open_model(name: str | Path) -> StoredModel:
    """Find a model and read its settings and its tokenizer, but not yet its weights."""
    checkpoint = find_checkpoint(name)
    if checkpoint:
        return open_checkpoint(checkpoint)
    path = Path(name).expanduser()
    if (path / "config.json").is_file():
        return open_transformers(path)
    if looks_like_hub_name(str(name)):
        return open_transformers(_download(str(name)))
    problem = "holds no model" if path.exists() else "does not exist"
    raise UserError(f"{name} {problem}. Name a run folder, a checkpoint, a transformers folder or a Hub model.")


def open_checkpoint(checkpoint: Checkpoint) -> StoredModel:
    """Describe the model of any checkpoint, which may have LoRA adapters or run through transformers."""
    kind = ForeignCheckpoint if ARCHITECTURE_FILE in checkpoint.manifest["files"] else AdaptedModel
    return kind.from_checkpoint(checkpoint)


def load_model(
    name: str | Path, device: torch.device | str = "cpu", allow_changed_model: bool = False
) -> tuple[LanguageModel, Tokenizer]:
    """Return a model in evaluation mode, and its tokenizer. It is refused if `model/` now computes something else."""
    stored = open_model(name)
    return stored.build(device, allow_changed_model), stored.tokenizer


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=["*.json", "model*.safetensors", "chat_template.jinja"]))
    except Exception as error:  # the Hub's errors, and those of its HTTP client, share no base class
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{name} is not a folder here, and could not be downloaded from the Hub: {reason}") from None


def looks_like_hub_name(name: str) -> bool:
    """Return whether this is `owner/name`, with no folder called `owner` here."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not Path(name).parent.exists()
