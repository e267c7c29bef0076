"""What all commands share: --device, --json, and how results, notes and errors are printed."""

import json
import math
import os
import re
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

DeviceOption = Annotated[
    str | None,
    typer.Option(
        "--device", help="cpu, cuda, cuda:N or sim.", show_default="CUDA if it works, else cpu"
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]

# What the library raises for bad input, a missing part or a failed run. The rest are its own bugs.
MISTAKES = (ValueError, OSError, RuntimeError, ImportError, MemoryError, FloatingPointError)


def console(stderr: bool = False) -> "Console":
    """Prints strings as they are: a file named `[red]` is not markup."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def printable(text: object) -> str:
    """One line with its control characters spelled out, so that a name cannot drive a terminal."""
    return re.sub(r"[^ -~]", lambda c: c[0] if c[0].isprintable() else ascii(c[0])[1:-1], str(text))


def note(message: object) -> None:
    print(printable(message), file=sys.stderr)


def emit(result: dict[str, Any], as_json: bool, *human: "RenderableType") -> None:
    """Prints a command's result to standard output, in one form or the other."""
    if as_json:
        print(json.dumps(_strict(result), default=str))
        return
    for part in human:
        console().print(part, soft_wrap=isinstance(part, str))


def report_error(error: Exception) -> None:
    if os.environ.get("PYCNN_TRACEBACK"):
        raise error
    note(f"Error: {' '.join(str(error).splitlines()) or type(error).__name__}")


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _strict(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
