"""The installed command: `firstlight train ...` starts the packaged copy of train.py."""

import os
import subprocess
import sys
from pathlib import Path

COMMANDS = ("train", "evaluate", "generate", "export", "prepare", "sweep")


def main() -> None:
    command = sys.argv[1] if len(sys.argv) > 1 else None
    if command not in COMMANDS:
        wanted_help = command in ("-h", "--help")
        print(
            f"usage: firstlight {{{','.join(COMMANDS)}}} [--help] ...", file=sys.stdout if wanted_help else sys.stderr
        )
        sys.exit(0 if wanted_help else 2)
    package = Path(__file__).parent
    root = package / "app" if (package / "app").is_dir() else package.parent  # a wheel, or a checkout
    # A script's own folder comes first on its path, so a user's config.py cannot shadow ours.
    arguments = [sys.executable, str(root / f"{command}.py"), *sys.argv[2:]]
    if os.name == "nt":  # where exec returns to the shell at once
        sys.exit(subprocess.call(arguments))
    os.execv(sys.executable, arguments)
