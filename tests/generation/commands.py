"""Runs generate.py in the test's own process."""

import runpy
from unittest.mock import patch

from fixtures import ROOT


def generate_command(*arguments):
    with patch("sys.argv", ["generate.py", *map(str, arguments)]):
        runpy.run_path(str(ROOT / "generate.py"))["main"]()
