"""What a sweep compares: its arms, from `--arm`, `--vary` and `--tune`, and the baseline of each."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, Self

from config import Config, UserError, get_config
from config.flat import ALIASES
from config.loading import sections

Variant = tuple[str, ...]  # overrides


@dataclass(frozen=True)
class Arm:
    """Settings and code, which are trained once for each seed."""

    label: str = ""
    own: Variant = ()  # from `--arm`
    varied: Variant = ()  # from `--vary`
    added: Variant = ()  # by the sweep: a tuned value, or another length
    code: Path | None = None  # a frozen copy, in place of this checkout

    @property
    def name(self) -> str:
        """Its name in the report."""
        return " ".join(filter(None, (self.label, *self.varied)))

    @property
    def overrides(self) -> Variant:
        """All of its settings."""
        return (*self.own, *self.varied, *self.added)

    @property
    def folder(self) -> str:
        """Its name and settings, as the start of a folder's name."""
        name = ",".join(filter(None, (self.label, *self.overrides)))
        safe = re.sub(r"[^\w.,=-]", "_", name)[:100]
        return safe if safe == name else f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"

    def adding(self, *overrides: str) -> Self:
        """Return the same arm with more settings."""
        return replace(self, added=(*self.added, *overrides))


def short_hash(*values: Any) -> str:
    """Hash JSON values into eight characters."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:8]


def key_of(override: str) -> str:
    """Return the full name of the setting that `key=value` sets."""
    key = override.partition("=")[0]
    return ALIASES.get(key, key)


def parse_variants(varied: Sequence[str], flag: str = "--vary") -> list[Variant]:
    """List every combination of the arguments, each of which is `section.key=a,b`."""
    axes = []
    for argument in varied:
        key, _, text = argument.partition("=")
        if not key or not text:
            raise UserError(f"{flag} {argument!r} must have the form section.key=a,b")
        if key in ("seed", "run_dir"):
            raise UserError("A sweep sets seed and run_dir itself. Use --seeds.")
        try:
            values = [value if isinstance(value, str) else json.dumps(value) for value in json.loads(f"[{text}]")]
        except json.JSONDecodeError:
            values = text.split(",")
        axes.append([f"{key}={value}" for value in dict.fromkeys(values)])
    return list(product(*axes))


def parse_arm(text: str) -> Arm:
    """Parse `NAME key=value ...`. A value may have spaces, as a JSON list does."""
    label, *own = re.split(r"\s+(?=[\w.]+=)", text.strip())
    if not re.fullmatch(r"\w[^\s=]*", label):
        raise UserError(f"--arm {text!r} must be a one-word name and then its settings, such as 'wide model.d_ff=512'.")
    return Arm(label, tuple(own))


def is_setting(key: str) -> bool:
    """Tell whether a name is a section, or a key that its section has."""
    section, _, name = key.partition(".")
    return name in sections()[section].model_fields if name and section in sections() else key in Config.model_fields


def check_arms(arms: Sequence[Arm], choices: Sequence[Variant], base: dict[str, Any]) -> None:
    """Refuse repeated names, unknown keys, and a key that is set in two ways. A bad value fails only its own arm."""
    names = [arm.name for arm in arms]
    for arm, choice in product(arms, choices):
        keys = [key_of(override) for override in (*arm.overrides, *choice)]
        if names.count(arm.name) > 1:
            raise UserError(f"Two arms are called {arm.name}. Give each a name of its own.")
        if "run_dir" in keys:
            raise UserError(f"The arm {arm.name} cannot have a run_dir. Name the sweep's folder with --set run_dir=...")
        twice = [key for key in keys if keys.count(key) > 1]
        if twice:
            raise UserError(f"{arm.name} gets {twice[0]} twice from --arm, --vary and --tune. Keep one.")
        for key in keys:
            if not is_setting(key):
                get_config(base, (*arm.overrides, *choice))  # which names the nearest key


def baseline_of(arm: Arm, arms: Sequence[Arm]) -> Arm:
    """Find the first arm with the same varied learning rate. If nothing else varies, the rates are compared."""

    def rate(each: Arm) -> list[str]:
        return [override for override in each.varied if key_of(override) == "optimizer.lr"]

    peers = [other for other in arms if rate(other) == rate(arm)]
    return peers[0] if len(peers) > 1 else arms[0]


def edges(choice: Variant, choices: Sequence[Variant]) -> list[str]:
    """List the chosen numbers that are the lowest or the highest of those tried."""
    found = []
    for override, axis in zip(choice, zip(*choices, strict=True), strict=True):
        try:
            numbers = {each: float(each.partition("=")[2]) for each in axis}
        except ValueError:  # names have no order
            continue
        if numbers[override] in (min(numbers.values()), max(numbers.values())):
            found.append(override)
    return found
