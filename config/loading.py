"""From a file, a preset or a dictionary, plus overrides, to validated settings."""

import copy
import difflib
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from config.data import OriginConfig, SourceConfig
from config.flat import ALIASES, expand_flat_keys
from config.messages import UserError
from config.migration import upgrade_settings
from config.section import Section
from config.settings import RUN_LENGTH_KEYS, Config, StageConfig

PRESETS = {path.stem: path for path in sorted(Path(__file__).with_name("presets").glob("*.json"))}
PRESETS["openweb"] = Path(__file__).parents[1] / "openweb.config.json"
MOST_NESTING = 20  # levels of lists and objects


def get_config(source: str | Path | Mapping[str, Any] | None = None, overrides: Iterable[str] = ()) -> Config:
    """Load a settings file, a preset or a dictionary. Each override is `section.key=value`.

    The default is the reference run, less what a base model in the overrides replaces.
    """
    overrides = list(overrides)
    if isinstance(source, Mapping):
        name = "settings"
        settings = expand_flat_keys(copy.deepcopy(dict(source)), name)
    else:
        name = str(source or "openweb.config.json")
        settings = expand_flat_keys(read_json(_find_settings(name)), name)
        settings.setdefault("run_dir", "runs/" + Path(name).stem.removesuffix(".config"))
        _pin_origin(settings.get("data"))
    if source is None:
        _drop_what_a_base_replaces(settings, overrides)
    for override in overrides:
        _apply_override(settings, override)
    return parse_config(settings, name if source else "settings")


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


def _pin_origin(data: Any) -> None:
    """Limit downloads to the settings file's own file names, so that a mistyped override gets none."""
    if isinstance(data, dict) and isinstance(data.get("origin"), dict):
        paths = [path for path in (data.get("train"), data.get("validation")) if isinstance(path, str)]
        data["origin"].setdefault("file_names", [Path(path).name for path in paths] or None)


def _find_settings(source: str) -> Path:
    path = Path(source).expanduser()
    if path.is_file():
        return path
    name = "openweb" if source == "openweb.config.json" else source
    if name in PRESETS:
        return PRESETS[name]
    raise UserError(f"{source} is neither a settings file nor a preset. The presets are: {', '.join(PRESETS)}.")


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that holds one JSON object, in UTF-8 or UTF-16, with or without a BOM."""

    def refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            if key in result:
                raise UserError(f"{path}: the key {key!r} occurs twice in one object. Keep one.")
            result[key] = value
        return result

    try:
        content = json.loads(path.read_bytes(), object_pairs_hook=refuse_repeats)
    except json.JSONDecodeError as error:
        problem = _json_problem(path, error)
        raise UserError(f"{path}, line {error.lineno}, column {error.colno}: {problem}") from None
    except RecursionError:
        raise _too_deep(path) from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold one JSON object, not a {type(content).__name__}.")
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
    return f"broken JSON: {error.msg}."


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
        raise _too_deep(path) from None
    *parents, key = ALIASES.get(path, path).split(".")
    changes = {key: value}
    if isinstance(value, dict) and path in (*sections(), "data.origin"):
        parents.append(key)
        changes = value
    elif isinstance(value, int | float) and _takes_only_text(parents, key):  # such as run_dir=2024
        changes = {key: text}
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


def _takes_only_text(parents: list[str], key: str) -> bool:
    section = sections().get(".".join(parents)) if parents else Config
    field = section.model_fields.get(key) if section else None
    return field is not None and field.annotation in (str, str | None)


def parse_config(settings: dict[str, Any], source: str, version: int | None = None) -> Config:
    """Validate settings, which `source` names in error messages. Those of a checkpoint have a format `version`."""
    if _is_deeper_than(MOST_NESTING, settings):
        raise _too_deep(source)
    try:
        return Config.model_validate(upgrade_settings({"data": {}, **settings}, version))
    except ValidationError as error:
        problems = [_describe_problem(problem) for problem in error.errors()]
        raise UserError(f"{source}: " + "\n  ".join(problems)) from None


def _is_deeper_than(levels: int, value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    return isinstance(value, list) and (levels == 0 or any(_is_deeper_than(levels - 1, each) for each in value))


def _too_deep(source: object) -> UserError:
    return UserError(f"{source}: lists and objects are nested too deeply. The limit is {MOST_NESTING} levels.")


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
    parent = ".".join(location[:-1])
    nested: dict[str, type[Section]] = {"<source>": SourceConfig, "origin": OriginConfig, "stages": StageConfig}
    for name, section in nested.items():
        if name in location[:-1]:
            return difflib.get_close_matches(location[-1], section.model_fields, cutoff=0)[0]
    keys = [(name, name) for name in Config.model_fields] + list(ALIASES.items())
    for name, section in sections().items():
        keys += [(key, f"{name}.{key}") for key in section.model_fields]

    def closeness(candidate: tuple[str, str]) -> float:
        similarity = difflib.SequenceMatcher(None, location[-1].lower(), candidate[0].lower()).ratio()
        return similarity + 0.15 * (candidate[1].rpartition(".")[0] == parent)

    return max(keys, key=closeness)[1]


def sections() -> dict[str, type[Section]]:
    """Return each section's class, by its name in a settings file."""
    classes = {section.__name__.removesuffix("Config").lower(): section for section in Section.__subclasses__()}
    return {name: classes[name] for name in Config.model_fields if name in classes}
