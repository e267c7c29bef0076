"""What a compiled training step would launch and move, counted from its plans alone."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

import pycnn
from pycnn.backends import Call, default_device, get_device
from pycnn.backends.cuda.launch import Launch, Plan
from pycnn.backends.cuda.simulated import SimulatedGpu
from pycnn.backends.plan import Pointer
from pycnn.bench import workloads
from pycnn.bench.implementations.with_pycnn import Library
from pycnn.bench.nets import TrainingStep
from pycnn.bench.results import Row
from pycnn.dtypes import Array, float32, int64
from pycnn.problems import Problem

# The first two calls are traced, and the third is a replay like all later ones.
_CALLS = 3


class Planned(NamedTuple):
    problem: Problem
    launch: Launch
    bytes: int  # of each buffer that it points to, and twice if it updates an operand


class _NoMemory:
    def __init__(self, nbytes: int) -> None:
        self.nbytes, self.address = nbytes, 0

    def __getitem__(self, span: slice, /) -> Self:
        return type(self)(len(range(self.nbytes)[span]))


class DryRun(SimulatedGpu):
    """Plans as the simulator does, but compiles, stores and runs nothing."""

    planned: list[Planned]
    longest_chain: int

    def start_count(self) -> None:
        self.planned, self.longest_chain = [], 0

    def allocate(self, nbytes: int) -> Any:
        return _NoMemory(nbytes)

    def write(self, memory: Any, array: Array) -> None:
        pass

    def fetch(self, memory: Any) -> Array:
        return np.zeros(memory.nbytes, np.uint8)

    def prepare(self, problem: Problem, plan: Plan) -> Callable[..., None]:
        planned = list(_launches(problem, plan))
        return lambda *buffers: self._count(planned, len(planned))

    def sequence(self, calls: Sequence[Call]) -> Callable[[], None]:
        problems = [call.problem for call in calls]
        planned = [each for problem in problems for each in _launches(problem, self.plan(problem))]
        return lambda: self._count(planned, len(planned))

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
