"""Plans for Take and Scatter."""

from typing import NamedTuple

from pycnn.backends.cpu.planner import planner
from pycnn.backends.cpu.target import Plan, Target
from pycnn.backends.plan import Pointer, ceil_div
from pycnn.problems import Scatter, Take


class Indexing(NamedTuple):
    indices: Pointer
    fault: Pointer
    images: int
    channels: int
    size: int
    count: int  # type: ignore[assignment]
    lowest: int
    shared: bool


@planner(Scatter, Take)
def plan_indexing(problem: Scatter | Take, target: Target) -> Plan:
    x, indices, fault, y = map(Pointer, ("x", "indices", "fault", "y"))
    extent = problem.n, problem.c, problem.size, problem.count
    by = Indexing(indices, fault, *extent, problem.lowest, problem.shared)
    moved = problem.n * problem.count * problem.c
    if isinstance(problem, Take):
        return target.single("take", x, y, by, work=2 * moved)
    work = 2 * moved + (0 if problem.in_place else problem.operand("y").size)
    pieces = ceil_div(target.threads_for(work), problem.n)
    kernel = "scatter_add" if problem.accumulate else "scatter"
    return target.single(kernel, x, y, by, pieces, problem.in_place, work=work)
