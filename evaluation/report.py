"""Results as flat metrics, and as text for the terminal."""

import re
from typing import Any

from config.messages import markdown_table, printable

COMPARED = re.compile(r"parameters|seq_len|.*per_byte|[^/]*/(score|coverage|too_long|pass_at_\d+|\w*(accuracy|match))")
HEADINGS = {"seq_len": "context", "normalized_accuracy": "normalised"}


def flatten(results: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the results under keys such as core/copa/accuracy, without lists and without a `too_long` of 0."""
    flat: dict[str, Any] = {}
    for key, value in results.items():
        if key == "tasks":
            for name, task in value.items():
                flat |= flatten(task, f"{prefix}{name}/")
        elif not isinstance(value, list) and (value or key != "too_long"):
            flat[prefix + key] = value
    return flat


def format_results(results: dict[str, Any]) -> str:
    """Return the results of `evaluate_model`, one to a line."""
    cells = _cells(results)
    return printable("\n".join(f"{key:<{max(map(len, cells))}}  {cell}" for key, cell in cells.items()))


def format_comparison(results: dict[str, dict[str, Any]]) -> str:
    """Return the results of `compare_models` as a table. It omits the loss, which depends on the tokenizer."""
    rows = {name: _cells(each) for name, each in results.items()}
    keys = list(dict.fromkeys(key for cells in rows.values() for key in cells if COMPARED.fullmatch(key)))
    if len({cells.get("bytes") for cells in rows.values()}) > 1:  # each context cuts long chats elsewhere
        keys.append("bytes")
    header = [" ".join(HEADINGS.get(part, part) for part in key.split("/")).replace("_", " ") for key in keys]
    lines = [[name, *(cells.get(key, "none") for key in keys)] for name, cells in rows.items()]
    return markdown_table([["model", *header], *lines])


def _cells(results: dict[str, Any]) -> dict[str, str]:
    flat = flatten(results)
    cells = {}
    for key, value in flat.items():
        if not isinstance(value, float):
            cells[key] = f"{value:,}" if type(value) is int else str(value)
        elif not key.endswith("standard_error"):
            error = flat.get(f"{key}_standard_error".replace("accuracy_standard", "standard"))
            cells[key] = f"{value:.4f}" if error is None else f"{value:.4f} ± {error:.4f}"
    return cells
