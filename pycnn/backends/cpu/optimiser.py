"""Plans for Update."""

from dataclasses import replace
from typing import NamedTuple

from pycnn.backends.cpu.planner import conversion, in_parts, planner
from pycnn.backends.cpu.target import Plan, Target
from pycnn.backends.plan import Pointer, pointer_to
from pycnn.dtypes import bfloat16
from pycnn.problems import Part, Update
from pycnn.problems.optimiser import MOMENTS


class Parameter(NamedTuple):
    size: int
    grad: Pointer
    values: Pointer
    steps: Pointer
    m: Pointer | None = None
    v: Pointer | None = None
    copy: Pointer | None = None


@planner(Update)
def plan_update(problem: Update, target: Target) -> Plan:
    if problem.copied and problem.weight_copy != bfloat16:
        plain = Part(replace(problem, weight_copy=None, copied=()), {})
        copies = (
            conversion(problem.operand(f"param{i}"), problem.operand(f"weight_copy{i}"))
            for i in problem.copied
        )
        return in_parts(problem, target, (plain, *copies))

    names = ("grad", "param", "steps", *MOMENTS[problem.rule])
    skip = pointer_to(problem, "guard"), pointer_to(problem, "fault")
    parameters = tuple(
        Parameter(size, *(Pointer(f"{name}{i}") for name in names))._replace(
            copy=Pointer(f"weight_copy{i}") if i in problem.copied else None
        )
        for i, size in enumerate(problem.sizes)
    )
    plan = target.single(
        f"update_{problem.rule}",
        Pointer("settings"),
        *skip,
        parameters,
        work=3 * sum(problem.sizes),
    )
    counts = tuple(each.steps for each in parameters)
    return Plan(plan.name, (*plan.launches, target.launch("count_steps", *skip, counts)))
