"""Plans for GatherBatch: kernels/cuda/sampling.cu."""

from math import prod

from pycnn.backends.cuda.arch import MAX_GRID, WARP, Arch
from pycnn.backends.cuda.launch import Plan
from pycnn.backends.cuda.ops.base import flat, in_turn, launch, pack_width, plan, pointers
from pycnn.backends.plan import Pointer, ceil_div, round_up
from pycnn.problems import GatherBatch

_DISTORT_THREADS = 512
_PIXELS_PER_THREAD = 4  # to spread the cost of drawing the crop and its distortion


@plan.register
def _gather_batch(problem: GatherBatch, arch: Arch) -> Plan:
    if problem.augment.rotate or problem.augment.recolours:
        return _distort_batch(problem, arch)
    x = problem.operand("x")
    width = pack_width(problem.dtype, prod(x.shape[1:]))
    constants = problem.source, problem.dtype, width, problem.rule, problem.channels
    args = (x.size, _data_set(problem), *pointers("indices", "key", "fault", "x", "y"))
    only = flat(
        "sampling:gather_batch", (*constants, arch.index_type(x.size)), args, x.size // width
    )
    return in_turn(only)


def _distort_batch(problem: GatherBatch, arch: Arch) -> Plan:
    augment, pixels = problem.augment, prod(problem.size)
    threads = min(_DISTORT_THREADS, round_up(pixels, WARP))
    # Every block of a crop sums all of it for the contrast, so then there is just one wave.
    blocks = ceil_div(pixels, threads * _PIXELS_PER_THREAD)
    if augment.contrast:
        blocks = min(blocks, max(1, arch.sms // max(1, problem.batch)))
    constants = problem.source, problem.dtype, threads, problem.rule, problem.channels
    switches = augment.rotate > 0, augment.recolours
    args = (_data_set(problem), problem.distortion, *pointers("indices", "key", "fault", "x", "y"))
    grid = problem.batch, min(blocks, MAX_GRID[1])
    return in_turn(launch("sampling:distort_batch", (*constants, *switches), args, grid, threads))


def _data_set(problem: GatherBatch) -> tuple[Pointer | int, ...]:
    return *pointers("images", "labels"), problem.count, *pointers("scale", "offset")
