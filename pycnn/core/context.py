"""The modes of the current thread: gradients, precision, recording and tracing."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator
from functools import wraps
from inspect import isgeneratorfunction
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from pycnn.core.primitives.base import Tracer
    from pycnn.core.recorder import Recorder


class _Context(threading.local):
    grad_enabled: bool | None = True  # None in inference mode, which enable_grad cannot undo
    precision = "float32", "float32"  # on the CPU, and on GPUs
    exact = False  # set on the class, for all threads
    recorder: Recorder | None = None
    tracer: Tracer | None = None
    applied_function = False  # whether a user's Function has run since this was last reset


context = _Context()


class setting:
    """A context, or a decorator of functions and generators, that sets one mode."""

    def __init__(self, name: str, value: Any) -> None:
        self._name, self._value = name, value
        self._previous: list[Any] = []

    def __enter__(self) -> None:
        self._previous.append(getattr(context, self._name))
        setattr(context, self._name, self.entered())

    def entered(self) -> Any:
        """The mode's new value, which may depend on the present one."""
        return self._value

    def _afresh(self) -> Self:
        """A twin for one call, as several threads may be in the same function."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _previous=[])
        return twin

    def __exit__(self, *error: object) -> None:
        setattr(context, self._name, self._previous.pop())

    def __call__(self, function: Callable[..., Any]) -> Any:
        def called(*args: Any, **options: Any) -> Any:
            with self._afresh():
                return function(*args, **options)

        def iterated(*args: Any, **options: Any) -> Generator[Any, Any, Any]:
            """The mode holds while the generator runs, and not while it is paused."""
            generator = function(*args, **options)
            resume, argument = generator.send, None
            while True:
                try:
                    with self._afresh():
                        item = resume(argument)
                except StopIteration as end:
                    return end.value
                try:
                    resume, argument = generator.send, (yield item)
                except BaseException as error:
                    resume, argument = generator.throw, error

        return wraps(function)(iterated if isgeneratorfunction(function) else called)


class _gradients(setting):
    def __init__(self, enabled: bool) -> None:
        super().__init__("grad_enabled", enabled)

    def entered(self) -> Any:
        return None if context.grad_enabled is None else self._value


def no_grad(function: Callable[..., Any] | None = None) -> Any:
    """A context, or a decorator, within which no gradients are tracked."""
    mode = _gradients(False)
    return mode if function is None else mode(function)


def inference_mode(mode: bool | Callable[..., Any] = True) -> Any:
    return (
        inference_mode()(mode)
        if callable(mode)
        else setting("grad_enabled", None if mode else True)
    )


def enable_grad(function: Callable[..., Any] | None = None) -> Any:
    """A context, or a decorator, that undoes `no_grad`."""
    mode = _gradients(True)
    return mode if function is None else mode(function)


class set_grad_enabled:
    """Takes effect at once. As a context or a decorator, it also puts the earlier mode back."""

    def __init__(self, mode: bool) -> None:
        self._mode, self._previous = _gradients(bool(mode)), context.grad_enabled
        self.__enter__()

    def __enter__(self) -> None:
        context.grad_enabled = self._mode.entered()

    def __exit__(self, *error: object) -> None:
        context.grad_enabled = self._previous

    def __call__(self, function: Callable[..., Any]) -> Any:
        context.grad_enabled = self._previous
        return self._mode(function)


def is_grad_enabled() -> bool:
    return bool(context.grad_enabled)
