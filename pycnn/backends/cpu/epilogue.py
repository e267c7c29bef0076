"""The arguments of kernels/cpu/epilogue.h, and the statistics that it can gather."""

from typing import NamedTuple

from pycnn.backends.cpu.expression import Activation, activation_of, assembled
from pycnn.backends.cpu.target import Plan, Target
from pycnn.backends.plan import Pointer, pointer_to, round_up
from pycnn.dtypes import accumulator
from pycnn.problems import (
    BatchNorm,
    BatchNormGrad,
    BatchNormSums,
    Conv,
    ConvDgrad,
    Dropout,
    Operand,
)

MOMENTS, SUMS = Pointer("moments"), Pointer("sums")


class Statistics(NamedTuple):
    mean: Pointer | None = None
    var: Pointer | None = None
    gamma: Pointer | None = None
    beta: Pointer | None = None
    eps: float = 0.0


def statistics_of(problem: BatchNorm | BatchNormSums | BatchNormGrad) -> Statistics:
    mean, var, gamma, beta = (pointer_to(problem, name) for name in Statistics._fields[:4])
    return Statistics(mean, var, gamma, beta, problem.eps)


class EpilogueArgs(NamedTuple):
    y: Pointer | None
    channels: int
    bias: Pointer | None = None
    mask: Pointer | None = None
    pool_key: bytes | None = None
    activation: Activation = Activation()
    key: Pointer | None = None
    threshold: int = 0
    scale: float = 1.0
    moments: Pointer | None = None
    sums: Pointer | None = None
    x: Pointer | None = None
    statistics: Statistics = Statistics()


def epilogue_of(problem: Conv | ConvDgrad) -> EpilogueArgs:
    real = accumulator(problem.dtype)
    if isinstance(problem, ConvDgrad):
        gradient = activation_of(problem, problem.expression, real, gradient=True)
        plain = EpilogueArgs(Pointer("dx"), problem.shape.c, activation=gradient)
        if sums := problem.sums:
            return plain._replace(sums=SUMS, x=Pointer("x"), statistics=statistics_of(sums))
        return plain
    fused = problem.epilogue
    dropout = Dropout(0, problem.dtype, fused.dropout)
    return EpilogueArgs(
        Pointer("y"),
        problem.shape.k,
        bias=pointer_to(problem, "bias"),
        mask=pointer_to(problem, "mask"),
        pool_key=assembled(fused.pool_key, real) if fused.pool_key else None,
        activation=activation_of(problem, fused.activation, real),
        key=pointer_to(problem, "key"),
        threshold=dropout.threshold,
        scale=dropout.scale,
        moments=MOMENTS if fused.statistics else None,
    )


def with_merged_moments(plan: Plan, target: Target, channels: int) -> Plan:
    """Adds the launch that turns the last one's RunningMoments into `mean` and `var`."""
    results = Pointer("mean"), Pointer("var")
    return _merged(plan, target, MOMENTS, 3, channels, *results)


def with_merged_sums(plan: Plan, target: Target, problem: BatchNormSums | BatchNormGrad) -> Plan:
    """The same for RunningSums, `dgamma` and `dbeta`."""
    results = Pointer("dgamma"), Pointer("dbeta")
    return _merged(plan, target, SUMS, 5, problem.channels, statistics_of(problem), *results)


def _merged(
    plan: Plan, target: Target, partials: Pointer, rows: int, channels: int, *args: object
) -> Plan:
    threads = plan.launches[-1].threads
    merge = target.launch(f"merge_{partials.name}", partials, threads, channels, *args)
    scratch = Operand(partials.name, (threads, rows, round_up(channels, target.lanes)), target.real)
    return Plan(plan.name, (*plan.launches, merge), (*plan.scratch, scratch))
