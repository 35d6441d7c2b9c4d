"""Writes the README.md of a transformers export. It is meant to be published, so it names files but no folders."""

import re
from pathlib import Path
from typing import Any

from checkpoint import read_metrics
from checkpoint.stored_model import StoredModel
from config import printable

SCORE = r"(validation|tasks)/.*(loss|perplexity|bits_per_byte|accuracy|exact_match|reward|score)"
CARD = """---
library_name: transformers
pipeline_tag: text-generation
tags: [firstlight]
---

# A language model of {shape.n_layers} layers, {shape.d_model} wide

```python
from transformers import pipeline

generator = pipeline("text-generation", model="OWNER/NAME", trust_remote_code={has_source})
print(generator({prompt}))
```

"""


def write_model_card(stored: StoredModel, has_source: bool, folder: Path) -> None:
    """Describe the model, and the run that trained it if that is at hand."""
    prompt = '[{"role": "user", "content": "Hello!"}]' if stored.is_chat else '"Once upon a time"'
    facts = {"Context": f"{stored.trained_context:,}", "Vocabulary": f"{stored.vocab_size:,}"}
    run = stored.checkpoint
    if run:
        data = run.config.data.model_dump()
        facts["Started from"] = _names(run.config.training.init_from)
        from_python = run.description.documents_from_python
        facts["Training data"] = "documents given in Python" if from_python else _names(data["train"])
        facts["Validation data"] = _names(data["validation"])
        facts["Tokens"] = f"{run.state['progress']['tokens']:,}"
    if run and run.path.resolve().parent.name == "checkpoints":  # which is still in its run folder
        rows = [row for row in read_metrics(run.path.resolve().parents[1]) if row["step"] <= run.step]
        for row in rows:
            scores = [key for key in row if re.fullmatch(SCORE, key) and row[key] is not None]
            facts |= {_code(key): f"{row[key]:.4f} at step {row['step']:,}" for key in scores}
        _plot(rows, "reward" if run.config.grpo else "loss", folder / "loss.png")
        facts["Curve"] = "![](loss.png)"
    text = CARD.format(shape=stored.shape, has_source=has_source, prompt=prompt)
    text += "".join(f"- {name}: {value}\n" for name, value in facts.items() if value)
    (folder / "README.md").write_text(text, encoding="utf-8")


def _plot(rows: list[dict[str, Any]], metric: str, path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "step"})
    for key in ("grpo/reward" if metric == "reward" else "train/loss", f"validation/{metric}"):
        logged = [row for row in rows if key in row]
        axes.plot([row["step"] for row in logged], [row[key] for row in logged], marker=".", label=key)
    axes.legend()
    figure.savefig(path)


def _names(source: Any) -> str:
    """List a setting's sources by the last part of each path or URL, without a query that might hold a key."""
    if isinstance(source, dict) and "inline" in source:
        return _names(source["path"]) or "inline text"
    if isinstance(source, dict | list):
        return ", ".join(dict.fromkeys(map(_names, source.values() if isinstance(source, dict) else source)))
    if not source or re.fullmatch(r"hf:[\w.-]+/[\w.-]+", source):
        return _code(source) if source else ""
    return _code(re.split(r"[/\\@]", source.partition("?")[0].rstrip("/\\"))[-1])


def _code(text: str) -> str:
    """Return a user's text as a code span that cannot end itself."""
    return "`" + re.sub(r"[`\s]", " ", printable(text)) + "`"
