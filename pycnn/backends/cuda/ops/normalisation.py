"""Plans for batch norm and local response norm: kernels/cuda/batch_norm.cu, local_response.cu."""

from math import prod
from typing import Any

from pycnn.backends.cuda.arch import Arch
from pycnn.backends.cuda.expression import Activation, activation_data, definitions
from pycnn.backends.cuda.launch import Launch, Plan
from pycnn.backends.cuda.ops.base import flat, in_turn, index_type, pack_width, plan, pointers
from pycnn.backends.cuda.ops.lines import BATCH, Lines
from pycnn.backends.cuda.ops.pooling import cells, is_small
from pycnn.backends.plan import Pointer, ceil_div, composed, pointer_to
from pycnn.dtypes import accumulator
from pycnn.problems import (
    Axis,
    BatchNorm,
    BatchNormGrad,
    BatchNormSums,
    LocalResponse,
    LocalResponseGrad,
    Moments,
    Window,
)

# Fetching a thread's factors costs little beside moving this many packs.
_MAX_PACKS_PER_THREAD = 4 * BATCH
# Adjacent rows go to so many threads, so that even one channel is read in whole cache lines.
_MAX_TURN = 256
# A wider window would no longer fit in registers.
_MAX_UNROLLED_WINDOW = 9
# Without a pool, each pixel is an image of its own.
_NO_POOL = Window(Axis(1, 1, 1), Axis(1, 1, 1))

Norm = BatchNorm | BatchNormSums | BatchNormGrad


def _statistics(problem: Norm) -> tuple[Any, ...]:
    return (*(pointer_to(problem, name) for name in ("mean", "var", "gamma", "beta")), problem.eps)


def _constants(problem: Norm, pool: Window | None, arch: Arch) -> tuple[Any, ...]:
    """The template arguments that every kernel starts with."""
    width, window = pack_width(problem.dtype, problem.channels), pool or _NO_POOL
    padded = problem.shape[0] * cells(window) * problem.channels
    index = arch.index_type(padded, *(operand.size for operand in problem.operands))
    return problem.dtype, width, index, bool(pool), window


def _over_rows(
    kernel: str,
    constants: tuple[Any, ...],
    args: tuple[Any, ...],
    extents: tuple[int, int, int],
    arch: Arch,
    definitions: str = "",
) -> Launch:
    """`extents` are the rows, the pixels that each reads, and the channels.

    Threads take more rows each only once there are enough of them to fill the GPU.
    """
    rows, pixels, channels = extents
    across = channels // constants[1]
    packs = rows * pixels * across
    each = min(max(BATCH, packs // (2 * arch.sms * arch.threads_per_sm)), _MAX_PACKS_PER_THREAD)
    each = max(2, each // BATCH * BATCH // pixels)
    turn = min(_MAX_TURN, max(1, ceil_div(rows, each)))
    threads = max(1, ceil_div(rows, each * turn)) * turn * across
    return flat(kernel, constants, ((rows, turn, each, channels), *args), threads, definitions)


@plan.register
def _moments(problem: Moments, arch: Arch) -> Plan:
    lines = Lines.of(1, problem.rows, problem.channels, problem.dtype, row=False)
    return lines.reduction(
        "batch_norm:moments",
        (problem.dtype, lines.width, index_type(problem, arch)),
        pointers("x", "mean", "var"),
        (1 + 2 * lines.width) * accumulator(problem.dtype).itemsize,
        arch,
    )


@plan.register
def _batch_norm(problem: BatchNorm, arch: Arch) -> Plan:
    pool, activation = problem.pool, problem.activation
    if pool and not is_small(pool):
        return composed(problem, lambda part: plan(part, arch))
    running = (
        *(pointer_to(problem, name) for name in ("running_mean", "running_var", "count")),
        *(problem.momentum or 0.0, problem.rows),
    )
    args = (
        *(Pointer("x"), _statistics(problem), running, activation_data(problem)),
        *(Pointer("y"), pointer_to(problem, "mask")),
    )
    constants = *_constants(problem, pool, arch), bool(problem.pool_key), Activation.of(activation)
    extents = prod(problem.operand("y").shape[:3]), pool.taps if pool else 1, problem.channels
    source = definitions(activation, problem.pool_key)
    return in_turn(_over_rows("batch_norm:normalise", constants, args, extents, arch, source))


def _gradient(problem: BatchNormSums | BatchNormGrad) -> tuple[Any, ...]:
    inputs = Pointer("dy"), pointer_to(problem, "mask"), Pointer("x")
    return inputs, _statistics(problem), *pointers("dgamma", "dbeta"), pointer_to(problem, "dx")


def _cells(problem: BatchNormSums | BatchNormGrad, pool: Window | None) -> int:
    return problem.shape[0] * cells(pool) if pool else problem.rows


def _sums(
    problem: BatchNormSums | BatchNormGrad, pool: Window | None, activation: str | None, arch: Arch
) -> Plan:
    lines = Lines.of(1, _cells(problem, pool), problem.channels, problem.dtype, row=False)
    return lines.reduction(
        "batch_norm:normalise_backward_sums",
        (*_constants(problem, pool, arch), Activation.of(activation)),
        (*_gradient(problem)[:-1], Pointer("dx") if activation else None, activation_data(problem)),
        2 * lines.width * accumulator(problem.dtype).itemsize,
        arch,
        inputs=2,
        definitions=definitions(activation),
    )


@plan.register
def _batch_norm_sums(problem: BatchNormSums, arch: Arch) -> Plan:
    return _sums(problem, None, problem.activation_grad, arch)


@plan.register
def _batch_norm_grad(problem: BatchNormGrad, arch: Arch) -> Plan:
    pool = problem.pooled
    if pool and not is_small(pool):
        return composed(problem, lambda part: plan(part, arch))
    pixels = prod(axis.stride for axis in pool or _NO_POOL)
    rest = _over_rows(
        "batch_norm:normalise_backward",
        _constants(problem, pool, arch),
        (*_gradient(problem), problem.rows, problem.frozen),
        (_cells(problem, pool), pixels, problem.channels),
        arch,
    )
    if problem.summed:
        return in_turn(rest)
    sums = _sums(problem, pool, None, arch)
    return in_turn(*sums.launches, rest, scratch=sums.scratch)


@plan.register
def _local_response(problem: LocalResponse | LocalResponseGrad, arch: Arch) -> Plan:
    unrolled = problem.rule.size <= _MAX_UNROLLED_WINDOW
    width, size = (
        pack_width(problem.dtype, problem.channels if unrolled else 1),
        problem.rows * problem.channels,
    )
    suffix = "_backward" if isinstance(problem, LocalResponseGrad) else ""
    only = flat(
        f"local_response:local_response{suffix}",
        (problem.dtype, width, problem.rule, index_type(problem, arch)),
        (size, problem.channels, *(Pointer(operand.name) for operand in problem.operands)),
        size // width,
    )
    return in_turn(only)
