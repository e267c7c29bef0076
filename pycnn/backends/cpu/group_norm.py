"""Plans for group norm."""

from math import prod
from typing import NamedTuple

from pycnn.backends.cpu.planner import in_parts, planner
from pycnn.backends.cpu.target import Plan, Target
from pycnn.backends.plan import Pointer, ceil_div, pointers
from pycnn.problems import GroupNorm, GroupNormGrad

# Threads that split the channels should not write to the same cache lines.
_MIN_PIECE = 16
# Layer norm adds so many rows' gradients of gamma in a running sum.
_ROWS_IN_A_PART = 256


class Grouping(NamedTuple):
    images: int
    pixels: int
    channels: int
    groups: int
    eps: float


def _grouping(problem: GroupNorm | GroupNormGrad) -> Grouping:
    return Grouping(problem.images, problem.pixels, problem.channels, problem.groups, problem.eps)


def _pieces(problem: GroupNorm | GroupNormGrad, threads: int) -> int:
    """Into how many sets of groups each image is cut, where there are too few images."""
    most = min(problem.groups, max(1, problem.channels // _MIN_PIECE))
    return min(ceil_div(threads, max(problem.images, 1)), most)


@planner(GroupNorm, narrow=True)
def plan_group_norm(problem: GroupNorm, target: Target) -> Plan:
    args, work = (*pointers(problem), _grouping(problem)), 2 * prod(problem.shape)
    if problem.is_layer_norm:
        return target.single("layer_norm", *args, work=work)
    pieces = _pieces(problem, target.threads_for(work))
    return target.single("group_norm", *args, pieces, work=work)


@planner(GroupNormGrad, narrow=True)
def plan_group_norm_grad(problem: GroupNormGrad, target: Target) -> Plan:
    threads = target.threads_for(3 * prod(problem.shape))
    if problem.is_layer_norm:
        kernel = "layer_norm_backward"
        rows = division = threads * ceil_div(problem.images, threads * _ROWS_IN_A_PART)
    else:
        kernel, rows, division = "group_norm_backward", problem.images, _pieces(problem, threads)
    buffers = *pointers(problem)[:-2], Pointer("dgammas"), Pointer("dbetas")
    first = target.launch(kernel, *buffers, _grouping(problem), division, threads=threads)
    totals = in_parts(problem, target, problem.totalling(rows))
    return Plan(kernel, (first, *totals.launches), totals.scratch)
