"""Putting off Ctrl-C and SIGTERM until a step has ended, when the run can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_DEFAULTS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


@contextmanager
def deferred_signals(wanted: bool) -> Iterator[list[int]]:
    """The first signal goes into the list, and takes effect as the block ends. A Ctrl-C after it
    stops at once; a SIGTERM does not, as `timeout` sends two. A program's own handlers stay."""
    received: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    taken = [n for n, own in _DEFAULTS.items() if wanted and is_main and signal.getsignal(n) is own]

    def defer(number: int, _: object) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)

    for number in taken:
        signal.signal(number, defer)
    try:
        yield received
    finally:
        for number in taken:
            signal.signal(number, _DEFAULTS[number])
    if received:
        raise KeyboardInterrupt if received[0] == signal.SIGINT else SystemExit(128 + received[0])
