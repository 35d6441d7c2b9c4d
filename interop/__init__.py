"""Models from anywhere, and to anywhere: checkpoints, transformers, peft and GGUF."""

from checkpoint.stored_model import StoredModel  # noqa: F401 (goes when its users import it from there)
from interop.exporting import export_model, save_model
from interop.loading import load_model, open_model

__all__ = ["export_model", "load_model", "open_model", "save_model"]
