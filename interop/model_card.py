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
        for row in read_metrics(run.path.resolve().parents[1]):
            for key, value in row.items():
                if row["step"] <= run.step and re.fullmatch(SCORE, key) and value is not None:
                    facts[_code(key)] = f"{value:.4f} at step {row['step']:,}"
    text = CARD.format(shape=stored.shape, has_source=has_source, prompt=prompt)
    text += "".join(f"- {name}: {value}\n" for name, value in facts.items() if value)
    (folder / "README.md").write_text(text, encoding="utf-8")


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
