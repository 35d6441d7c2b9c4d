"""Firstlight as a library, `from firstlight import Trainer`, and as the command `firstlight train ...`.

firstlight/api.py lists the names. They are imported on first use, so that `--help` does not wait for torch.
"""

import os
import signal
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

COMMANDS = ("train", "evaluate", "generate", "export", "prepare", "sweep")

if TYPE_CHECKING:
    from firstlight.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name == "api" or (name.startswith("_") and name != "__all__"):
            raise AttributeError(name)
        return getattr(import_module("firstlight.api"), name)

    def __dir__() -> list[str]:
        return [*globals(), *__getattr__("__all__")]


def main() -> None:
    """Run the script that the first argument names: `firstlight train ...` starts train.py."""
    command = sys.argv[1] if len(sys.argv) > 1 else None
    if command not in COMMANDS:
        wants_help = command in ("-h", "--help")
        print(f"usage: firstlight {{{','.join(COMMANDS)}}} [--help] ...", file=sys.stdout if wants_help else sys.stderr)
        sys.exit(0 if wants_help else 2)
    script = Path(__file__).with_name(f"{command}.py")
    if not script.exists():  # in a checkout
        script = script.parents[1] / script.name
    # A script's own folder comes first on its path, so a user's config.py cannot hide ours.
    arguments = [sys.executable, str(script), *sys.argv[2:]]
    if sys.platform == "win32":  # where exec returns to the shell at once
        signal.signal(signal.SIGINT, lambda *_: None)  # the script gets Ctrl-C too, and needs time to save
        sys.exit(subprocess.call(arguments))
    os.execv(sys.executable, arguments)
