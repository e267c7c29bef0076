"""Printing text that may hold users' file and class names."""

import re
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console


def console(stderr: bool = False) -> "Console":
    """Prints strings as they are: a file named `[red]` is not markup."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def printable(text: object) -> str:
    """One line with its control characters spelled out, so that a name cannot drive a terminal."""
    return re.sub(r"[^ -~]", lambda c: c[0] if c[0].isprintable() else ascii(c[0])[1:-1], str(text))


def note(message: object) -> None:
    print(printable(message), file=sys.stderr)
