"""Plans for GatherBatch."""

from pycnn.backends.cpu.planner import planner
from pycnn.backends.cpu.target import Plan, Target
from pycnn.backends.plan import pointers
from pycnn.problems import GatherBatch

# Sampling one pixel, in streamed elements.
_SAMPLE_COST = 8


@planner(GatherBatch)
def plan_gather_batch(problem: GatherBatch, target: Target) -> Plan:
    args = (*pointers(problem), problem.count, problem.batch, problem.channels, problem.rule)
    args += (problem.distortion, problem.augment.recolours)
    work = problem.operand("x").size * _SAMPLE_COST
    return target.single(f"gather_batch_{problem.source}", *args, work=work)
