"""The CUDA back end with the simulator's memory and launcher in place of a GPU's."""

import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from random import Random
from typing import Any

import numpy as np

from pycnn import sim
from pycnn.backends.cuda.arch import Arch
from pycnn.backends.cuda.binding import Binding
from pycnn.backends.cuda.branches import predecessors
from pycnn.backends.cuda.device import BoundCall, CudaDevice, LoadedPlan, MemoryUse, Scratch
from pycnn.backends.cuda.launch import Launch, Plan
from pycnn.backends.cuda.tensor_map import TensorMap
from pycnn.backends.device import Slots
from pycnn.dtypes import Array


@dataclass
class Activity:
    """What a device was asked to do."""

    traffic: bool  # whether each kernel's counts include sectors and bank conflicts
    kernels: list[tuple[Launch, sim.Counts]] = field(default_factory=list)
    allocations: int = 0
    host_copies: int = 0
    synchronisations: int = 0

    @property
    def launches(self) -> int:
        return len(self.kernels)


def _encode(tensor_map: TensorMap, address: int) -> bytes:
    return sim.TensorMap(address, *tensor_map[1:]).encode().tobytes()


class SimulatedLauncher:
    name = "simulator"
    readdresses, overlaps = True, False

    def __init__(self) -> None:
        self.observers: list[Activity] = []

    def load(self, bindings: Sequence[Binding]) -> LoadedPlan:
        def loaded(addresses: Sequence[int], stream: int) -> None:
            try:
                for binding in bindings:
                    self._launch(binding, addresses)
            finally:
                left_set = _clear(addresses[-1])  # even after a fault, so that later work is sound
            if left_set:
                kernels = ", ".join(binding.launch.kernel for binding in bindings)
                raise sim.Fault(f"{kernels} left a ticket counter above zero.")

        return loaded

    def _launch(self, binding: Binding, addresses: Sequence[int]) -> None:
        counts = sim.launch(
            binding.compiled.ptx,
            binding.compiled.entry,
            binding.grid,
            binding.block,
            binding.arguments(addresses, _encode),
            binding.launch.shared,
            count_traffic=any(activity.traffic for activity in self.observers),
        )
        for activity in self.observers:
            activity.kernels.append((binding.launch, counts))


def _clear(address: int) -> bool:
    """Zeroes the allocation at an address, and says whether that changed it."""
    memory = sim.Allocation.at(address)
    assert memory is not None
    if changed := bool(memory.read().any()):
        memory.write(np.zeros(memory.nbytes, np.uint8))
    return changed


class SimulatedGpu(CudaDevice):
    needs_cubins = False

    def __init__(self, arch: Arch) -> None:
        launcher = SimulatedLauncher()
        self._observers = launcher.observers
        self._in_use = self._peak = 0
        super().__init__(f"sim:{arch.name}", arch, launcher, candidates=1)

    @contextmanager
    def counting(self, traffic: bool = True) -> Iterator[Activity]:
        """Counts all that the device does inside the `with` block."""
        self._observers.append(Activity(traffic))
        try:
            yield self._observers[-1]
        finally:
            self._observers.pop()

    def allocate(self, nbytes: int) -> sim.Allocation:
        memory = sim.Allocation(nbytes)
        self._account(nbytes)
        weakref.finalize(memory.storage, self._account, -nbytes)
        for activity in self._observers:
            activity.allocations += 1
        return memory

    def write(self, memory: Any, array: Array) -> None:
        for activity in self._observers:
            activity.host_copies += 1
        memory.write(array)

    def fetch(self, memory: Any) -> Array:
        for activity in self._observers:
            activity.host_copies += 1
            activity.synchronisations += 1
        return memory.read()

    def synchronize(self) -> None:
        for activity in self._observers:
            activity.synchronisations += 1
        super().synchronize()

    def memory_use(self) -> MemoryUse:
        return MemoryUse(self._in_use, self._peak)

    def trusts_wgmma(self) -> bool:
        return True

    def describe(self) -> dict[str, Any]:
        return {"name": f"simulated {self.arch.name}"} | super().describe()

    def _account(self, nbytes: int) -> None:
        self._in_use += nbytes
        self._peak = max(self._peak, self._in_use)

    def _start(self, loaded: LoadedPlan, addresses: Sequence[int]) -> None:
        loaded(addresses, 0)

    def _scratch(self, plans: Sequence[Plan]) -> Scratch:
        """Each buffer stands alone, so that an overrun or a read before a write is caught."""
        return lambda: [[self.allocate(each.nbytes) for each in plan.scratch] for plan in plans]

    def _position(self, memory: Any) -> int:
        return (id(memory.storage) << 64) + memory.start  # as each slice has an address of its own

    def _record(
        self, bound: Sequence[BoundCall], movable: Sequence[Slots], raced: bool
    ) -> Callable[..., None]:
        """Each replay takes another of the orders that its branches allow."""
        before, rng = predecessors([call.place for call in bound]), Random(0)

        def replay(*moved: Any) -> None:
            for slots, memory in zip(movable, moved, strict=True):
                for call, operand in slots:
                    bound[call].addresses[operand] = memory.address
            for at in random_order(before, rng):
                self._start(bound[at].loaded, bound[at].addresses)

        return replay


def random_order(before: Sequence[Collection[int]], rng: Random) -> Iterator[int]:
    """Each number after those `before` it. Any may be put off for as long as the order allows."""
    rank = [rng.random() for _ in before]
    sorter = TopologicalSorter(dict(enumerate(before)))
    sorter.prepare()
    ready: set[int] = set()
    while ready := ready.union(sorter.get_ready()):
        yield (first := min(ready, key=rank.__getitem__))
        ready.remove(first)
        sorter.done(first)
