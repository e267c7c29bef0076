"""Plans for pooling, Scatter and Take: kernels/cuda/pool.cu."""

from dataclasses import replace

from pycnn.backends.cuda.arch import Arch
from pycnn.backends.cuda.launch import Launch, Plan
from pycnn.backends.cuda.ops.base import flat, in_turn, index_type, pack_width, plan, pointers
from pycnn.backends.cuda.ops.rows import reduction
from pycnn.backends.plan import Pointer
from pycnn.dtypes import int32, int64
from pycnn.problems import (
    AvgPool,
    AvgPoolGrad,
    Map,
    MaxPool,
    MaxPoolGrad,
    Operand,
    PoolIndices,
    Reduce,
    Scatter,
    Take,
    View,
)

_KERNELS = {
    MaxPool: "pool:max_pool",
    MaxPoolGrad: "pool:max_pool_backward",
    AvgPool: "pool:avg_pool",
    AvgPoolGrad: "pool:avg_pool_backward",
}


@plan.register
def _pool(problem: MaxPool | MaxPoolGrad | AvgPool | AvgPoolGrad, arch: Arch) -> Plan:
    n, c, window = problem.shape
    if isinstance(problem, AvgPool) and all(
        axis.out == 1 and axis.taps == axis.size and not axis.pad for axis in window
    ):
        # A global pool has too few outputs to fill a GPU with one thread for each.
        divisor = problem.divisor if isinstance(problem.divisor, int) else window.taps
        total = Reduce(n, window.taps, c, problem.dtype, "sum")
        return reduction(total, problem.dtype, divisor, arch)
    width, size = pack_width(problem.dtype, c), problem.outputs[0].size
    constants = (problem.dtype, width, window, index_type(problem, arch))
    args = (size, c, *(Pointer(operand.name) for operand in problem.operands))
    kernel = _KERNELS[type(problem)]
    if isinstance(problem, AvgPool | AvgPoolGrad):
        return in_turn(flat(kernel, constants, (*args, problem.divisor_code), size // width))
    return in_turn(flat(kernel, (*constants, problem.shape.mask.dtype), args, size // width))


@plan.register
def _pool_indices(problem: PoolIndices, arch: Arch) -> Plan:
    shape, mask = problem.shape, problem.shape.mask
    constants = shape.window, index_type(problem, arch), mask.dtype
    args = (mask.size, shape.c, *pointers("mask", "indices"))
    return in_turn(flat("pool:pool_indices", constants, args, mask.size))


def _per_index(
    problem: Scatter | Take, kernel: str, constants: tuple[object, ...], *buffers: str
) -> Launch:
    indices = problem.operand("indices").size
    planes = indices, problem.count, problem.size, problem.c
    return flat(kernel, constants, (planes, *pointers(*buffers)), indices)


@plan.register
def _take(problem: Take, arch: Arch) -> Plan:
    constants = problem.dtype, index_type(problem, arch)
    return in_turn(_per_index(problem, "pool:take", constants, "x", "indices", "fault", "y"))


@plan.register
def _scatter(problem: Scatter, arch: Arch) -> Plan:
    index, size = index_type(problem, arch), problem.operand("y").size
    winners = Operand("winners", (size,), int32 if index == "int" else int64, "update")
    clear = plan(Map("copy", (size,), (-1,), View(winners.dtype, size, (1,))), arch)
    collected = (size, *pointers("x", "winners", "y"))
    launches = (
        *(launch.renamed({"y": winners.name}) for launch in clear.launches),
        _per_index(problem, "pool:claim", (index,), "indices", "fault", "winners"),
        flat("pool:collect", (problem.dtype, index), collected, size),
    )
    return replace(in_turn(*launches, scratch=(winners,)), name="scatter")
