"""Results as text for the terminal."""

import re
from typing import Any

from config.messages import markdown_table, printable

COMPARED = re.compile(r"parameters|seq_len|.*per_byte|[^/]*/(score|coverage|too_long|pass_at_\d+|\w*(accuracy|match))")
HEADINGS = {"seq_len": "context", "normalized_accuracy": "normalised"}


def format_results(results: dict[str, Any]) -> str:
    """Return the results of `evaluate_model`, one to a line."""
    cells = _cells("", results)
    return printable("\n".join(f"{key:<{max(map(len, cells))}}  {cell}" for key, cell in cells.items()))


def format_comparison(results: dict[str, dict[str, Any]]) -> str:
    """Return the results of `compare_models` as a table. It omits the loss, which depends on the tokenizer."""
    rows = {name: _cells("", each) for name, each in results.items()}
    keys = list(dict.fromkeys(key for cells in rows.values() for key in cells if COMPARED.fullmatch(key)))
    if len({cells.get("bytes") for cells in rows.values()}) > 1:  # each context cuts long chats elsewhere
        keys.append("bytes")
    header = [" ".join(HEADINGS.get(part, part) for part in key.split("/")).replace("_", " ") for key in keys]
    lines = [[name, *(cells.get(key, "none") for key in keys)] for name, cells in rows.items()]
    return markdown_table([["model", *header], *lines])


def _cells(prefix: str, results: dict[str, Any]) -> dict[str, str]:
    cells: dict[str, str] = {}
    for key, value in results.items():
        error_key = key.replace("accuracy", "standard_error") if "accuracy" in key else f"{key}_standard_error"
        if key == "tasks":
            for name, task in value.items():
                cells |= _cells(f"{prefix}{name}/", task)
        elif isinstance(value, float) and "standard_error" not in key:
            cells[prefix + key] = f"{value:.4f}" + (f" ± {results[error_key]:.4f}" if error_key in results else "")
        elif isinstance(value, int | str) and (value or key != "too_long"):
            cells[prefix + key] = f"{value:,}" if type(value) is int else str(value)
    return cells
