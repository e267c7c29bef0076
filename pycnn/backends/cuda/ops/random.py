"""Plans for random fills: kernels/cuda/random.cu."""

from pycnn.backends.cuda.arch import Arch
from pycnn.backends.cuda.launch import Plan
from pycnn.backends.cuda.ops.base import flat, in_turn, pack_width, plan
from pycnn.backends.plan import Pointer, ceil_div
from pycnn.dtypes import int64
from pycnn.problems import Random, RandomIntegers


@plan.register
def _random(problem: Random, arch: Arch) -> Plan:
    args = (problem.size, Pointer("key"), problem.scaling, Pointer("y"))
    packs = ceil_div(problem.size, pack_width(problem.dtype))
    return in_turn(flat("random:random_reals", (problem.dtype, problem.is_normal), args, packs))


@plan.register
def _random_integers(problem: RandomIntegers, arch: Arch) -> Plan:
    args = (problem.size, Pointer("key"), problem.low, problem.high - 1, Pointer("y"))
    return in_turn(flat("random:random_integers", (int64,), args, problem.size))
