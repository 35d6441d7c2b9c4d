"""How the program speaks to its user: errors without tracebacks, and notices."""

import io
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import import_module
from types import ModuleType
from typing import TextIO, TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class UserError(ValueError):
    """A mistake in settings, data or arguments. The message names the cause and the remedy."""


class RunError(RuntimeError):
    """A run cannot go on, through no mistake in its input: a full disk, a diverged loss."""


def require_list(values: Iterable[Item], name: str) -> list[Item]:
    """Return the argument `name` as a list. A string is refused, since it would be read letter by letter."""
    if isinstance(values, str | bytes | Mapping):
        raise UserError(f"{name} must be a list, but is a {type(values).__name__}. Put it in square brackets.")
    return list(values)


def printable(text: str) -> str:
    """Spell out control characters, so that text from data or a model cannot drive the terminal."""
    return CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """Lay out a table whose first row is its header."""
    cells = [[printable(cell).replace("|", "\\|") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


def notice(message: str) -> None:
    """Print to standard error, above any progress bar, from one rank only."""
    if _is_first_rank():
        write_line(message, sys.stderr)


def progress_bar(name: str, total: int, unit: str) -> tqdm:
    """Make a bar, which is drawn only with a name, on a terminal, and by the first rank."""
    is_shown = name and sys.stderr.isatty() and _is_first_rank()
    return tqdm(desc=name, total=total, unit=f" {unit}", leave=False, disable=not is_shown)


def write_line(text: str, stream: TextIO) -> None:
    """Print above any progress bar. A run outlives its terminal or its pipe, and from then on prints to nowhere."""
    try:
        tqdm.write(printable(text), file=stream)
        stream.flush()
    except OSError:
        _discard(stream)


def _discard(stream: TextIO) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def import_extra(name: str, purpose: str) -> ModuleType:
    """Import an optional package, or say what needs it and how to install it."""
    try:
        return import_module(name)
    except ImportError as error:
        raise UserError(f"{purpose} needs the {name} package ({error}). Run: pip install {name}") from error


def run_command(main: Callable[[], object]) -> None:
    """Run a script's main function, and turn expected failures into one message and an exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model writes more than some consoles can show
    try:
        main()
    except BrokenPipeError:  # the reader has left, as `head` does
        _discard(sys.stdout)
        sys.exit(141)
    except (UserError, RunError, OSError) as error:
        write_line("\n".join((f"error: {error}", *getattr(error, "__notes__", ()))), sys.stderr)
        status = 1 if isinstance(error, RunError) else 2
        if os.environ.get("WORLD_SIZE", "1") != "1":  # an orderly exit could wait for ranks that are in a collective
            os._exit(status)
        sys.exit(status)
    except KeyboardInterrupt:
        write_line("Interrupted.", sys.stderr)
        sys.exit(130)


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"
