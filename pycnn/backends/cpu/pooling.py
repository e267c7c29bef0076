"""Plans for pooling."""

from math import prod

from pycnn.backends.cpu.epilogue import Statistics
from pycnn.backends.cpu.expression import Activation, assembled
from pycnn.backends.cpu.planner import in_parts, planner
from pycnn.backends.cpu.structs import Images
from pycnn.backends.cpu.target import Plan, Target
from pycnn.backends.plan import Pointer, ceil_div, pointers
from pycnn.dtypes import uint8
from pycnn.problems import (
    AvgPool,
    AvgPoolGrad,
    MaxPool,
    MaxPoolGrad,
    Part,
    PoolIndices,
    PoolShape,
)

# Listing one pixel's windows and scattering one value, in the time of gathering one vector.
_LIST_COST, _SCATTER_COST = 5, 1.8
_KERNELS = {
    MaxPoolGrad: "max_pool_grad",
    PoolIndices: "pool_indices",
    AvgPool: "avg_pool",
    AvgPoolGrad: "avg_pool_grad",
}


def max_pool(
    shape: PoolShape,
    key: str | None,
    statistics: Statistics,
    activation: Activation,
    target: Target,
) -> Plan:
    code = assembled(key, target.real) if key else None
    args = (*map(Pointer, ("x", "y", "mask")), shape, statistics, code, activation)
    return target.single(f"max_pool_{shape.mask.dtype}", *args, work=prod(shape.x))


def _suits_gathering(shape: PoolShape, target: Target) -> bool:
    """Gathering takes whole vectors at each tap, where scattering takes each channel by itself."""
    window = shape.window
    if shape.mask.dtype != uint8 or not all(axis.stride and axis.dilation == 1 for axis in window):
        return False
    listing = _LIST_COST * window.rows.stride * window.cols.stride + window.taps
    return listing + window.taps * ceil_div(shape.c, target.lanes) < _SCATTER_COST * shape.c


@planner(MaxPool, MaxPoolGrad, PoolIndices, narrow=True)
def plan_max_pool(problem: MaxPool | MaxPoolGrad | PoolIndices, target: Target) -> Plan:
    shape, work = problem.shape, prod(problem.shape.x)
    if isinstance(problem, MaxPool):
        return max_pool(shape, problem.key, Statistics(), Activation(), target)
    if isinstance(problem, MaxPoolGrad) and shape.is_two_by_two and 2 * shape.c > target.lanes:
        dy = Images(Pointer("dy"), Pointer("mask"), *shape.x)
        return target.single("unpool", dy, Pointer("dx"), work=work)
    if isinstance(problem, MaxPoolGrad) and _suits_gathering(shape, target):
        return target.single("max_pool_grad_gather", *pointers(problem), shape, work=work)
    kernel = f"{_KERNELS[type(problem)]}_{shape.mask.dtype}"
    return target.single(kernel, *pointers(problem), shape, work=work)


@planner(AvgPool, AvgPoolGrad, narrow=True)
def plan_avg_pool(problem: AvgPool | AvgPoolGrad, target: Target) -> Plan:
    if isinstance(problem, AvgPoolGrad) and (broadcast := problem.as_broadcast()):
        return in_parts(problem, target, [Part(broadcast, {"x0": "dy", "y": "dx"})])
    args = (*pointers(problem), problem.shape, problem.divisor_code)
    return target.single(_KERNELS[type(problem)], *args, work=prod(problem.shape.x))
