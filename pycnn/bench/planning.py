"""What a compiled training step would launch and move, counted from its plans alone."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import pycnn
from pycnn.backends import Call, default_device, get_device
from pycnn.backends.cuda.branches import Place, predecessors
from pycnn.backends.cuda.gpu import GpuMemory
from pycnn.backends.cuda.launch import Launch, Plan
from pycnn.backends.cuda.simulated import SimulatedGpu
from pycnn.backends.device import Slots
from pycnn.backends.plan import Pointer
from pycnn.bench import workloads
from pycnn.bench.implementations.with_pycnn import Library
from pycnn.bench.nets import TrainingStep
from pycnn.bench.results import Row
from pycnn.dtypes import Array, float32, int64
from pycnn.problems import Problem

# The first two calls are traced, and the third is a replay like all later ones.
_CALLS = 3
_ADDRESSES = itertools.count(0, 2**48)


class Planned(NamedTuple):
    problem: Problem
    launch: Launch
    bytes: int  # of each buffer that it points to, and twice if it updates an operand


class DryRun(SimulatedGpu):
    """Plans as the simulator does, but compiles, stores and runs nothing."""

    planned: list[Planned]
    longest_chain: int

    def start_count(self) -> None:
        self.planned, self.longest_chain = [], 0

    def allocate(self, nbytes: int) -> Any:
        return GpuMemory(None, next(_ADDRESSES), nbytes)

    def write(self, memory: Any, array: Array) -> None:
        pass

    def fetch(self, memory: Any) -> Array:
        return np.zeros(memory.nbytes, np.uint8)

    def prepare(self, problem: Problem, plan: Plan) -> Callable[..., None]:
        planned = list(_launches(problem, plan))
        return lambda *buffers: self._count(planned, len(planned))

    def compile(self, plans: Iterable[Plan]) -> None:
        pass

    def planned_sequence(
        self,
        calls: Sequence[Call],
        plans: dict[Problem, Plan],
        places: Sequence[Place] = (),
        movable: Sequence[Slots] = (),
    ) -> Callable[..., None]:
        planned: list[Planned] = []
        chains: list[int] = []  # the longest that ends in each call
        order = predecessors(places or [Place()] * len(calls))
        for (problem, _), before in zip(calls, order, strict=True):
            planned += (own := list(_launches(problem, plans[problem])))
            chains.append(len(own) + max((chains[at] for at in before), default=0))
        return lambda *moved: self._count(planned, max(chains, default=0))

    def _position(self, memory: Any) -> int:
        return memory.address

    def _count(self, planned: list[Planned], chain: int) -> None:
        self.planned += planned
        self.longest_chain += chain


def _launches(problem: Problem, plan: Plan) -> Iterator[Planned]:
    sizes = {each.name: each.nbytes for each in plan.scratch}
    sizes |= {each.name: each.nbytes * (1 + (each.access == "update")) for each in problem.operands}
    for launch in plan.launches:
        if all(launch.grid):
            yield Planned(
                problem, launch, sum(sizes.get(name, 0) for name in {*_names(launch.args)})
            )


def _names(argument: Any) -> Iterator[str]:
    if isinstance(argument, Pointer):
        yield argument.name
    elif isinstance(argument, tuple):
        for member in argument:
            yield from _names(member)


def dry_run(case: TrainingStep) -> DryRun:
    """A device that has counted one replay of the step, with the copies around it."""
    simulator: Any = get_device(case.setup.device)
    device: Any = DryRun(simulator.arch)
    device.start_count()
    n, *image = case.net.batch_shape
    n = case.batch_size or n
    batch = {"x": np.zeros((n, *image), float32), "labels": np.zeros(n, int64)}
    with default_device(device):
        library = Library(case.setup._replace(device=device), "compiled")
        step = workloads.training_step(library, case.net.build(pycnn.nn), batch)
        for _ in range(_CALLS):
            device.start_count()
            step()
    return device


def count(case: TrainingStep) -> Row:
    device = dry_run(case)
    return {
        "name": case.name,
        "launches": len(device.planned),
        "longest_chain": device.longest_chain,
        "bytes": sum(each.bytes for each in device.planned),
    }
