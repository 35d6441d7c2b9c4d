"""Settings that an earlier release wrote, as today's. When a default changes, give stored runs their old one here."""

from typing import Any


def upgrade_settings(settings: dict[str, Any], version: int | None = None) -> dict[str, Any]:
    """Change the settings in place, and return them. A checkpoint has a format `version`, and a user's file none."""
    if isinstance(settings["data"], dict):
        settings["data"].pop("shift_epochs", None)
    if version == 1:
        settings["optimizer"]["muon_update"] = "original"
    if version is not None and version < 4:
        settings["training"].update(stages=[], softmax_sample=0)
        settings["data"].update(ignore_unused_text=True, workers=min(settings["data"]["workers"], 64))
        upgrade_model_settings(settings["model"], version)
    return settings


def upgrade_model_settings(model: dict[str, Any], version: int) -> dict[str, Any]:
    """Change the `model` section of a checkpoint or of an export in place, and return it."""
    if version < 4 and model.get("variant") == "speedrun":
        model["leave_out"] = [*model.get("leave_out", []), "pointer", "bigram_signs"]
        model.update(attention_convolution=True, bigram_rows_per_token=4)
    return model
