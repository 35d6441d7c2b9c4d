"""Settings that an earlier release wrote, as today's. Settings files, overrides and checkpoints all come through here.

When a setting is removed, list it in `REMOVED`. When a new default would change how stored runs train, give them their
old behaviour in `OLD_BEHAVIOUR`.
"""

from typing import Any

REMOVED = ("data.shift_epochs",)
# By format version: the values that checkpoints of earlier versions get for the settings that they lack.
OLD_BEHAVIOUR: dict[int, dict[str, Any]] = {
    2: {"optimizer.muon_update": "original"},
    4: {"training.stages": [], "training.softmax_sample": 0},
}


def upgrade_settings(settings: dict[str, Any], version: int | None = None) -> dict[str, Any]:
    """Change the settings in place, and return them. A checkpoint has a format `version`, and a user's file none."""
    for name in REMOVED:
        section, key = name.split(".")
        if isinstance(settings.get(section), dict):
            settings[section].pop(key, None)
    for since, values in OLD_BEHAVIOUR.items():
        if version is not None and version < since:
            for name, value in values.items():
                section, key = name.split(".")
                settings[section].setdefault(key, value)
    if version is not None and version < 4 and settings["model"].get("variant") == "speedrun":
        settings["model"]["leave_out"] += ["pointer", "bigram_signs"]
        settings["model"].update(attention_convolution=True, bigram_rows_per_token=4)
    return settings
