"""Plans for Draw, Dropout and GatherBatch: kernels/cuda/sampling.cu."""

from math import prod

from pycnn.backends.cuda.arch import Arch
from pycnn.backends.cuda.launch import Plan
from pycnn.backends.cuda.ops.base import flat, in_turn, launch, pack_width, plan, pointers
from pycnn.backends.plan import Pointer, ceil_div
from pycnn.problems import Draw, Dropout, GatherBatch


@plan.register
def _draw(problem: Draw, arch: Arch) -> Plan:
    return in_turn(launch("sampling:draw", ("Key",), pointers("generator", "key"), (1,), threads=1))


@plan.register
def _dropout(problem: Dropout, arch: Arch) -> Plan:
    args = (problem.size, *pointers("x", "key"), problem.threshold, problem.scale, Pointer("y"))
    packs = ceil_div(problem.size, pack_width(problem.dtype))
    return in_turn(flat("sampling:drop", (problem.dtype,), args, packs))


@plan.register
def _gather_batch(problem: GatherBatch, arch: Arch) -> Plan:
    if problem.batch and not problem.count:
        raise ValueError("A batch cannot be drawn from a data set with no images.")
    x = problem.operand("x")
    width = pack_width(problem.dtype, prod(x.shape[1:]))
    constants = problem.source, problem.dtype, width, problem.rule, problem.channels
    data = (*pointers("images", "labels"), problem.count, *pointers("scale", "offset"))
    args = (x.size, data, *pointers("indices", "key", "fault", "x", "y"))
    only = flat(
        "sampling:gather_batch", (*constants, arch.index_type(x.size)), args, x.size // width
    )
    return in_turn(only)
