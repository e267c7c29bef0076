"""The modes of the current thread: gradients, precision, and the recording of a function."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pycnn.core.recorder import Recorder


class _Context(threading.local):
    grad_enabled = True
    precision = "float32"
    recorder: Recorder | None = None


context = _Context()


@contextmanager
def setting(name: str, value: Any) -> Iterator[None]:
    previous = getattr(context, name)
    setattr(context, name, value)
    try:
        yield
    finally:
        setattr(context, name, previous)


def no_grad(function: Callable[..., Any] | None = None) -> Any:
    """A context, or a decorator, within which no gradients are tracked."""
    mode = setting("grad_enabled", False)
    return mode if function is None else mode(function)


def inference_mode(mode: bool | Callable[..., Any] = True) -> Any:
    return no_grad(mode) if callable(mode) else setting("grad_enabled", not mode)


def enable_grad() -> Any:
    """A context, or a decorator, that undoes `no_grad`."""
    return setting("grad_enabled", True)


class set_grad_enabled:
    """Takes effect at once. As a context, it also puts the earlier mode back."""

    def __init__(self, mode: bool) -> None:
        self._previous, context.grad_enabled = context.grad_enabled, bool(mode)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        context.grad_enabled = self._previous


def is_grad_enabled() -> bool:
    return context.grad_enabled
