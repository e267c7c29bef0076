"""Child processes, for work that may crash, hang, or must share no threads or GPU context."""

import os
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Self

Environment = tuple[tuple[str, str], ...]


def same_imports() -> dict[str, str]:
    """An environment in which `python -P` imports what this process does."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}


class Child:
    """A process that ends with its `with` block. As a `group`, so do all that it has started."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        group: bool = False,
        **options: Any,
    ) -> None:
        self._group = group
        self._process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, start_new_session=group, **options
        )

    def wait(self, seconds: float | None = None) -> int | None:
        """Its exit status, or None if it is still running by then."""
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(seconds)
        return None

    def close(self) -> None:
        if self._group:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def run(
    command: Sequence[str],
    environment: Mapping[str, str],
    seconds: float,
    folder: Path | None = None,
    group: bool = False,
) -> tuple[int | None, str]:
    """A command's exit status, or None if it ran out of time; and all that it printed."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with Child(command, environment, group, cwd=folder, stdout=log, stderr=log) as child:
            status = child.wait(seconds)
        log.seek(0)
        return status, log.read()


class WorkerError(RuntimeError):
    """A function failed in a worker, or the worker died."""


class Worker(Child):
    """A fresh Python that calls module-level functions on request."""

    def __init__(self, environment: Environment = ()) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            super().__init__(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                same_imports() | dict(environment),
                pass_fds=[theirs.fileno()],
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
            raise WorkerError(f"its process ended with status {self.wait()}") from None
        if error:
            raise WorkerError(error)
        return result

    def close(self) -> None:
        self._connection.close()
        self.wait(2)
        super().close()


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
