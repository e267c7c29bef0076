"""Plans for pooling: kernels/cuda/pool.cu and small_pool.cu."""

from math import prod

from pycnn.backends.cuda.arch import Arch
from pycnn.backends.cuda.expression import definitions
from pycnn.backends.cuda.launch import Launch, Plan
from pycnn.backends.cuda.ops.base import flat, in_turn, index_type, pack_width, plan, pointers
from pycnn.backends.cuda.ops.rows import reduction
from pycnn.backends.plan import Pointer, ceil_div, pointer_to
from pycnn.problems import (
    AvgPool,
    AvgPoolGrad,
    MaxPool,
    MaxPoolGrad,
    PoolIndices,
    Reduce,
    Window,
)

_KERNELS = {
    MaxPool: "pool:max_pool",
    MaxPoolGrad: "pool:max_pool_backward",
    AvgPool: "pool:avg_pool",
    AvgPoolGrad: "pool:avg_pool_backward",
}


Pool = MaxPool | MaxPoolGrad | AvgPool | AvgPoolGrad
# Beyond this many packs, a window or a cell no longer fits in a thread's registers.
_MAX_PACKS = 9


@plan.register
def _pool(problem: Pool, arch: Arch) -> Plan:
    n, c, window = problem.shape
    if isinstance(problem, AvgPool) and all(
        axis.out == 1 and axis.taps == axis.size and not axis.pad for axis in window
    ):
        # A global pool has too few outputs to fill a GPU with one thread for each.
        divisor = problem.divisor if isinstance(problem.divisor, int) else window.taps
        total = Reduce(n, window.taps, c, problem.dtype, "sum")
        return reduction(total, problem.dtype, divisor, arch)
    return in_turn((_small_window if is_small(window) else _any_window)(problem, arch))


def is_small(window: Window) -> bool:
    """Whether kernels/cuda/small_window.cuh can take it."""
    cell = prod(axis.stride for axis in window)
    dilated = any(axis.dilation > 1 for axis in window)
    return window.taps <= _MAX_PACKS and 0 < cell <= _MAX_PACKS and not dilated


def cells(window: Window) -> int:
    """Of an image: the pieces of stride x stride pixels that a small window's gradient writes."""
    return prod(ceil_div(axis.size + axis.pad, axis.stride) for axis in window)


def _any_window(problem: Pool, arch: Arch) -> Launch:
    _, c, window = problem.shape
    width, size = pack_width(problem.dtype, c), problem.outputs[0].size
    constants = (problem.dtype, width, window, index_type(problem, arch))
    args = (size, c, *(Pointer(operand.name) for operand in problem.operands))
    kernel = _KERNELS[type(problem)]
    if isinstance(problem, AvgPool | AvgPoolGrad):
        return flat(kernel, constants, (*args, problem.divisor_code), size // width)
    if isinstance(problem, MaxPoolGrad):
        return flat(kernel, (*constants, problem.shape.mask.dtype), args, size // width)
    keyed = (*constants, problem.shape.mask.dtype, bool(problem.key))
    return flat(kernel, keyed, args, size // width, definitions(pool_key=problem.key))


def _small_window(problem: Pool, arch: Arch) -> Launch:
    n, c, window = problem.shape
    kernel, size = "small_pool:small_pool", problem.outputs[0].size
    if isinstance(problem, MaxPoolGrad | AvgPoolGrad):
        kernel += "_backward"
        size = n * c * cells(window)
    width, mask = pack_width(problem.dtype, c), pointer_to(problem, "mask")
    index = arch.index_type(size, *(operand.size for operand in problem.operands))
    divisor = problem.divisor_code if isinstance(problem, AvgPool | AvgPoolGrad) else 0
    args = (size, c, *pointers(problem.inputs[0].name, problem.outputs[0].name), mask, divisor)
    constants = problem.dtype, width, window, index, bool(mask)
    if isinstance(problem, MaxPool) and problem.key:
        keyed = definitions(pool_key=problem.key)
        return flat(kernel, (*constants, True), args, size // width, keyed)
    return flat(kernel, constants, args, size // width)


@plan.register
def _pool_indices(problem: PoolIndices, arch: Arch) -> Plan:
    shape, mask = problem.shape, problem.shape.mask
    constants = shape.window, index_type(problem, arch), mask.dtype
    args = (mask.size, shape.c, *pointers("mask", "indices"))
    return in_turn(flat("pool:pool_indices", constants, args, mask.size))
