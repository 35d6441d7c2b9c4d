"""From a file, a preset or a dictionary, plus overrides, to validated settings."""

import copy
import difflib
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from config.data import OriginConfig, SourceConfig
from config.flat import ALIASES, expand_flat_keys
from config.messages import UserError
from config.migration import upgrade_settings
from config.section import Section, flatten
from config.settings import FIELDS, RUN_LENGTH_KEYS, SECTIONS, Config, StageConfig

REFERENCE = "openweb.config.json"
PRESETS = {path.stem: path for path in sorted(Path(__file__).with_name("presets").glob("*.json"))}
PRESETS["openweb"] = Path(__file__).parents[1] / REFERENCE
TOO_DEEP = "lists and objects are nested too deeply. The limit is 20 levels."


def get_config(source: str | Path | Mapping[str, Any] | None = None, overrides: Iterable[str] = ()) -> Config:
    """Load a settings file, a preset, a dictionary or else the reference run. An override is `section.key=value`."""
    overrides = list(overrides)
    if isinstance(source, Mapping):
        settings = expand_flat_keys(copy.deepcopy(dict(source)), "settings")
    else:
        settings = _read_settings(str(source or REFERENCE))
    if source is None:  # A base model replaces the reference's model and tokenizer, and with other data all of it.
        changes: dict[str, Any] = {}
        for override in overrides:
            _apply_override(changes, override)
        if _is_deeper_than(20, changes):
            raise UserError(f"settings: {TOO_DEEP}")
        names = [name for name, value in flatten(changes).items() if value]
        if "training.init_from" in names or "training.resume_from" in names:
            has_data = any(name.startswith("data.train") for name in names)
            settings = {} if has_data else settings | {"model": {}, "tokenizer": {}}
    for override in overrides:
        _apply_override(settings, override)
    return parse_config(settings, str(source) if isinstance(source, str | Path) else "settings")


def _read_settings(name: str) -> dict[str, Any]:
    path = Path(name).expanduser()
    file = path if path.is_file() else PRESETS.get("openweb" if name == REFERENCE else name)
    if file is None:
        raise UserError(f"{name} is neither a settings file nor a preset. The presets are: {', '.join(PRESETS)}.")
    settings = expand_flat_keys(read_json(file), name)
    settings.setdefault("run_dir", "runs/" + path.stem.removesuffix(".config"))
    data = settings.get("data")
    if isinstance(data, dict) and isinstance(data.get("origin"), dict):  # so that a mistyped override downloads nothing
        names = [Path(data[key]).name for key in ("train", "validation") if isinstance(data.get(key), str)]
        data["origin"].setdefault("file_names", names or None)
    return settings


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that holds one JSON object, in UTF-8 or UTF-16."""

    def refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise ValueError(f"the key {key!r} occurs twice")
        return dict(pairs)

    try:
        content = json.loads(path.read_bytes(), object_pairs_hook=refuse_repeats)
    except RecursionError:
        raise UserError(f"{path}: {TOO_DEEP}") from None
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}, column {error.colno}: {_json_problem(path, error)}") from None
    except ValueError as error:
        raise UserError(f"{path} must be JSON in UTF-8: {error}.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold one JSON object.")
    return content


def _json_problem(path: Path, error: json.JSONDecodeError) -> str:
    """Name the cause, for the ways in which people most often write something that is not quite JSON."""
    before = error.doc[: error.pos].rstrip()
    after = error.doc[error.pos :]
    if path.suffix.lower() in (".yaml", ".yml", ".toml") or (not before and re.match(r"[\w-]+\s*[:=]|---", after)):
        return "this looks like YAML or TOML, and settings are JSON. Convert it; docs/settings.md has the keys."
    if after.startswith(("//", "/*", "#")):
        return "JSON has no comments. Remove this one."
    if re.match(r",\s*[]}]", after) or (before.endswith(",") and after.startswith(("]", "}"))):
        return "JSON allows no trailing comma. Remove the comma before the closing bracket."
    if after.startswith(("'", "\u201c", "\u201d")):
        return 'JSON needs straight double quotes (") around keys and strings.'
    if after.startswith(("True", "False", "None")):
        return "JSON spells these values true, false and null."
    if error.msg.startswith("Invalid \\"):
        return "a backslash in JSON must be doubled. Paths may also use forward slashes."
    return f"broken JSON at {after[:20]!r}: {error.msg}." if error.doc.strip() else "the file is empty."


def _apply_override(settings: dict[str, Any], override: str) -> None:
    name, equals, text = override.partition("=")
    if not equals or not name:
        raise UserError(f"The override {override!r} must have the form section.key=value.")
    try:
        value = json.loads(text)
    except ValueError:
        value = text
    except RecursionError:
        raise UserError(f"{name}: {TOO_DEEP}") from None
    name = ALIASES.get(name, name)
    *parents, key = name.split(".")
    changes = {key: value}
    if isinstance(value, dict) and name in (*SECTIONS, "data.origin"):  # an object merges into its section
        parents.append(key)
        changes = value
    elif isinstance(value, int | float) and name in FIELDS and FIELDS[name].annotation in (str, str | None):
        changes = {key: text}  # such as run_dir=2024
    for section in parents:
        settings[section] = settings.get(section) or {}
        settings = settings[section]
        if not isinstance(settings, dict):
            raise UserError(f"Cannot set {name}, because {section} is not a section.")
    if any(changes.get(unit) is not None for unit in RUN_LENGTH_KEYS):  # a length replaces one in any other unit
        for unit in RUN_LENGTH_KEYS:
            settings.pop(unit, None)
    settings.update(changes)


def parse_config(settings: dict[str, Any], source: str, version: int | None = None) -> Config:
    """Validate settings, which `source` names in error messages. Those of a checkpoint have a format `version`."""
    if _is_deeper_than(20, settings):
        raise UserError(f"{source}: {TOO_DEEP}")
    try:
        return Config.model_validate(upgrade_settings({"data": {}, **settings}, version))
    except ValidationError as error:
        raise UserError(f"{source}: " + "\n  ".join(map(_describe_problem, error.errors()))) from None


def _is_deeper_than(levels: int, value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    return isinstance(value, list) and (levels == 0 or any(_is_deeper_than(levels - 1, each) for each in value))


def given_settings(config: Config) -> dict[str, Any]:
    """Return only the settings that were given or assigned, so that a choice can be told from a default."""
    sections = {name: value.model_dump(exclude_unset=True) for name, value in config if isinstance(value, Section)}
    return config.model_dump(exclude_unset=True) | sections


def _describe_problem(problem: Mapping[str, Any]) -> str:
    location = [str(part) for part in problem["loc"]]
    name = ".".join(part for part in location if not part.startswith("<"))  # without the tags of unions
    if problem["type"] == "extra_forbidden":
        return f"unknown key {name}. Did you mean {_nearest_key(location[:-1], location[-1])}?"
    if problem["type"] == "missing":
        return f"{name} is required."
    if problem["type"] == "value_error":
        return f"{name}: {problem['ctx']['error']}".removeprefix(": ")
    return f"{name}: {problem['msg']}, but it is {problem['input']!r}."


def _nearest_key(parents: list[str], key: str) -> str:
    def closeness(name: str) -> float:
        *sections, other = name.split(".")
        return difflib.SequenceMatcher(None, key.lower(), other.lower()).ratio() + 0.15 * (sections == parents)

    for name, section in (("<source>", SourceConfig), ("origin", OriginConfig), ("stages", StageConfig)):
        if name in parents:
            return max(section.model_fields, key=closeness)
    return max([*FIELDS, *ALIASES], key=closeness)
