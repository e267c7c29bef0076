"""What all commands share: --device, --json, and how results, notes and errors are printed."""

import json
import math
import os
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pycnn.terminal import console, note

if TYPE_CHECKING:
    from rich.console import RenderableType

DeviceOption = Annotated[
    str | None,
    typer.Option(
        "--device", help="cpu, cuda, cuda:N or sim.", show_default="CUDA if it works, else cpu"
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]

# What the library raises for bad input, a missing part or a failed run. The rest are its own bugs.
MISTAKES = (ValueError, OSError, RuntimeError, ImportError, MemoryError, FloatingPointError)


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
