"""What a sweep compares: its arms, from `--arm`, `--vary` and `--tune`, and the baseline of each."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Self

from config import UserError
from config.flat import ALIASES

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
        return re.sub(r"[^\w.,=-]", "_", ",".join(filter(None, (self.label, *self.overrides))))[:100]

    def adding(self, *overrides: str) -> Self:
        """Return the same arm with more settings."""
        return replace(self, added=(*self.added, *overrides))


def key_of(override: str) -> str:
    """Return the full name of the setting that `key=value` sets."""
    key = override.partition("=")[0]
    return ALIASES.get(key, key)


def parse_variants(varied: Sequence[str]) -> list[Variant]:
    """List every combination of the arguments, each of which is `section.key=a,b`."""
    axes = []
    for argument in varied:
        key, _, text = argument.partition("=")
        if not text or key in ("seed", "run_dir"):
            raise UserError(
                f"{argument!r} must have the form section.key=a,b, and not set seed or run_dir. Use --seeds."
            )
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


def baseline_of(arm: Arm, arms: Sequence[Arm]) -> Arm:
    """Find the first arm with the same varied learning rate. If nothing else varies, the rates are compared."""

    def rate(each: Arm) -> list[str]:
        return [override for override in each.varied if key_of(override) == "optimizer.lr"]

    peers = [other for other in arms if rate(other) == rate(arm)]
    return peers[0] if len(peers) > 1 else arms[0]
