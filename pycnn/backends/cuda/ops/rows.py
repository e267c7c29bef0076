"""Plans for reductions, softmax and cross-entropy: kernels/cuda/reduce.cu and softmax.cu."""

from dataclasses import replace
from typing import get_args

from pycnn.backends.cuda.arch import Arch
from pycnn.backends.cuda.launch import TICKETS, Plan, cpp
from pycnn.backends.cuda.ops.base import BLOCK, in_turn, launch, plan, pointers
from pycnn.backends.cuda.ops.lines import BATCH, Lines
from pycnn.backends.plan import Pointer, ceil_div, pointer_to
from pycnn.dtypes import DType, accumulator
from pycnn.problems import CrossEntropy, Operand, Reduce, Softmax, SoftmaxGrad
from pycnn.problems.rows import Reduction

# Up to here every block weighs all the labels itself, which saves a launch.
_MAX_ROWS_IN_ONE_LAUNCH = 2048
_MAX_STATE_BYTES = 16  # a double and its position


def _lines(problem: Reduce | Softmax | SoftmaxGrad) -> Lines:
    return Lines.of(problem.outer, problem.length, problem.inner, problem.dtype, problem.inner == 1)


@plan.register
def _reduce(problem: Reduce, arch: Arch) -> Plan:
    divisor = problem.length if problem.op == "mean" else 1
    return reduction(problem, problem.operand("y").dtype, divisor, arch)


def reduction(problem: Reduce, result: DType, divisor: int, arch: Arch) -> Plan:
    """The reduction from x to y, with a sum divided by `divisor` and stored as `result`."""
    lines, real = _lines(problem), cpp(accumulator(problem.dtype))
    index = arch.index_type(problem.operand("x").size, problem.operand("y").size)
    state = {"max": f"Maximum<{real}>", "argmax": f"FirstMaximum<{real}, {index}>"}.get(
        problem.op, f"Total<{real}, {cpp(problem.op == 'sum_squares')}>"
    )
    return lines.reduction(
        "reduce:reduce",
        (state, problem.dtype, result, lines.width, lines.row, index),
        (*pointers("x", "y"), divisor),
        _MAX_STATE_BYTES * lines.width,
        arch,
    )


@plan.register
def _softmax(problem: Softmax | SoftmaxGrad, arch: Arch) -> Plan:
    lines = _lines(problem).widened()
    kernel = "softmax:softmax" if isinstance(problem, Softmax) else "softmax:softmax_backward"
    args = (*(Pointer(operand.name) for operand in problem.operands), problem.log)
    held = len(problem.inputs) * problem.dtype.itemsize
    return in_turn(lines.passes(kernel, (problem.dtype, lines.width, lines.row), args, held, arch))


@plan.register
def _cross_entropy(problem: CrossEntropy, arch: Arch) -> Plan:
    dtype, real = problem.dtype, accumulator(problem.dtype)
    lines = Lines.of(problem.rows, problem.classes, 1, dtype, row=True).widened().in_one_block()
    labels = (
        *(Pointer("labels"), pointer_to(problem, "weights")),
        *(problem.rows, problem.classes, problem.ignored),
    )
    blocks = max(1, lines.blocks)  # a loss is due even with no rows
    scratch = [Operand("partials", (blocks,), real, "update")] if blocks > 1 else []
    joining = (Pointer("partials") if scratch else None, TICKETS)

    weighing, total = [], None
    if problem.reduction == "mean" and problem.rows > _MAX_ROWS_IN_ONE_LAUNCH:
        scratch.append(Operand("total_weight", (), real, "update"))
        total, grid = Pointer("total_weight"), (ceil_div(problem.rows, BATCH * BLOCK),)
        weighing = [launch("softmax:weigh_labels", (real,), (labels, total, *joining), grid)]

    code = get_args(Reduction).index(problem.reduction)
    criterion = code, problem.logits, problem.smoothing, total
    args = (Pointer("x"), labels, criterion, *pointers("fault", "loss", "dx"), *joining)
    constants = dtype, problem.operand("dx").dtype, lines.width
    main = lines.passes("softmax:cross_entropy", constants, args, dtype.itemsize, arch)
    return in_turn(*weighing, replace(main, grid=(blocks,)), scratch=tuple(scratch))
