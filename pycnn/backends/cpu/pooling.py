"""Plans for pooling."""

from math import prod

from pycnn.backends.cpu.epilogue import Statistics
from pycnn.backends.cpu.expression import Activation, assembled
from pycnn.backends.cpu.planner import planner
from pycnn.backends.cpu.structs import Images
from pycnn.backends.cpu.target import Plan, Target
from pycnn.backends.plan import Pointer, pointers
from pycnn.problems import (
    AvgPool,
    AvgPoolGrad,
    MaxPool,
    MaxPoolGrad,
    PoolIndices,
    PoolShape,
)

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


@planner(MaxPool, MaxPoolGrad, PoolIndices, narrow=True)
def plan_max_pool(problem: MaxPool | MaxPoolGrad | PoolIndices, target: Target) -> Plan:
    shape, work = problem.shape, prod(problem.shape.x)
    if isinstance(problem, MaxPool):
        return max_pool(shape, problem.key, Statistics(), Activation(), target)
    if isinstance(problem, MaxPoolGrad) and shape.is_two_by_two and 2 * shape.c > target.lanes:
        dy = Images(Pointer("dy"), Pointer("mask"), *shape.x)
        return target.single("unpool", dy, Pointer("dx"), work=work)
    kernel = f"{_KERNELS[type(problem)]}_{shape.mask.dtype}"
    return target.single(kernel, *pointers(problem), shape, work=work)


@planner(AvgPool, AvgPoolGrad, narrow=True)
def plan_avg_pool(problem: AvgPool | AvgPoolGrad, target: Target) -> Plan:
    args = (*pointers(problem), problem.shape, problem.divisor_code)
    return target.single(_KERNELS[type(problem)], *args, work=prod(problem.shape.x))
