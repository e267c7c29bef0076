"""What the tensor layer sees of `pycnn.compile` while it records a function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from pycnn.core.context import context, setting

if TYPE_CHECKING:
    from pycnn.backends import Device
    from pycnn.core.precision import WeightCopy
    from pycnn.core.storage import Storage
    from pycnn.core.tensor import Tensor
    from pycnn.problems import Problem


class Recorder(Protocol):
    """What `pycnn.compile` puts in place of the device while it records a function."""

    # Host work for each later replay to repeat. The recording itself does it as usual.
    before: list[Callable[[], object]]
    after: list[Callable[[], object]]
    # The master copy of each 16-bit weight that must be current when a replay starts.
    weight_copies: dict[WeightCopy, Storage]
    # Dense copies of views, which last as long as the recording.
    dense_copies: dict[Any, Storage]

    def allocate(self, device: Device, nbytes: int) -> Storage:
        """A fake storage, which gets memory once the work that fills it is done."""

    def add(self, problem: Problem, device: Device, storages: Sequence[Storage]) -> None:
        """Notes a problem, with a storage for each of its operands."""

    def has_written(self, storage: Storage) -> bool:
        """Whether the storage's value depends on the work noted so far."""

    def interrupt(self, action: str) -> None:
        """Does the work noted so far, ahead of an action that a replay could not repeat."""

    def require(self, condition: Callable[[], bool]) -> None:
        """Lets replays go on only while the condition holds."""

    def get_grad(self, leaf: Tensor) -> Tensor | None: ...

    def set_grad(self, leaf: Tensor, grad: Tensor | None) -> None: ...


def eagerly() -> Any:
    """A context whose work is done once and at once, even while a function is being recorded."""
    return setting("recorder", None)


def interrupt_recording(action: str) -> None:
    """Comes before any action on the host that needs real values or has an effect of its own."""
    if context.recorder is not None:
        context.recorder.interrupt(action)
