"""Plans for batch norm and local response norm."""

from math import prod
from typing import NamedTuple

from pycnn.backends.cpu.epilogue import MOMENTS, EpilogueArgs, activation_code, merging_moments
from pycnn.backends.cpu.planner import planner
from pycnn.backends.cpu.structs import Images
from pycnn.backends.cpu.target import Plan, Target
from pycnn.backends.plan import Pointer, pointer_to, pointers
from pycnn.problems import (
    BatchNorm,
    BatchNormGrad,
    LocalResponse,
    LocalResponseGrad,
    Moments,
    Operand,
)

_X, _MEAN, _VAR, _GAMMA = map(Pointer, ("x", "mean", "var", "gamma"))
# A logarithm and an exponential, in streamed elements.
_POWER_COST = 6


class Statistics(NamedTuple):
    mean: Pointer
    var: Pointer
    gamma: Pointer
    eps: float


@planner(Moments, narrow=True)
def plan_moments(problem: Moments, target: Target) -> Plan:
    threads = target.threads_for(prod(problem.shape))
    gather = target.launch(
        "partial_moments", _X, problem.rows, problem.channels, MOMENTS, threads=threads
    )
    merge, partials = merging_moments(target, threads, problem.channels)
    return Plan("moments", (gather, merge), (partials,))


@planner(BatchNorm, narrow=True)
def plan_batch_norm(problem: BatchNorm, target: Target) -> Plan:
    epilogue = EpilogueArgs(
        Pointer("y"),
        problem.channels,
        mask=pointer_to(problem, "mask"),
        activation=activation_code(problem.activation),
    )
    plan = target.single(
        "normalise",
        Images(_X, None, *problem.shape),
        Statistics(_MEAN, _VAR, _GAMMA, problem.eps),
        Pointer("beta"),
        pointer_to(problem, "residual"),
        epilogue,
        work=prod(problem.shape),
    )
    if problem.momentum is None:
        return plan
    running = Pointer("running_mean"), Pointer("running_var")
    track = target.launch(
        "track_moments",
        _MEAN,
        _VAR,
        *running,
        problem.rows,
        problem.channels,
        problem.momentum,
    )
    return Plan(plan.name, (*plan.launches, track))


@planner(BatchNormGrad, narrow=True)
def plan_batch_norm_grad(problem: BatchNormGrad, target: Target) -> Plan:
    threads = target.threads_for(prod(problem.shape))
    # The kernels share out rows of images; without a pool, each pixel can be such a row.
    shape = problem.shape if problem.pooled else (problem.rows, 1, 1, problem.channels)
    dy = Images(Pointer("dy"), pointer_to(problem, "mask"), *shape)
    common = (dy, _X, Statistics(_MEAN, _VAR, _GAMMA, problem.eps), Pointer("sums"))
    results = (Pointer(operand.name) for operand in problem.outputs)
    return Plan(
        "batch_norm_grad",
        (
            target.launch("batch_norm_sums", *common, threads=threads),
            target.launch(
                "batch_norm_backward", *common, problem.frozen, *results, threads=threads
            ),
        ),
        (Operand("sums", (threads, 2, problem.channels), target.real),),
    )


@planner(LocalResponse, LocalResponseGrad)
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
