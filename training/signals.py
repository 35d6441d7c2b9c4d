"""Ctrl-C, SIGTERM and SIGUSR1 ask the run to stop after the step. A second Ctrl-C leaves at once."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


@contextmanager
def stop_on_signals(request_stop: Callable[[], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # only that one may set handlers
        yield
        return
    heard: set[int] = set()

    def handle(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in heard:
            os._exit(130)  # safe, since a checkpoint exists either whole or not at all
        heard.add(number)
        request_stop()
        # Not `print`, which the signal may have interrupted.
        os.write(2, b"\nFinishing this step and saving. A second Ctrl-C leaves at once.\n")

    previous = {number: signal.signal(number, handle) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
