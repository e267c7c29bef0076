"""A plan, with what the planner needs to rank it."""

from collections.abc import Sequence
from typing import NamedTuple

from pycnn.backends.cuda import ops
from pycnn.backends.cuda.arch import Arch
from pycnn.backends.cuda.conv import cost
from pycnn.backends.cuda.conv.fold import APART, Forest
from pycnn.backends.cuda.conv.sweep import Sweep
from pycnn.backends.cuda.launch import TICKET_COUNTERS, Launch, Plan
from pycnn.backends.plan import composed
from pycnn.problems import Operand, Part, Problem, Reduce


class Offer(NamedTuple):
    plan: Plan
    tickets: int
    cycles: float  # the cost model's estimate

    def fits(self, arch: Arch) -> bool:
        return self.tickets <= TICKET_COUNTERS.size and self.plan.workspace <= arch.max_workspace

    def among(self, sweep: Sweep, parts: Sequence[Part], own: Problem) -> "Offer":
        """For the sweep's problem, of whose parts this offer solves `own`."""
        arch = sweep.arch
        whole = composed(
            sweep.problem, lambda part: self.plan if part == own else ops.plan(part, arch), parts
        )
        traffic = [part.problem.traffic for part in parts if part.problem != own]
        cycles = self.cycles + sum(cost.streaming(nbytes, arch) for nbytes in traffic)
        return Offer(Plan(self.plan.name, whole.launches, whole.scratch), self.tickets, cycles)


def offer(
    sweep: Sweep,
    name: str,
    launches: Sequence[Launch],
    splits: Forest,
    statistics: Forest,
    cycles: float = 0,
    scratch: tuple[Operand, ...] = (),
) -> Offer:
    title = f"{name} split {splits.leaves}" if splits.leaves > 1 else name
    scratch += splits.scratch("splits") + statistics.scratch("statistics")
    if splits.fan_in == APART:
        copies = {result.name: f"{result.name}_copies" for result in sweep.problem.outputs}
        sums = composed(
            sweep.problem,
            lambda part: ops.plan(part, sweep.arch),
            (
                Part(
                    Reduce(1, splits.leaves, result.size, result.dtype, "sum"),
                    {"x": copies[result.name], "y": result.name},
                )
                for result in sweep.problem.outputs
            ),
        )
        launches = [*(launch.renamed(copies) for launch in launches), *sums.launches]
        title, scratch = f"{title} apart", scratch + sums.scratch
    return Offer(Plan(title, tuple(launches), scratch), splits.tickets + statistics.tickets, cycles)
