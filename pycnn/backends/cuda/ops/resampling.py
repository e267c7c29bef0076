"""Plans for Resample: kernels/cuda/resample.cu."""

from pycnn.backends.cuda.arch import Arch
from pycnn.backends.cuda.launch import Plan
from pycnn.backends.cuda.ops.base import flat, in_turn, index_type, pack_width, plan, pointers
from pycnn.backends.plan import Pointer
from pycnn.problems import Resample


@plan.register
def _resample(problem: Resample, arch: Arch) -> Plan:
    width = pack_width(problem.dtype, problem.c)
    packs = problem.operand("y").size // width
    shape = packs, problem.c, *problem.image, *problem.out
    args = shape, Pointer("x"), pointers("starts", "sources", "weights"), Pointer("y")
    constants = problem.dtype, width, index_type(problem, arch)
    return in_turn(flat("resample:resample", constants, args, packs))
