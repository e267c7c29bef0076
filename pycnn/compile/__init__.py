"""`pycnn.compile`: record a function's problems, fuse them, and replay them as one unit."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, overload

if TYPE_CHECKING:
    from pycnn.compile.function import Compiled
    from pycnn.nn import Module

M = TypeVar("M", bound="Module")


@overload
def compile(function: M) -> M: ...  # type: ignore[overload-overlap]
@overload
def compile(function: Callable[..., Any]) -> Compiled: ...


def compile(function: Callable[..., Any]) -> Any:
    """The same function or module, with the same results and side effects, but fused."""
    # Here, to keep `import pycnn` quick.
    from pycnn.compile.function import Compiled
    from pycnn.compile.module import compile_module
    from pycnn.nn import Module

    if not callable(function):
        raise TypeError(f"pycnn.compile takes a function or a module, not {function!r}.")
    return compile_module(function) if isinstance(function, Module) else Compiled(function)
