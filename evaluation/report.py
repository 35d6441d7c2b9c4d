"""Results as text for the terminal."""

from typing import Any

from config import printable
from config.messages import markdown_table


def format_results(results: dict[str, Any]) -> str:
    """Return the results of `evaluate_model` as lines."""
    metrics = {key: value for key, value in results.items() if key != "tasks"}
    lines = [f"{key:<16} {value:{',' if isinstance(value, int) else '.4f'}}" for key, value in metrics.items()]
    for name, task in results["tasks"].items():
        cells = _cells(task)
        if "score" in task:
            lines.append(f"{name}: {cells['score']}")
            cells = {label: _cells(each)["accuracy"] for label, each in task["tasks"].items()}
        elif "exact_match" in task:
            asked = "through the chat template" if task["chat"] else "as plain text"
            lines.append(f"{name}: {task['items']:,} questions, asked {asked}")
            cells["thinking"] += f", for {task['thought_tokens']:.1f} tokens"
            cells["cut off"] += f", by the context or by generation.max_new_tokens={task['max_new_tokens']}"
            cells["length"] = f"{task['reply_tokens']:.1f} tokens a reply"
        else:
            lines.append(f"{name}: {task['items']:,} items")
        lines += [f"  {key:<{max(map(len, cells))}}  {cell}" for key, cell in cells.items()]
    return printable("\n".join(lines))


def format_comparison(results: dict[str, dict[str, Any]]) -> str:
    """Return the results of `compare_models` as a table. It omits the loss, which depends on the tokenizer."""
    rows = []
    for name, scores in results.items():
        row = {"model": name, "parameters": f"{scores['parameters']:,}", "context": f"{scores['seq_len']:,}"}
        for prefix in (key.removesuffix("perplexity") for key in scores if key.endswith("perplexity")):
            bits = scores.get(f"{prefix}bits_per_byte")  # a tokenizer that loses text has none
            row[f"{prefix}bits per byte"] = "none" if bits is None else f"{bits:.4f}"
        if len({each.get("bytes") for each in results.values()}) > 1:  # each context cuts long chats elsewhere
            row["bytes scored"] = f"{scores['bytes']:,}"
        for task_name, task in scores["tasks"].items():
            row |= {f"{task_name} {key}": cell for key, cell in _cells(task, digits=3).items()}
        rows.append(row)
    return markdown_table([list(rows[0]), *(list(row.values()) for row in rows)])


def _cells(task: dict[str, Any], digits: int = 4) -> dict[str, str]:
    """Return a task's main results as texts, by heading."""

    def with_error(key: str, error_key: str) -> str:
        return f"{task[key]:.{digits}f} ± {task[error_key]:.{digits}f}"

    too_long = f", with {task['too_long']:,} too long for the context and so wrong" if task.get("too_long") else ""
    if "score" in task:
        return {"score": f"{task['score']:.{digits}f} on {task['coverage']}{too_long}"}
    if "accuracy" not in task:
        cells = {key: with_error(key, f"{key}_standard_error") for key in task if f"{key}_standard_error" in task}
        return cells | {"thinking": f"{task['thinking_fraction']:.1%}", "cut off": f"{task['cut_off_fraction']:.1%}"}
    cells = {"accuracy": with_error("accuracy", "standard_error") + too_long}
    if "normalized_accuracy" in task:
        cells["normalised"] = with_error("normalized_accuracy", "normalized_standard_error")
    return cells
