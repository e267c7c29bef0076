"""Weights that a program only reads, put in the order of the CPU's kernels just once."""

from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

from pycnn.backends.cpu import CpuDevice
from pycnn.backends.cpu.packing import Planned, split
from pycnn.compile.graph import Buffer, Graph
from pycnn.compile.guard import Guard
from pycnn.core.storage import Storage
from pycnn.problems import Conv, ConvDgrad, ConvWgrad


class Packed:
    """The results of a problem, worked out again only when one of its sources changes."""

    def __init__(self, problem: Planned, storages: list[Storage]) -> None:
        self.problem, self.storages, self.versions = problem, storages, [-1]
        self.device = device = storages[0].device
        self.results = [Storage(device, device.allocate(each.nbytes)) for each in problem.outputs]

    def refresh(self) -> None:
        versions = [storage.version for storage in self.storages]
        if versions != self.versions or any(storage.is_shared for storage in self.storages):
            self.device.run(self.problem, *(each.memory for each in self.storages + self.results))
            self.versions = versions


# Programs for several batch sizes share one copy, if they pack alike.
_made: WeakValueDictionary[object, Packed] = WeakValueDictionary()


class Packing:
    """Some buffers of a graph, and the buffers that they are worked out from."""

    def __init__(self, problem: Planned, sources: list[Buffer]) -> None:
        self.problem, self.sources = problem, sources
        self.results = {each.name: Buffer(each.nbytes, outside=True) for each in problem.outputs}

    def of(self, storages: Mapping[Buffer, Storage]) -> Packed:
        given = [storages[each] for each in self.sources]
        key = self.problem, *given
        self._latest = _made[key] = _made.get(key) or Packed(self.problem, given)
        return self._latest


def pack_weights(graph: Graph, device: CpuDevice) -> list[Packing]:
    """Weights that get a gradient are left alone, as they will have changed by the next call."""
    trained = {step.problem.shape for step in graph if isinstance(step.problem, ConvWgrad)}
    packings = []
    for step in graph:
        if not isinstance(step.problem, Conv | ConvDgrad) or step.problem.shape in trained:
            continue
        fixed = {name for name, each in step.buffers.items() if each.outside and not each.writers}
        fixed &= {"w", "bias"}
        if "w" in fixed and (parts := split(step.problem, fixed, device.target)):
            first, rest = parts
            packings.append(packing := Packing(first, [step[each.name] for each in first.inputs]))
            graph.replace(step, rest, step.buffers | packing.results)
    return packings


class DerivedWeights:
    """Folded and packed weights, each after those that it is made from, behind one quick test."""

    def __init__(self, weights: Sequence[Any]) -> None:
        self._weights = weights
        self._sources = {storage for each in weights for storage in each.storages}
        self._guard: Guard | None = None

    def refresh(self) -> None:
        if not self._weights or (self._guard and self._guard.holds()):
            return
        self._guard, guard = None, None
        if not any(storage.is_shared for storage in self._sources):
            guard = Guard()
            for storage in self._sources:
                guard.watch_slots(storage, Storage, "version", "sharers")
            guard.seal()  # first, so that no write from another thread goes unseen
        for each in self._weights:
            each.refresh()
        self._guard = guard
