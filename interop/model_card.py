"""Writes the README.md of a transformers export. It is meant to be published, so it names files but no folders."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from checkpoint import Checkpoint, read_metrics
from checkpoint.stored_model import StoredModel
from config import printable

SCORE = r"(validation|tasks)/.*(loss|perplexity|bits_per_byte|accuracy|exact_match|reward|score)"
LOSSES = ("train/loss", "validation/loss")
TEMPLATE = """---
{{ card_data }}
---

# A language model of {{ parameters }} parameters

```python
from transformers import pipeline

generator = pipeline("text-generation", model="OWNER/NAME"{{ ", trust_remote_code=True" if has_source }})
print(generator({{ '[{"role": "user", "content": "Hello!"}]' if is_chat else '"Once upon a time"' }}))
```

| Property | Value |
|---|---|
{% for name, value in rows.items() %}| {{ name }} | {{ value }} |
{% endfor %}
{{ "![The run's curve](loss.png)" if has_curve }}
"""


def write_model_card(stored: StoredModel, parameters: int, has_source: bool, folder: Path) -> None:
    """Describe the model, and the run that trained it if that is at hand."""
    from huggingface_hub import ModelCard, ModelCardData

    header = ModelCardData(library_name="transformers", pipeline_tag="text-generation", tags=["firstlight"])
    rows: dict[str, Any] = {"Layers": stored.shape.n_layers, "Width": stored.shape.d_model}
    rows |= {"Context": f"{stored.trained_context:,}", "Vocabulary": f"{stored.vocab_size:,}"}
    run = stored.checkpoint
    if run:
        header.base_model = hub_name(run.config.training.init_from)
        sources = _sources(run.config.data.model_dump()["train"])
        header.datasets = [name.removeprefix("hf:") for name in sources if name.startswith("hf:")] or None
        rows |= _describe_training(run)
    if run and run.path.resolve().parent.name == "checkpoints":  # which is still in its run folder
        logged = [row for row in read_metrics(run.path.resolve().parents[1]) if row["step"] <= run.step]
        for row in logged:
            when = "" if row["step"] == run.step else f" at step {row['step']:,}"
            scores = [key for key in row if re.fullmatch(SCORE, key) and row[key] is not None]
            rows |= {_code(key): f"{row[key]:.4f}{when}" for key in scores}
        _plot(logged, ("grpo/reward", "validation/reward") if run.config.grpo else LOSSES, folder / "loss.png")
    values: Any = {"parameters": f"{parameters:,}", "has_source": has_source, "is_chat": stored.is_chat, "rows": rows}
    card = ModelCard.from_template(header, template_str=TEMPLATE, has_curve=(folder / "loss.png").exists(), **values)
    card.save(folder / "README.md")


def hub_name(name: str | None) -> str | None:
    """Return a model's name if it is one on the Hub. A relative path looks the same, but has not been downloaded."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # a name that is not valid there
        if name and not Path(name).exists() and isinstance(try_to_load_from_cache(name, "config.json"), str):
            return name
    return None


def _describe_training(run: Checkpoint) -> dict[str, str]:
    config = run.config
    progress = run.state["progress"]
    rows = {}
    if config.training.init_from:
        rows["Started from"] = _code(hub_name(config.training.init_from) or _public_name(config.training.init_from))
    for split, title in (("train", "Training data"), ("validation", "Validation data")):
        names = list(dict.fromkeys(_sources(config.data.model_dump()[split])))
        more = f", and {len(names) - 20:,} more" if len(names) > 20 else ""
        rows[title] = ", ".join(map(_code, names[:20])) + more or "held out from the training data"
    if run.description.documents_from_python:
        rows["Training data"] = "documents given in Python"
    rows["Tokens"] = f"{progress['tokens']:,}"
    rows["Steps"] = f"{run.step:,}, {progress['fraction']:.0%} of the run"
    if config.lora:
        rows["LoRA rank"] = f"{config.lora.rank}, merged"
    if config.grpo:
        rows["GRPO reward"] = _code(config.grpo.reward)
    return rows


def _plot(logged: list[dict[str, Any]], keys: tuple[str, str], path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "step"})
    for key, marker in zip(keys, ("", "o"), strict=True):
        rows = [row for row in logged if key in row]
        axes.plot([row["step"] for row in rows], [row[key] for row in rows], marker=marker, label=key)
    axes.legend()
    figure.savefig(path)


def _sources(source: Any) -> list[str]:
    """Return the public name of each source in `data.train` or `data.validation`."""
    if isinstance(source, dict) and "inline" in source:
        return _sources(source["path"]) or ["inline text"]
    if isinstance(source, dict | list):
        return [name for each in (source.values() if isinstance(source, dict) else source) for name in _sources(each)]
    return [_public_name(source)] if source else []


def _public_name(source: str) -> str:
    """Return a Hub data set's name, or else the last part of a path or URL, without a query that might hold a key."""
    on_hub = re.match(r"(?:hf:(?://datasets/)?|https://huggingface\.co/datasets/)([\w.-]+/[\w.-]+)", source)
    if on_hub:
        return f"hf:{on_hub[1]}"
    return re.split(r"[/\\@]", (source.partition("?")[0] if "://" in source else source).rstrip("/\\"))[-1]


def _code(text: str) -> str:
    """Return a user's text as a code span that can end neither itself nor its table cell."""
    return "`" + re.sub(r"[`|\s]", " ", printable(text)) + "`"
