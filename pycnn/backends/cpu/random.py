"""Plans for the generator, dropout and random fills."""

from pycnn.backends.cpu.planner import in_parts, planner
from pycnn.backends.cpu.target import Plan, Target
from pycnn.backends.plan import pointers
from pycnn.problems import Draw, Dropout, Random, RandomIntegers

# Two hashes and their transform, in streamed elements.
_TRANSFORM_COST = 4


@planner(Draw)
def plan_draw(problem: Draw, target: Target) -> Plan:
    if problem.parts():
        return in_parts(problem, target)
    return target.single("draw", *pointers(problem))


@planner(Dropout)
def plan_dropout(problem: Dropout, target: Target) -> Plan:
    args = (*pointers(problem), problem.size, problem.threshold, problem.scale)
    return target.single("drop_out", *args, work=problem.size)


@planner(Random)
def plan_random(problem: Random, target: Target) -> Plan:
    kernel, cost = ("normal", _TRANSFORM_COST) if problem.is_normal else ("uniform", 1)
    args = (*pointers(problem), problem.size, problem.scaling)
    return target.single(f"random_{kernel}", *args, work=problem.size * cost)


@planner(RandomIntegers)
def plan_random_integers(problem: RandomIntegers, target: Target) -> Plan:
    args = (*pointers(problem), problem.size, problem.low, problem.high - 1)
    return target.single("random_integers", *args, work=problem.size * _TRANSFORM_COST)
