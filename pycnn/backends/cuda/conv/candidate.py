"""A plan, with what the planner needs to rank it."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from pycnn.backends.cuda import ops
from pycnn.backends.cuda.arch import Arch
from pycnn.backends.cuda.conv import cost
from pycnn.backends.cuda.conv.geometry import ConvGeometry
from pycnn.backends.cuda.conv.reduction_tree import TWO_PASS, ReductionTrees
from pycnn.backends.cuda.launch import TICKET_COUNTERS, Launch, Plan
from pycnn.backends.plan import composed
from pycnn.problems import Operand, Part, Problem, Reduce


class Candidate(NamedTuple):
    plan: Plan
    tickets: int
    cycles: float  # the cost model's estimate

    @property
    def kind(self) -> str:
        """The plan's name without its sizes: the kernel, its arithmetic, and how it splits."""
        return re.sub(r" [\dx]+\b( warps( of)?)?", "", self.plan.name)

    def fits(self, arch: Arch) -> bool:
        return (
            self.tickets <= TICKET_COUNTERS.size
            and self.plan.workspace <= arch.max_workspace
            and all(launch.mma_terms <= cost.MAX_TERMS for launch in self.plan.launches)
        )

    def among(self, geometry: ConvGeometry, parts: Sequence[Part], own: Problem) -> "Candidate":
        """For the geometry's problem, of whose parts this candidate solves `own`."""
        arch = geometry.arch
        whole = composed(
            geometry.problem, lambda part: self.plan if part == own else ops.plan(part, arch), parts
        )
        traffic = [part.problem.traffic for part in parts if part.problem != own]
        cycles = self.cycles + sum(cost.streaming(nbytes, arch) for nbytes in traffic)
        return Candidate(Plan(self.plan.name, whole.launches, whole.scratch), self.tickets, cycles)


def make_candidate(
    geometry: ConvGeometry,
    name: str,
    launches: Sequence[Launch],
    splits: ReductionTrees,
    statistics: ReductionTrees,
    cycles: float = 0,
    scratch: tuple[Operand, ...] = (),
) -> Candidate:
    title = f"{name} split {splits.leaves}" if splits.leaves > 1 else name
    scratch += splits.scratch("splits") + statistics.scratch("statistics")
    if splits.fan_in == TWO_PASS:
        copies = {result.name: f"{result.name}_copies" for result in geometry.problem.outputs}
        sums = composed(
            geometry.problem,
            lambda part: ops.plan(part, geometry.arch),
            (
                Part(
                    Reduce(1, splits.leaves, result.size, result.dtype, "sum"),
                    {"x": copies[result.name], "y": result.name},
                )
                for result in geometry.problem.outputs
            ),
        )
        launches = [*(launch.renamed(copies) for launch in launches), *sums.launches]
        title, scratch = f"{title} two-pass", scratch + sums.scratch
    cycles = cost.over_floor(cycles, geometry)
    return Candidate(
        Plan(title, tuple(launches), scratch), splits.tickets + statistics.tickets, cycles
    )
