"""Plans for the generator, dropout and random fills: kernels/cuda/random.cu."""

from pycnn.backends.cuda.arch import Arch
from pycnn.backends.cuda.launch import Plan
from pycnn.backends.cuda.ops.base import flat, in_turn, pack_width, plan, pointers
from pycnn.backends.plan import Pointer, ceil_div, pointer_to
from pycnn.dtypes import float32, int64
from pycnn.problems import Draw, Dropout, Random, RandomIntegers


@plan.register
def _draw(problem: Draw, arch: Arch) -> Plan:
    size, source, result = problem.cast or (0, float32, float32)
    width = min(pack_width(source), pack_width(result))
    cast = size, pointer_to(problem, "x0"), pointer_to(problem, "y")
    args = (Pointer("generator"), pointers(*problem.keys), *cast)
    constants = problem.count, source, result, width
    return in_turn(flat("random:draw", constants, args, ceil_div(size, width) + 1))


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
