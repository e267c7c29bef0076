"""Plans for the generator, dropout and random fills: kernels/cuda/random.cu."""

from pycnn.backends.cuda.arch import Arch
from pycnn.backends.cuda.launch import Plan
from pycnn.backends.cuda.ops.base import flat, in_turn, launch, pack_width, plan, pointers
from pycnn.backends.plan import Pointer, ceil_div
from pycnn.dtypes import int64
from pycnn.problems import Draw, Dropout, Random, RandomIntegers


@plan.register
def _draw(problem: Draw, arch: Arch) -> Plan:
    return in_turn(launch("random:draw", ("Key",), pointers("generator", "key"), (1,), threads=1))


@plan.register
def _dropout(problem: Dropout, arch: Arch) -> Plan:
    args = (problem.size, *pointers("x", "key"), problem.threshold, problem.scale, Pointer("y"))
    packs = ceil_div(problem.size, pack_width(problem.dtype))
    return in_turn(flat("random:drop", (problem.dtype,), args, packs))


@plan.register
def _random(problem: Random, arch: Arch) -> Plan:
    args = (problem.size, Pointer("key"), problem.scaling, Pointer("y"))
    packs = ceil_div(problem.size, pack_width(problem.dtype))
    return in_turn(flat("random:random_reals", (problem.dtype, problem.is_normal), args, packs))


@plan.register
def _random_integers(problem: RandomIntegers, arch: Arch) -> Plan:
    args = (problem.size, Pointer("key"), problem.low, problem.high - 1, Pointer("y"))
    return in_turn(flat("random:random_integers", (int64,), args, problem.size))
