"""What a sweep compares: its arms, from `--arm`, `--vary` and `--tune`."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from config import UserError
from config.flat import ALIASES
from training.provenance import ROOT


@dataclass(frozen=True)
class Arm:
    """An arm is a version of the settings and of the code, which is trained once for each seed."""

    name: str  # its label, followed by its settings from `--vary`
    settings: tuple[str, ...] = ()  # each `key=value`
    code: Path = ROOT

    @property
    def keys(self) -> list[str]:
        """The full names of its settings."""
        names = [setting.partition("=")[0] for setting in self.settings]
        return [ALIASES.get(name, name) for name in names]

    def adding(self, *settings: str) -> "Arm":
        """Return the same arm with more settings."""
        return Arm(self.name, self.settings + settings, self.code)


def parse_arm(text: str) -> Arm:
    """Parse `NAME key=value ...`. A value may have spaces, as a JSON list does."""
    name, *settings = re.split(r"\s+(?=[\w.]+=)", text.strip())
    if not re.fullmatch(r"\w[^\s=]*", name):
        raise UserError(f"--arm {text!r} must be a one-word name and then its settings, such as 'wide model.d_ff=512'.")
    return Arm(name, tuple(settings))


def parse_grid(arguments: Sequence[str]) -> list[tuple[str, ...]]:
    """List every combination of the arguments, each of which is `section.key=a,b`."""
    axes = []
    for argument in arguments:
        key, _, text = argument.partition("=")
        if not text or key in ("seed", "run_dir"):
            raise UserError(f"{argument!r} must be section.key=a,b, and not seed or run_dir. Use --seeds.")
        try:
            values = [value if isinstance(value, str) else json.dumps(value) for value in json.loads(f"[{text}]")]
        except json.JSONDecodeError:
            values = text.split(",")
        axes.append([f"{key}={value}" for value in dict.fromkeys(values)])
    return list(product(*axes))


def baseline_of(name: str, names: Sequence[str]) -> str:
    """Name the first arm with the same varied learning rate. If nothing else varies, the rates are compared."""
    rate = re.compile(r"(?:^| )(?:optimizer\.)?lr=(\S+)")
    peers = [other for other in names if rate.findall(other) == rate.findall(name)]
    return peers[0] if len(peers) > 1 else names[0]


def as_file_name(*parts: str) -> str:
    """Join an arm's name and settings into text that any file system takes."""
    words = dict.fromkeys(" ".join(parts).split())
    return re.sub(r"[^\w.,=-]", "_", ",".join(words))[:100]
