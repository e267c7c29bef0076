"""`pycnn.compile`: record a function's problems once, fuse them, and replay them as one unit."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pycnn.compile.function import Compiled


def compile(function: Callable[..., Any]) -> Compiled:
    """The same function or module, recorded once for each kind of call, then fused and replayed."""
    from pycnn.compile.function import Compiled  # here, to keep `import pycnn` quick

    if not callable(function):
        raise TypeError(f"pycnn.compile takes a function or a module, not {function!r}.")
    return Compiled(function)
