"""A process for each library, so that no two share threads or an allocator."""

import os
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, Self

Environment = tuple[tuple[str, str], ...]

# The kernel counts other threads' time at its ticks, which may be 10 ms apart.
_TICK_SECONDS = 0.01
_MAX_SPIN_SECONDS = 10


class WorkerError(RuntimeError):
    """A function failed in a worker, or the worker died."""


class Worker:
    """A fresh Python that calls module-level functions on request."""

    def __init__(self, environment: Environment = ()) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), **dict(environment)},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # standard output is kept for the results
            )

    def call(self, function: Callable[..., Any], *args: Any, timeout: float | None = None) -> Any:
        """A worker that takes longer than `timeout` seconds is killed."""
        try:
            self._connection.send((function, args))
            if not self._connection.poll(timeout):
                self._process.kill()
                raise WorkerError(f"it had not ended after {timeout} s")
            result, error = self._connection.recv()
        except (EOFError, ConnectionError):
            raise WorkerError(f"its process ended with status {self._process.wait()}") from None
        if error:
            raise WorkerError(error)
        return result

    def close(self) -> None:
        self._connection.close()
        try:
            self._process.wait(timeout=2)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def settle() -> None:
    """Waits for this process's threads to sleep: OpenMP's and BLAS's spin after their work."""
    for _ in range(round(_MAX_SPIN_SECONDS / _TICK_SECONDS)):
        before = time.process_time()
        time.sleep(_TICK_SECONDS)
        if time.process_time() - before < _TICK_SECONDS / 10:
            return
    raise RuntimeError(
        "Idle threads keep spinning, which would slow the other implementations. "
        "Unset OMP_WAIT_POLICY and GOMP_SPINCOUNT."
    )


def _serve(connection: Connection) -> None:
    while True:
        function, args = connection.recv()
        reply: tuple[Any, str | None]
        try:
            reply = function(*args), None
        except Exception as error:
            if os.environ.get("PYCNN_TRACEBACK"):
                traceback.print_exc()
            reply = None, f"{type(error).__name__}: {error}"
        connection.send(reply)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        _serve(Connection(int(sys.argv[1])))
