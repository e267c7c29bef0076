"""Plans for batch norm and local response norm."""

from math import prod

from pycnn.backends.cpu.epilogue import (
    MOMENTS,
    SUMS,
    statistics_of,
    with_merged_moments,
    with_merged_sums,
)
from pycnn.backends.cpu.expression import activation_of
from pycnn.backends.cpu.planner import in_parts, planner
from pycnn.backends.cpu.pooling import max_pool
from pycnn.backends.cpu.structs import Images
from pycnn.backends.cpu.target import Plan, Target
from pycnn.backends.plan import Pointer, pointer_to, pointers
from pycnn.problems import (
    BatchNorm,
    BatchNormGrad,
    BatchNormSums,
    LocalResponse,
    LocalResponseGrad,
    Moments,
)

_X, _MEAN, _VAR = map(Pointer, ("x", "mean", "var"))
# A logarithm and an exponential, in streamed elements.
_POWER_COST = 6


@planner(Moments, narrow=True)
def plan_moments(problem: Moments, target: Target) -> Plan:
    args = _X, problem.rows, problem.channels, MOMENTS
    gather = target.single("partial_moments", *args, work=prod(problem.shape))
    return with_merged_moments(Plan("moments", gather.launches), target, problem.channels)


@planner(BatchNorm, narrow=True)
def plan_batch_norm(problem: BatchNorm, target: Target) -> Plan:
    statistics = statistics_of(problem)
    activation = activation_of(problem, problem.activation, target.real)
    if problem.pool:
        pool = problem.pool_shape(problem.pool)
        plan = max_pool(pool, problem.pool_key, statistics, activation, target)
    else:
        args = _X, problem.rows, problem.channels, statistics, activation, Pointer("y")
        plan = target.single("normalise", *args, work=prod(problem.shape))
    if problem.momentum is None and not problem.counted:
        return plan
    running = (pointer_to(problem, name) for name in ("running_mean", "running_var", "count"))
    sizes = problem.rows, problem.channels
    track = target.launch("track_moments", _MEAN, _VAR, *running, *sizes, problem.momentum or 0.0)
    return Plan(plan.name, (*plan.launches, track))


def _gradient(problem: BatchNormSums | BatchNormGrad) -> tuple[object, ...]:
    # The kernels share out rows of images; without a pool, each pixel can be such a row.
    mask = pointer_to(problem, "mask")
    shape = problem.shape if mask else (problem.rows, 1, 1, problem.channels)
    return Images(Pointer("dy"), mask, *shape), _X, statistics_of(problem)


@planner(BatchNormSums, narrow=True)
def plan_batch_norm_sums(problem: BatchNormSums | BatchNormGrad, target: Target) -> Plan:
    text = problem.activation_grad if isinstance(problem, BatchNormSums) else None
    stored = activation_of(problem, text, target.real, True), Pointer("dx") if text else None
    args = (*_gradient(problem), *stored, SUMS)
    plan = target.single("batch_norm_sums", *args, work=prod(problem.shape))
    return with_merged_sums(plan, target, problem)


@planner(BatchNormGrad, narrow=True)
def plan_batch_norm_grad(problem: BatchNormGrad, target: Target) -> Plan:
    if problem.pooled and not problem.pool_shape(problem.pooled).is_two_by_two:
        return in_parts(problem, target)
    args = (*_gradient(problem), Pointer("dgamma"), Pointer("dbeta"), problem.frozen, Pointer("dx"))
    rest = target.single("batch_norm_backward", *args, work=prod(problem.shape))
    sums = Plan("", ()) if problem.summed else plan_batch_norm_sums(problem, target)
    return Plan("batch_norm_grad", (*sums.launches, *rest.launches), sums.scratch)


@planner(LocalResponse, LocalResponseGrad, narrow=True)
def plan_local_response(problem: LocalResponse | LocalResponseGrad, target: Target) -> Plan:
    kernel = "local_response" if isinstance(problem, LocalResponse) else "local_response_grad"
    return target.single(
        kernel,
        *pointers(problem),
        problem.rows,
        problem.channels,
        problem.rule,
        work=prod(problem.shape) * _POWER_COST,
    )
