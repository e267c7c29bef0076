"""Device memory with a version, and `run`, through which all work on it goes."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache, partial
from operator import attrgetter
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary, ref

import numpy as np

from pycnn.backends import Device, Memory
from pycnn.core.context import context
from pycnn.core.recorder import eagerly, interrupt_recording
from pycnn.dtypes import Array, DType, uint8
from pycnn.problems import Map, Problem, Shape, View

if TYPE_CHECKING:
    from pycnn.core.precision import WeightCopy
    from pycnn.core.sharing import Mirror
    from pycnn.core.tape import Saved
    from pycnn.core.views import WriteBack

# Problems are cached by the arguments that they were built from; this many of each kind.
CACHED = 2048
_MEMORY = attrgetter("memory")


class Storage:
    __slots__ = (
        "__weakref__",
        "data_writes",
        "device",
        "memory",
        "mirrors",
        "read_only",
        "releases",
        "saved",
        "sharers",
        "version",
        "weight_copy",
        "write_back",
    )

    def __init__(self, device: Device, memory: Memory, read_only: str = "") -> None:
        self.device = device
        self.memory = memory
        self.read_only = read_only  # if it must not be written, the reason
        self.version = 0  # rises whenever the values may have changed
        self.sharers = 0  # how many outsiders, such as NumPy arrays, can write it unseen
        # The part of `version` that autograd ignores: sharers leaving, and writes through `.data`.
        self.releases = 0
        self.data_writes = 0  # the latter alone
        self.saved: ref[Saved] | None = None  # alive while a gradient needs these values
        self.weight_copy: WeightCopy | None = None
        self.write_back: WriteBack | None = None  # of the dense copy of a view
        self.mirrors: WeakValueDictionary[object, Mirror] | None = None

    @property
    def is_shared(self) -> bool:
        return self.sharers > 0

    def share(self) -> Memory:
        """The memory, for one more outsider."""
        memory = self.pinned()
        if self.saved and (saved := self.saved()):
            with eagerly():
                saved.snapshot = self.clone(memory.nbytes)
            self.saved = None
        self.sharers += 1
        return memory

    def clone(self, nbytes: int) -> Storage:
        return run(copying(nbytes, uint8, uint8), self.device, self)[0]

    def release(self) -> None:
        """A sharer has gone. It may have written, so copies of the values are out of date."""
        self.version += 1
        self.releases += 1
        self.sharers -= 1

    def pinned(self) -> Memory:
        """The memory, for those who keep its address: from now on it stays where it is."""
        return self.memory

    def require_writable(self) -> None:
        if self.read_only:
            raise RuntimeError(f"This tensor cannot be changed in place. {self.read_only}")

    def written(self) -> None:
        self.version += 1
        if self.write_back is not None:
            self.write_back(self)
        if self.mirrors:
            refresh_mirrors([self])

    def read(self, shape: Shape, dtype: DType) -> Array:
        interrupt_recording("reading a tensor's value on the host")
        return self.device.read(self.memory, shape, dtype)

    def write(self, array: Array) -> None:
        interrupt_recording("copying data from the host")
        self.require_writable()
        self.device.write(self.memory, array)
        self.written()


def refresh_mirrors(changed: Iterable[Storage]) -> None:
    for storage in changed:
        if storage.mirrors:
            for mirror in list(storage.mirrors.values()):
                mirror.refresh()


def allocate(device: Device, nbytes: int) -> Storage:
    if (recorder := context.recorder) is not None:
        return recorder.allocate(device, nbytes)
    return Storage(device, device.allocate(nbytes))


def run(problem: Problem, device: Device, *given: Storage) -> list[Storage]:
    """Solves a problem on its operands, in order. Makes and returns the outputs not given."""
    sizes, changed = _effects(problem, len(given))
    for storage in given:
        if storage.device is not device:
            raise ValueError(
                f"{getattr(problem, 'op', type(problem).__name__)}: the tensors are on different "
                f"devices, {device} and {storage.device}. Move them to one with .to(device)."
            )
    for position in changed:
        if given[position].read_only:
            given[position].require_writable()
    if (recorder := context.recorder) is None:
        made = []  # every eager op comes this way, and a comprehension would cost a call
        for nbytes in sizes:
            made.append(Storage(device, device.allocate(nbytes)))
        device.run(problem, *map(_MEMORY, given), *map(_MEMORY, made))
    else:
        made = list(map(partial(recorder.allocate, device), sizes))
        recorder.add(problem, device, (*given, *made))
    for position in changed:
        given[position].written()
    return made


@lru_cache(4 * CACHED)
def _effects(problem: Problem, given: int) -> tuple[list[int], list[int]]:
    """The sizes of the operands still to be made, and which of the given ones will change."""
    operands = problem.operands
    changed = [position for position in range(given) if operands[position].access != "read"]
    return [operand.nbytes for operand in operands[given:]], changed


def run_checked(problem: Problem, device: Device, *given: Storage) -> list[Storage]:
    """Runs a problem that can meet a bad index, given the inputs before its `fault` operand."""
    made = run(problem, device, *given, _fault(device))
    if context.recorder is None:
        raise_early(device)
    return made


def raise_early(device: Device) -> None:
    """Raises a fault at once where that costs nothing. A GPU raises it at the next read."""
    if device.type == "cpu" and any(device.fault.data):  # type: ignore[attr-defined]
        device.raise_faults()


def _fault(device: Device) -> Storage:
    return Storage(device, device.fault)


@lru_cache(CACHED)
def constant(value: float, size: int, dtype: DType, device: Device) -> Storage:
    """Equal elements, made once for all who ask."""
    return Storage(device, device.upload(np.full(size, value, dtype)), "It is a constant.")


@lru_cache(CACHED)
def copying(size: int, source: DType, target: DType) -> Map:
    return Map.dense("copy", size, source, target)


@lru_cache(CACHED)
def filling(size: int, dtype: DType, value: float) -> Map:
    exact = value if float(value) != value else float(value)
    return Map("copy", (size,), (exact,), View(dtype, size, (1,)))
