"""Plans for group norm: kernels/cuda/group_norm.cu."""

from typing import Any

from pycnn.backends.cuda.arch import Arch
from pycnn.backends.cuda.launch import Launch, Plan
from pycnn.backends.cuda.ops.base import in_turn, index_type, launch, plan, pointers
from pycnn.backends.cuda.ops.lines import BATCH, Lines
from pycnn.backends.plan import Pointer, ceil_div, composed
from pycnn.dtypes import accumulator
from pycnn.problems import GroupNorm, GroupNormGrad, Operand

Grouped = GroupNorm | GroupNormGrad

# A thread's square roots and divisions cost about as much as moving this many packs.
_MAX_PACKS_PER_THREAD = 4 * BATCH
_MAX_GRID_ROWS = 65_535


def _pixels(problem: Grouped) -> Lines:
    return Lines.of(problem.images, problem.pixels, problem.channels, problem.dtype, row=False)


def _rows(problem: Grouped) -> Lines:
    return Lines.of(problem.images, problem.channels, 1, problem.dtype, row=True).widened()


def _grouping(problem: Grouped) -> tuple[int, int]:
    return problem.channels, problem.channels // problem.groups


def _statistics(problem: Grouped) -> tuple[Any, ...]:
    return (*pointers("mean", "var", "gamma"), problem.eps)


def _tables(problem: Grouped, columns: int, *names: str) -> tuple[Operand, ...]:
    shape, real = (problem.images, columns), accumulator(problem.dtype)
    return tuple(Operand(name, shape, real, "update") for name in names)


def _over_pixels(kernel: str, problem: Grouped, arch: Arch, *args: Any) -> Launch:
    """Threads take more pixels each only once there are enough of them to fill the GPU."""
    lines = _pixels(problem)
    each = lines.count * lines.length // (2 * arch.sms * arch.threads_per_sm)
    each = min(max(1, each // BATCH) * BATCH, _MAX_PACKS_PER_THREAD)
    grid = lines.blocks, min(ceil_div(lines.length, each * lines.group_size), _MAX_GRID_ROWS)
    constants = problem.dtype, lines.width, index_type(problem, arch)
    return launch(kernel, constants, (lines.argument, _grouping(problem), *args), grid)


def _over_groups(kernel: str, problem: Grouped, arch: Arch, *args: Any) -> Launch:
    size = problem.channels // problem.groups
    lines = Lines(problem.images * problem.groups, size, 1, 32 if size > BATCH else 1, 1, True)
    constants = accumulator(problem.dtype), index_type(problem, arch)
    return launch(kernel, constants, (lines.argument, *args), (lines.blocks,))


@plan.register
def _group_norm(problem: GroupNorm, arch: Arch) -> Plan:
    if problem.is_layer_norm:
        rows, args = _rows(problem), (*(Pointer(o.name) for o in problem.operands), problem.eps)
        pack, held = (problem.dtype, rows.width), problem.dtype.itemsize
        return in_turn(rows.passes("group_norm:layer_norm", pack, args, held, arch))
    joins = problem.groups < problem.channels
    found = ("means", "vars") if joins else ("mean", "var")
    lines = _pixels(problem)
    constants = problem.dtype, lines.width, index_type(problem, arch)
    state_bytes = (1 + 2 * lines.width) * accumulator(problem.dtype).itemsize
    args = pointers("x", *found)
    moments = lines.reduction("batch_norm:moments", constants, args, state_bytes, arch)
    launches, scratch = list(moments.launches), moments.scratch
    if joins:
        args = pointers(*found, "mean", "var")
        launches.append(_over_groups("group_norm:join_moments", problem, arch, *args))
        scratch += _tables(problem, problem.channels, *found)
    args = Pointer("x"), _statistics(problem), *pointers("beta", "y")
    launches.append(_over_pixels("group_norm:group_norm", problem, arch, *args))
    return in_turn(*launches, scratch=scratch)


@plan.register
def _group_norm_grad(problem: GroupNormGrad, arch: Arch) -> Plan:
    inputs = pointers("dy", "x"), _statistics(problem)

    def summing(lines: Lines, *results: str) -> Plan:
        constants = problem.dtype, lines.width, problem.is_layer_norm, index_type(problem, arch)
        args = _grouping(problem), *inputs, *pointers(*results)
        state_bytes = 2 * lines.width * accumulator(problem.dtype).itemsize
        return lines.reduction("group_norm:backward_sums", constants, args, state_bytes, arch, 2)

    if problem.is_layer_norm:
        columns = Lines.of(1, problem.images, problem.channels, problem.dtype, row=False)
        sums, rows = summing(columns, "dgamma", "dbeta"), _rows(problem)
        constants, held = (problem.dtype, rows.width), 2 * problem.dtype.itemsize
        args = *inputs, Pointer("dx")
        last = rows.passes("group_norm:layer_norm_backward", constants, args, held, arch)
        return in_turn(*sums.launches, last, scratch=sums.scratch)

    sums = summing(_pixels(problem), "dgammas", "dbetas")
    totals = composed(problem, lambda part: plan(part, arch), problem.totalling(problem.images))
    joined, count = pointers("slopes", "offsets"), problem.pixels * _grouping(problem)[1]
    joining = _grouping(problem), *pointers("dgammas", "dbetas", "gamma"), float(count), *joined
    return in_turn(
        *sums.launches,
        *totals.launches,
        _over_groups("group_norm:join_sums", problem, arch, *joining),
        _over_pixels(
            "group_norm:group_norm_backward", problem, arch, *inputs, *joined, Pointer("dx")
        ),
        scratch=sums.scratch
        + totals.scratch
        + _tables(problem, problem.groups, "slopes", "offsets"),
    )
