"""Prints docs/settings.md. `make docs` writes it, and a test checks that it is current."""

import json
from typing import Any, Literal, get_args, get_origin

from config.data import OriginConfig, SourceConfig
from config.flat import ALIASES
from config.section import Section
from config.settings import SECTIONS, Config, StageConfig

INTRODUCTION = """\
# Settings

<!-- Generated from config/ by `make docs`. -->

A settings file is one JSON object, in which only `data.train` is required. Relative paths start from the working
directory. `--set section.key=value` changes one setting, and can be repeated. Its value is JSON, or else a plain
string. An object merges into its section, and a run length replaces the one in the file.
"""

FLAT_FILES = """\
## Flat files

These keys may stand at the top level. A file with no sections also gets a plain recipe: AdamW at a constant learning
rate, betas 0.9 and 0.95, weight decay 0.1, label smoothing 0.05, fp16 on a GPU and fp32 on a CPU.
`model_basename` is ignored, and `"preload": "latest"` is what every run does anyway.

| Flat key | Setting |
|---|---|"""


def _choices_of(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for argument in get_args(annotation) for choice in _choices_of(argument)]


def table(title: str, section: type[Section]) -> str:
    """One section's settings as a Markdown table."""
    lines = [f"## {title}", "", str(section.__doc__), "", "| Key | Default | Meaning |", "|---|---|---|"]
    for key, field in section.model_fields.items():
        if field.description:
            default = "required" if field.is_required() else f"`{json.dumps(field.default)}`"
            choices = [f"`{choice}`" for choice in _choices_of(field.annotation)]
            listed = f" Values: {', '.join(choices)}." if len(choices) > 1 else ""
            lines.append(f"| `{key}` | {default} | {field.description}{listed} |")
    return "\n".join(lines) + "\n"


def settings_page() -> str:
    """The text of docs/settings.md."""
    tables: dict[str, type[Section]] = {"Run": Config, **{f"`{name}`": section for name, section in SECTIONS.items()}}
    tables |= {"A stage": StageConfig, "A source": SourceConfig, "`data.origin`": OriginConfig}
    aliases = [f"| `{flat}` | `{path}` |" for flat, path in ALIASES.items()]
    return "\n".join((INTRODUCTION, *(table(*entry) for entry in tables.items()), FLAT_FILES, *aliases))


if __name__ == "__main__":
    print(settings_page())
