"""Plans for the problems that use a training run's state: its generator and its optimiser."""

from dataclasses import replace
from typing import NamedTuple

from pycnn.backends.cpu.planner import conversion, in_parts, planner
from pycnn.backends.cpu.target import Plan, Target
from pycnn.backends.plan import Pointer, pointer_to, pointers
from pycnn.problems import Draw, Dropout, GatherBatch, Part, Update
from pycnn.problems.optimiser import MOMENTS

# Sampling one pixel, in streamed elements.
_SAMPLE_COST = 8


class Parameter(NamedTuple):
    size: int
    grad: Pointer
    values: Pointer
    steps: Pointer
    m: Pointer | None = None
    v: Pointer | None = None


@planner(Draw)
def plan_draw(problem: Draw, target: Target) -> Plan:
    return target.single("draw", *pointers(problem))


@planner(Dropout)
def plan_dropout(problem: Dropout, target: Target) -> Plan:
    args = (*pointers(problem), problem.size, problem.threshold, problem.scale)
    return target.single("drop_out", *args, work=problem.size)


@planner(GatherBatch)
def plan_gather_batch(problem: GatherBatch, target: Target) -> Plan:
    args = (*pointers(problem), problem.count, problem.batch, problem.channels, problem.rule)
    args += (problem.distortion, problem.augment.recolours)
    work = problem.operand("x").size * _SAMPLE_COST
    return target.single(f"gather_batch_{problem.source}", *args, work=work)


@planner(Update)
def plan_update(problem: Update, target: Target) -> Plan:
    if problem.copied:
        plain = Part(replace(problem, weight_copy=None, copied=()), {})
        copies = (
            conversion(problem.operand(f"param{i}"), problem.operand(f"weight_copy{i}"))
            for i in problem.copied
        )
        return in_parts(problem, target, (plain, *copies))

    names = ("grad", "param", "steps", *MOMENTS[problem.rule])
    skip = pointer_to(problem, "guard"), pointer_to(problem, "fault")
    parameters = tuple(
        Parameter(size, *(Pointer(f"{name}{i}") for name in names))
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
