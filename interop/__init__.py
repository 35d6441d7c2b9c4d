"""Models from anywhere, and to anywhere: checkpoints, transformers, peft and GGUF."""

from interop.exporting import export_model, save_model
from interop.loading import load_model, open_model
