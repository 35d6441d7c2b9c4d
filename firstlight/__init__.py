"""Firstlight as a library, `from firstlight import Trainer`, and as the command `firstlight train ...`.

firstlight/api.py lists the names. They are imported on first use, so that `--help` does not wait for torch.
"""

import os
import signal
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

COMMANDS = ("train", "evaluate", "generate", "export", "prepare", "sweep")

_PACKAGE = Path(__file__).parent
_IN_CHECKOUT = not (_PACKAGE / "train.py").exists()  # a wheel has the scripts and packages inside this folder
_ROOT = _PACKAGE.parent if _IN_CHECKOUT else _PACKAGE

if TYPE_CHECKING:
    from firstlight.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        is_public = name == "__all__" or not name.startswith("_")
        if is_public and name != "api" and hasattr(_import_api(), name):
            return getattr(_import_api(), name)
        raise AttributeError(f"module 'firstlight' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*globals(), *_import_api().__all__]


def _import_api() -> ModuleType:
    if _IN_CHECKOUT and "firstlight.api" not in sys.modules:
        _refuse_hidden_packages()
    return import_module("firstlight.api")


def _refuse_hidden_packages() -> None:
    """After `pip install -e`, the packages keep their top-level names, so a user's config.py would replace ours."""
    for ours in _ROOT.glob("*/__init__.py"):
        if ours.parent.name in ("benchmarks", "tests"):  # the library does not import these
            continue
        found = find_spec(ours.parent.name)
        if found and found.origin and not ours.samefile(found.origin):
            raise ImportError(
                f"{found.origin} hides the package {ours.parent} of Firstlight's checkout. "
                f"Install a copy, whose names cannot collide: pip install {_ROOT}"
            )


def main() -> None:
    """The installed command. `firstlight train ...` starts train.py, and so on."""
    command = sys.argv[1] if len(sys.argv) > 1 else None
    if command not in COMMANDS:
        wanted_help = command in ("-h", "--help")
        print(
            f"usage: firstlight {{{','.join(COMMANDS)}}} [--help] ...", file=sys.stdout if wanted_help else sys.stderr
        )
        sys.exit(0 if wanted_help else 2)
    # A script's own folder comes first on its path, so a user's config.py cannot hide ours.
    arguments = [sys.executable, str(_ROOT / f"{command}.py"), *sys.argv[2:]]
    if sys.platform == "win32":  # where exec returns to the shell at once
        signal.signal(signal.SIGINT, lambda *_: None)  # the script gets Ctrl-C too, and needs time to save
        sys.exit(subprocess.call(arguments))
    os.execv(sys.executable, arguments)
