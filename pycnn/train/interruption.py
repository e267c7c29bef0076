"""Putting off Ctrl-C until a step has ended, when the run can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferred_interrupt(wanted: bool) -> Iterator[threading.Event]:
    """The first Ctrl-C sets the event, and is raised as the block ends; a second, at once."""
    pressed = threading.Event()
    is_main = threading.current_thread() is threading.main_thread()
    if not (wanted and is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler):
        yield pressed
        return

    def defer(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        pressed.set()

    signal.signal(signal.SIGINT, defer)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if pressed.is_set():
        raise KeyboardInterrupt
