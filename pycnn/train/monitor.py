"""Notes and a progress bar, on standard error."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pycnn.terminal import console, note


class Monitor:
    def __init__(self, shown: bool) -> None:
        self._shown = shown
        self._bar: Any = None

    def say(self, message: str) -> None:
        if self._shown:
            note(message)

    @contextmanager
    def bar(self, title: str, total: int, done: int = 0) -> Iterator[None]:
        """Drawn only on a terminal, and removed when the block ends."""
        if not self._shown or not (terminal := console(stderr=True)).is_terminal:
            yield
            return
        from rich import progress

        columns = (
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
        )
        options: dict[str, Any] = {"transient": True, "refresh_per_second": 4}
        with progress.Progress(*columns, console=terminal, **options) as self._bar:
            self._task = self._bar.add_task(title, total=total, completed=done)
            try:
                yield
            finally:
                self._bar = None

    def advance(self, count: int = 1) -> None:
        if self._bar is not None:
            self._bar.advance(self._task, count)

    def retitle(self, title: str) -> None:
        if self._bar is not None:
            self._bar.update(self._task, description=title)
