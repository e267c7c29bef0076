"""Cuts a plan in two: the launches that depend on fixed weights alone, and the rest."""

from collections.abc import Collection, Iterator
from typing import Any

from pycnn.backends.cpu.planner import plan_for, planner
from pycnn.backends.cpu.program import accesses
from pycnn.backends.cpu.target import Plan, Target
from pycnn.problems import Operand, Problem
from pycnn.problems.base import problem


@problem
class Planned(Problem):
    """Some launches of a plan, as a problem of their own."""

    plan: Plan
    buffers: tuple[Operand, ...]
    original: Problem | None = None  # whose results they give, if they give any

    def declare(self) -> Iterator[Operand]:
        return iter(self.buffers)


@planner(Planned)
def _its_plan(planned: Planned, target: Target) -> Plan:
    return planned.plan


def split(whole: Problem, fixed: Collection[str], target: Target) -> tuple[Planned, Planned] | None:
    """The work on those operands alone, and the work on its outputs; None if there is no first."""
    plan = plan_for(whole, target._replace(fixed_weights=True))
    uses = [accesses(launch, plan.buffers(whole)) for launch in plan.launches]
    early = _independent(uses, set(fixed), {each.name for each in plan.scratch})
    if not early:
        return None
    late = [at for at in range(len(uses)) if at not in early]
    before, after = ({name for at in part for name in uses[at]} for part in (early, late))

    def among(buffers: Any, names: set[str], access: Any) -> tuple[Operand, ...]:
        return tuple(each._replace(access=access) for each in buffers if each.name in names)

    def part(places: list[int], scratch: set[str]) -> Plan:
        launches = tuple(plan.launches[at] for at in places)
        return Plan(plan.name, launches, among(plan.scratch, scratch, "update"))

    kept = before & after
    sources = among(whole.operands, before, "read")
    return (
        Planned(part(early, before - after), sources + among(plan.scratch, kept, "write")),
        Planned(
            part(late, after - before), whole.operands + among(plan.scratch, kept, "read"), whole
        ),
    )


def _independent(uses: list[dict[str, bool]], fixed: set[str], scratch: set[str]) -> list[int]:
    """The launches that may run once, ahead of all others, given what each reads and writes."""
    early = {at for at, use in enumerate(uses) if use.keys() <= fixed | scratch}

    def depends(at: int, other: int) -> bool:
        """Whether the other writes what this one uses, or first reads what this one writes."""
        both = uses[at].keys() & uses[other].keys()
        return any(uses[other][name] or (other < at and uses[at][name]) for name in both)

    while True:
        late = set(range(len(uses))) - early
        if not (bound := {at for at in early if any(depends(at, other) for other in late)}):
            return sorted(early)
        early -= bound
