"""Plans for batch norm and local response norm: kernels/cuda/batch_norm.cu, local_response.cu."""

from typing import Any

from pycnn.backends.cuda.arch import Arch
from pycnn.backends.cuda.launch import Launch, Plan
from pycnn.backends.cuda.ops.base import flat, in_turn, index_type, pack_width, plan, pointers
from pycnn.backends.cuda.ops.lines import BATCH, Lines
from pycnn.backends.plan import Pointer, ceil_div, pointer_to
from pycnn.dtypes import accumulator
from pycnn.problems import BatchNorm, BatchNormGrad, LocalResponse, LocalResponseGrad, Moments

# A thread's square roots and divisions cost about as much as moving this many packs.
_MAX_PACKS_PER_THREAD = 4 * BATCH
# A wider window would no longer fit in registers.
_MAX_UNROLLED_WINDOW = 9


def _columns(problem: Moments | BatchNormGrad) -> Lines:
    return Lines.of(1, problem.rows, problem.channels, problem.dtype, row=False)


def _statistics(problem: BatchNorm | BatchNormGrad) -> tuple[Any, ...]:
    return (*pointers("mean", "var", "gamma"), problem.eps)


def _partition(
    problem: BatchNorm | BatchNormGrad, rows: int, taps: int, arch: Arch
) -> tuple[int, ...]:
    """Threads take more rows each only once there are enough of them to fill the GPU."""
    _, height, width, channels = problem.shape
    packs = rows * taps * channels // pack_width(problem.dtype, channels)
    each = min(max(BATCH, packs // (2 * arch.sms * arch.threads_per_sm)), _MAX_PACKS_PER_THREAD)
    return rows, max(1, ceil_div(rows, each // BATCH * BATCH // taps)), channels, height, width


def _over_rows(kernel: str, constants: tuple[Any, ...], args: tuple[Any, ...]) -> Launch:
    """`constants` start with the type and the pack's width, and `args` with the partition."""
    _, threads, channels, _, _ = args[0]
    return flat(kernel, constants, args, threads * channels // constants[1])


@plan.register
def _moments(problem: Moments, arch: Arch) -> Plan:
    lines = _columns(problem)
    return lines.reduction(
        "batch_norm:moments",
        (problem.dtype, lines.width, index_type(problem, arch)),
        pointers("x", "mean", "var"),
        (1 + 2 * lines.width) * accumulator(problem.dtype).itemsize,
        arch,
    )


@plan.register
def _batch_norm(problem: BatchNorm, arch: Arch) -> Plan:
    n, height, width, channels = problem.shape
    rows, taps = (n * (height // 2) * (width // 2), 4) if problem.pool else (problem.rows, 1)
    constants = (
        *(problem.dtype, pack_width(problem.dtype, channels), problem.residual, problem.pool),
        *(f"Activation::{problem.activation or 'none'}", index_type(problem, arch)),
    )
    running = (
        *(pointer_to(problem, "running_mean"), pointer_to(problem, "running_var")),
        *(problem.momentum or 0.0, problem.rows),
    )
    args = (
        *(
            _partition(problem, rows, taps, arch),
            Pointer("x"),
            _statistics(problem),
            Pointer("beta"),
        ),
        *(pointer_to(problem, "residual"), running, Pointer("y"), pointer_to(problem, "mask")),
    )
    return in_turn(_over_rows("batch_norm:normalise", constants, args))


@plan.register
def _batch_norm_grad(problem: BatchNormGrad, arch: Arch) -> Plan:
    lines = _columns(problem)
    constants = problem.dtype, lines.width, problem.pooled, index_type(problem, arch)
    inputs = Pointer("dy"), pointer_to(problem, "mask"), Pointer("x")
    partition = _partition(problem, problem.rows, 1, arch)
    args = (partition, inputs, _statistics(problem), *pointers("dgamma", "dbeta"))
    state_bytes = 2 * lines.width * accumulator(problem.dtype).itemsize
    sums = lines.reduction(
        "batch_norm:normalise_backward_sums", constants, args, state_bytes, arch, inputs=2
    )
    rest = _over_rows(
        "batch_norm:normalise_backward", constants, (*args, problem.frozen, Pointer("dx"))
    )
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
