"""Device memory with a version, and `run`, through which all work on it goes."""

from __future__ import annotations

from functools import lru_cache, partial
from operator import attrgetter
from typing import TYPE_CHECKING
from weakref import ref

import numpy as np

from pycnn.backends import Device, Memory
from pycnn.core.context import context
from pycnn.core.recorder import refuse_recording
from pycnn.dtypes import Array, DType
from pycnn.problems import Map, Problem, Shape, View

if TYPE_CHECKING:
    from pycnn.core.precision import WeightCopy

# Problems are cached by the arguments that they were built from; this many of each kind.
CACHED = 2048
_MEMORY = attrgetter("memory")


class Storage:
    __slots__ = ("__weakref__", "device", "is_shared", "memory", "origin", "version", "weight_copy")

    def __init__(self, device: Device, memory: Memory) -> None:
        self.device = device
        self.memory = memory
        self.version = 0  # counts the writes since the first
        self.weight_copy: WeightCopy | None = None
        self.origin: ref[Storage] | None = None  # of a copy where PyTorch would give a view
        self.is_shared = False  # other code can write it without the version changing

    @property
    def is_excerpt(self) -> bool:
        """Whether a change to this would, in PyTorch, show in another tensor that still exists."""
        return self.origin is not None and self.origin() is not None

    def taken_from(self, source: Storage) -> None:
        self.origin = source.origin if source.is_excerpt else ref(source)

    def pinned(self) -> Memory:
        """The memory, for those who keep its address: from now on it stays where it is."""
        return self.memory

    def read(self, shape: Shape, dtype: DType) -> Array:
        refuse_recording("reading a tensor's value on the host")
        return self.device.read(self.memory, shape, dtype)

    def write(self, array: Array) -> None:
        refuse_recording("copying data from the host")
        self.device.write(self.memory, array)
        self.version += 1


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
    if (recorder := context.recorder) is None:
        made = []  # every eager op comes this way, and a comprehension would cost a call
        for nbytes in sizes:
            made.append(Storage(device, device.allocate(nbytes)))
        device.run(problem, *map(_MEMORY, given), *map(_MEMORY, made))
    else:
        made = list(map(partial(recorder.allocate, device), sizes))
        recorder.add(problem, device, (*given, *made))
    for position in changed:
        given[position].version += 1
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
    if device.type == "cpu":
        device.raise_faults()


def _fault(device: Device) -> Storage:
    return Storage(device, device.fault)


@lru_cache(CACHED)
def constant(value: float, size: int, dtype: DType, device: Device) -> Storage:
    """Equal elements that are shared, and so must never be written."""
    return Storage(device, device.upload(np.full(size, value, dtype)))


@lru_cache(CACHED)
def copying(size: int, source: DType, target: DType) -> Map:
    return Map.dense("copy", size, source, target)


@lru_cache(CACHED)
def filling(size: int, dtype: DType, value: float) -> Map:
    return Map("copy", (size,), (float(value),), View(dtype, size, (1,)))
