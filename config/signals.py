"""Signals that ask a run to stop. This is not part of `training`, so that it works before torch has been imported."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType


def _stop_signals() -> list[int]:
    """Ctrl-C, a scheduler's warnings, and a closed terminal. Under `nohup`, the last stays ignored."""
    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    return numbers


def exit_on_signals() -> None:
    """Exit at once on a stop signal. Before training, there is nothing to save."""

    def leave(number: int, frame: FrameType | None) -> None:
        _say("Stopped before training began. The same command goes on from here.")
        os._exit(0)  # an exception could be swallowed by an import or by the compiler

    for number in _stop_signals():
        if number != signal.SIGINT:
            signal.signal(number, leave)


class StopSignals:
    """Notes that a stop signal has come. A second Ctrl-C leaves at once."""

    def __init__(self) -> None:
        self.heard: set[int] = set()  # the numbers of those that have come

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Handle the signals inside, if this is the main thread. No other may."""
        numbers = _stop_signals() if threading.current_thread() is threading.main_thread() else []
        previous = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in self.heard:
            os._exit(130)  # safe, since a checkpoint exists either whole or not at all
        self.heard.add(number)
        _say("Finishing this step and saving. A second Ctrl-C leaves at once.")


def _say(message: str) -> None:
    """Write without `print`, which is not reentrant. The terminal or the pipe may be gone."""
    with suppress(OSError):
        os.write(2, f"\n{message}\n".encode())
