"""Plans for the problems that use a training run's state: its generator and its optimiser."""

from dataclasses import replace

from pycnn.backends.cpu.planner import conversion, in_parts, planner
from pycnn.backends.cpu.target import Plan, Span, Target
from pycnn.backends.plan import Pointer, pointer_to, pointers
from pycnn.problems import Draw, Dropout, GatherBatch, Part, Update
from pycnn.problems.optimiser import MOMENTS

# Sampling one pixel, in streamed elements.
_SAMPLE_COST = 8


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

    def state(i: int) -> list[Pointer | None]:
        kept = ("grad", "param", "steps", *MOMENTS[problem.rule])
        return [
            Pointer(f"{name}{i}") if name in kept else None
            for name in ("grad", "param", "steps", "m", "v")
        ]

    skip = pointer_to(problem, "guard"), pointer_to(problem, "fault")
    parameters = Span((size, *state(i)) for i, size in enumerate(problem.sizes))
    plan = target.single(
        f"update_{problem.rule}",
        Pointer("settings"),
        *skip,
        parameters,
        work=3 * sum(problem.sizes),
    )
    counts = Span(Pointer(f"steps{i}") for i in range(len(problem.sizes)))
    return Plan(plan.name, (*plan.launches, target.launch("count_steps", *skip, counts)))
