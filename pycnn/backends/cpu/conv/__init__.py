"""Plans for the three passes of a convolution."""

from dataclasses import replace
from math import prod

from pycnn.backends.cpu.conv import depthwise, direct, im2col, sparse, winograd
from pycnn.backends.cpu.conv.choice import Pass, choose, is_pooled
from pycnn.backends.cpu.epilogue import with_merged_moments, with_merged_sums
from pycnn.backends.cpu.planner import in_parts, planner, widened
from pycnn.backends.cpu.target import Plan, Target
from pycnn.problems import Conv, ConvDgrad, ConvWgrad, Map, Part, Reduce, View

_FAMILIES = {"depthwise": depthwise, "direct": direct, "sparse": sparse, "winograd": winograd}


@planner(Conv, ConvDgrad, ConvWgrad, narrow=True)
def plan_conv(problem: Pass, target: Target) -> Plan:
    if _splits_a_lane(problem, target):
        return widened(problem, target)
    algorithm = choose(problem, target)
    if isinstance(problem, ConvWgrad) and (problem.bias or problem.shape.n == 0):
        return in_parts(problem, target, _wgrad_parts(problem))
    if problem.shape.n == 0 or not _fuses(algorithm, problem):
        return in_parts(problem, target)
    plan = _plan_by(algorithm, problem, target)
    if isinstance(problem, Conv) and problem.epilogue.statistics:
        return with_merged_moments(plan, target, problem.shape.k)
    if isinstance(problem, ConvDgrad) and problem.sums:
        return with_merged_sums(plan, target, problem.sums)
    return plan


def _splits_a_lane(problem: Pass, target: Target) -> bool:
    """Whether a lane would hold channels of two groups, so that a NaN could pass between them."""
    shape = problem.shape
    if isinstance(problem, ConvWgrad) or shape.groups == 1 or shape.group_c == shape.group_k == 1:
        return False
    return (shape.group_c if isinstance(problem, Conv) else shape.group_k) % target.depth > 0


def _fuses(algorithm: str, problem: Pass) -> bool:
    if not isinstance(problem, ConvWgrad) and problem.transposed:
        return False
    if isinstance(problem, ConvDgrad) and problem.dropout:
        return False
    if algorithm == "im2col":
        return im2col.fuses(problem)
    return not (algorithm == "depthwise" and is_pooled(problem))


def _plan_by(algorithm: str, problem: Pass, target: Target) -> Plan:
    if algorithm == "im2col":
        return im2col.plan(problem, target)
    family = _FAMILIES[algorithm]
    return (family.plan_wgrad if isinstance(problem, ConvWgrad) else family.plan)(problem, target)


def _wgrad_parts(problem: ConvWgrad) -> list[Part]:
    """The bias gradient is a sum over dy, pooled or not, and an empty batch has zero gradients."""
    dw, dy = problem.operand("dw"), problem.operand("dy")
    zeros = Map("copy", (dw.size,), (0.0,), View(dw.dtype, dw.size, (1,)))
    weights = (
        Part(replace(problem, bias=False), {}) if problem.shape.n else Part(zeros, {"y": "dw"})
    )
    bias = Reduce(1, prod(dy.shape[:3]), problem.shape.k, problem.dtype, "sum")
    return [weights, Part(bias, {"x": "dy", "y": "db"})] if problem.bias else [weights]
