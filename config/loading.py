"""From a file, a preset or a dictionary, plus overrides, to validated settings."""

import copy
import difflib
import json
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from config.data import OriginConfig, SourceConfig
from config.flat import ALIASES, expand_flat_keys
from config.messages import UserError
from config.migration import upgrade_settings
from config.section import Section
from config.settings import FIELDS, RUN_LENGTH_KEYS, SECTIONS, Config, StageConfig

PRESETS = {path.stem: path for path in sorted(Path(__file__).with_name("presets").glob("*.json"))}
PRESETS["openweb"] = Path(__file__).parents[1] / "openweb.config.json"
MOST_NESTING = 20
TOO_DEEP = f"lists and objects are nested too deeply. The limit is {MOST_NESTING} levels."
STRICT_JSON = (
    "This must be JSON, not YAML or TOML: it has no comments and no trailing commas, its quotes are straight and "
    "double, it spells true, false and null, and it doubles a backslash."
)


def get_config(source: str | Path | Mapping[str, Any] | None = None, overrides: Iterable[str] = ()) -> Config:
    """Load a settings file, a preset or a dictionary. Each override is `section.key=value`.

    The default is the reference run, less what a base model in the overrides replaces.
    """
    overrides = list(overrides)
    if isinstance(source, Mapping):
        settings = expand_flat_keys(copy.deepcopy(dict(source)), "settings")
    else:
        settings = _read_settings(str(source or "openweb.config.json"))
    if source is None:
        _drop_what_a_base_replaces(settings, overrides)
    for override in overrides:
        _apply_override(settings, override)
    return parse_config(settings, str(source) if isinstance(source, str | Path) else "settings")


def _read_settings(name: str) -> dict[str, Any]:
    path = Path(name).expanduser()
    preset = "openweb" if name == "openweb.config.json" else name
    if not path.is_file() and preset not in PRESETS:
        raise UserError(f"{name} is neither a settings file nor a preset. The presets are: {', '.join(PRESETS)}.")
    settings = expand_flat_keys(read_json(path if path.is_file() else PRESETS[preset]), name)
    settings.setdefault("run_dir", "runs/" + path.stem.removesuffix(".config"))
    data = settings.get("data")
    if isinstance(data, dict) and isinstance(data.get("origin"), dict):  # so that a mistyped override downloads nothing
        paths = [path for path in (data.get("train"), data.get("validation")) if isinstance(path, str)]
        data["origin"].setdefault("file_names", [Path(path).name for path in paths] or None)
    return settings


def _drop_what_a_base_replaces(reference: dict[str, Any], overrides: list[str]) -> None:
    """A base model brings its shape and its tokenizer. With other data too, nothing of the reference run is left."""
    changes: dict[str, Any] = {"data": {}, "training": {}}
    for override in overrides:
        _apply_override(changes, override)
    training = changes["training"] if isinstance(changes["training"], dict) else {}
    if training.get("init_from") or training.get("resume_from"):
        has_data = isinstance(changes["data"], dict) and "train" in changes["data"]
        for section in list(reference) if has_data else ["model", "tokenizer"]:
            reference.pop(section, None)


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that holds one JSON object, in UTF-8 or UTF-16, with or without a BOM."""

    def refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise UserError(f"{path}: the key {key!r} occurs twice in one object. Keep one.")
        return dict(pairs)

    try:
        content = json.loads(path.read_bytes(), object_pairs_hook=refuse_repeats)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}, column {error.colno}: {error.msg}. {STRICT_JSON}") from None
    except RecursionError:
        raise UserError(f"{path}: {TOO_DEEP}") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold one JSON object, not a {type(content).__name__}.")
    return content


def _apply_override(settings: dict[str, Any], override: str) -> None:
    """Apply `section.key=value`. The value is JSON, or else a plain string. An object merges into its section."""
    path, equals, text = override.partition("=")
    if not equals or not path:
        raise UserError(f"The override {override!r} must have the form section.key=value.")
    try:
        value = json.loads(text)
    except json.JSONDecodeError:
        value = text
    except RecursionError:
        raise UserError(f"{path}: {TOO_DEEP}") from None
    path = ALIASES.get(path, path)
    *parents, key = path.split(".")
    changes = {key: value}
    if isinstance(value, dict) and path in (*SECTIONS, "data.origin"):
        parents.append(key)
        changes = value
    elif isinstance(value, int | float) and path in FIELDS and FIELDS[path].annotation in (str, str | None):
        changes = {key: text}  # such as run_dir=2024
    for section in parents:
        if settings.get(section) is None:
            settings[section] = {}
        settings = settings[section]
        if not isinstance(settings, dict):
            raise UserError(f"Cannot set {path}, because {section} is not a section.")
    if any(changes.get(length) is not None for length in RUN_LENGTH_KEYS):  # it replaces one in any other unit
        for length in RUN_LENGTH_KEYS:
            settings.pop(length, None)
    settings.update(changes)


def parse_config(settings: dict[str, Any], source: str, version: int | None = None) -> Config:
    """Validate settings, which `source` names in error messages. Those of a checkpoint have a format `version`."""
    if _is_deeper_than(MOST_NESTING, settings):
        raise UserError(f"{source}: {TOO_DEEP}")
    try:
        return Config.model_validate(upgrade_settings({"data": {}, **settings}, version))
    except ValidationError as error:
        problems = [_describe_problem(problem) for problem in error.errors()]
        raise UserError(f"{source}: " + "\n  ".join(problems)) from None


def _is_deeper_than(levels: int, value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    return isinstance(value, list) and (levels == 0 or any(_is_deeper_than(levels - 1, each) for each in value))


def given_settings(config: Config) -> dict[str, Any]:
    """Return only the settings that were given or assigned, so that a choice can be told from a default."""
    given = config.model_dump(exclude_unset=True)
    for name, section in config:
        if isinstance(section, Section):
            given[name] = section.model_dump(exclude_unset=True)
    return given


def _describe_problem(problem: Mapping[str, Any]) -> str:
    location = [str(part) for part in problem["loc"]]
    key = ".".join(part for part in location if not part.startswith("<"))  # without the tags of unions
    if problem["type"] == "extra_forbidden":
        return f"unknown key {key}. Did you mean {_nearest_key(location)}?"
    if problem["type"] == "missing":
        return f"{key} is required."
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}".removeprefix(": ")
    return f"{key}: {problem['msg']}, but it is {problem['input']!r}."


def _nearest_key(location: list[str]) -> str:
    """Find the most similar key of any section, and of equally similar ones the nearest."""
    *parents, key = location
    nested: dict[str, type[Section]] = {"<source>": SourceConfig, "origin": OriginConfig, "stages": StageConfig}
    for name, section in nested.items():
        if name in parents:
            return difflib.get_close_matches(key, section.model_fields, cutoff=0)[0]

    def closeness(name: str) -> float:
        *sections, other = name.split(".")
        return difflib.SequenceMatcher(None, key.lower(), other.lower()).ratio() + 0.15 * (sections == parents)

    return max([*FIELDS, *ALIASES], key=closeness)
