"""The modes of the current thread: gradients, precision, and the recording of a function."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from pycnn.backends import Device
    from pycnn.core.precision import WeightCopy
    from pycnn.core.storage import Storage
    from pycnn.core.tensor import Tensor
    from pycnn.problems import Problem


class NotRecordable(RuntimeError):
    """A compiled function did something that a replay could not repeat."""


class Recorder(Protocol):
    """What `pycnn.compile` puts in place of the device while it records a function."""

    # Host work for each later replay to repeat. The recording itself does it as usual.
    before: list[Callable[[], object]]
    after: list[Callable[[], object]]
    # The master copy of each 16-bit weight that must be current when a replay starts.
    weight_copies: dict[WeightCopy, Storage]

    def allocate(self, device: Device, nbytes: int) -> Storage:
        """A stand-in for memory."""

    def add(self, problem: Problem, device: Device, storages: Sequence[Storage]) -> None:
        """Notes a problem, with a storage for each of its operands."""

    def note(self, name: str, result: Tensor, inputs: Sequence[Any], details: Any) -> None:
        """Notes the op, as users know it, that the latest problems carried out."""

    def has_written(self, storage: Storage) -> bool:
        """Whether the storage's value depends on the work noted so far."""

    def watch(self, *things: object) -> None:
        """Lets replays go on only while these tensors, modules or containers stay as they are."""

    def alias(self, original: Tensor, alias: Tensor) -> None:
        """Notes a tensor that the function made on the storage of another."""

    def require(self, condition: Callable[[], bool]) -> None:
        """Lets replays go on only while the condition holds."""

    def get_grad(self, leaf: Tensor) -> Tensor | None: ...

    def set_grad(self, leaf: Tensor, grad: Tensor | None) -> None: ...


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


def eagerly() -> Any:
    """A context whose work is done once and at once, even while a function is being recorded."""
    return setting("recorder", None)


def refuse_recording(action: str) -> None:
    if context.recorder is not None:
        raise NotRecordable(
            f"pycnn.compile cannot record {action}, because a replay runs no Python. "
            "Do it outside the compiled function: pass tensors in, and return tensors."
        )
