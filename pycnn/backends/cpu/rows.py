"""Plans for reductions, sorting, softmax and cross-entropy."""

from math import prod
from typing import NamedTuple

from pycnn.backends.cpu.planner import plan_for, planner, widened
from pycnn.backends.cpu.target import Launch, Plan, Target
from pycnn.backends.plan import Pointer, ceil_div, pointer_to, pointers
from pycnn.problems import CrossEntropy, Operand, Reduce, Softmax, SoftmaxGrad, Sort
from pycnn.problems.rows import ReduceOp

# An exponential, sorting one element, and a short row's bookkeeping, in streamed elements.
_EXP_COST, _SORT_COST, _ROW_COST = 3, 30, 200
# Up to this length, and given a few of them, rows are worth transposing.
_SHORT_ROW = 160
# Lanes that each follow a line stride through memory; within this many vectors they share a cache.
_PIECE_VECTORS = 1024


class Extent(NamedTuple):
    outer: int
    length: int
    inner: int


class Targets(NamedTuple):
    labels: Pointer
    weights: Pointer | None
    fault: Pointer
    rows: int
    classes: int
    ignored: int
    smoothing: float


@planner(Reduce, narrow=True)
def plan_reduce(problem: Reduce, target: Target) -> Plan:
    x, y, (outer, length, inner) = Pointer("x"), Pointer("y"), problem.shape
    if target.depth > 1 and problem.op in ("max", "argmax"):
        return widened(problem, target)
    if problem.op == "argmax":
        return target.single(
            "reduce_argmax", x, y, Extent(*problem.shape), work=prod(problem.shape)
        )

    def launch(
        op: str, source: Pointer, result: Pointer, length: int, pieces: int, divisor: int
    ) -> Launch:
        rest = () if op == "max" else (divisor,)
        threads = target.threads_for(outer * length * inner)
        reading = target if source == x else target._replace(stored=target.real)
        return reading.launch(
            f"reduce_{op}",
            source,
            result,
            Extent(outer, length, inner),
            pieces,
            *rest,
            threads=threads,
        )

    op, divisor = ("sum", length) if problem.op == "mean" else (problem.op, 1)
    pieces = min(length // 16, ceil_div(length * inner, _PIECE_VECTORS * target.lanes))
    if pieces <= 1:
        return Plan(op, (launch(op, x, y, length, 1, divisor),))
    partials = Pointer("partials")
    return Plan(
        f"{op} in {pieces} pieces",
        (
            launch(op, x, partials, length, pieces, 1),
            launch("max" if op == "max" else "sum", partials, y, pieces, 1, divisor),
        ),
        (Operand("partials", (outer, pieces, inner), target.real),),
    )


@planner(Sort)
def plan_sort(problem: Sort, target: Target) -> Plan:
    threads = min(
        problem.outer * problem.inner, target.threads_for(prod(problem.shape) * _SORT_COST)
    )
    args = (
        *pointers(problem),
        Extent(*problem.shape),
        problem.outputs[0].shape[1],
        problem.descending,
    )
    return Plan("sort", (target.launch("sort", *args, threads=threads),))


@planner(Softmax, SoftmaxGrad)
def plan_softmax(problem: Softmax | SoftmaxGrad, target: Target) -> Plan:
    outer, length, inner = problem.shape
    kernel = "softmax" if isinstance(problem, Softmax) else "softmax_backward"
    work = prod(problem.shape) * _EXP_COST
    if kernel == "softmax" and inner == 1 and 1 < length <= min(_SHORT_ROW, 8 * outer):
        kernel = "softmax_short"
    else:
        work += outer * _ROW_COST
    return target.single(kernel, *pointers(problem), Extent(*problem.shape), problem.log, work=work)


@planner(CrossEntropy)
def plan_cross_entropy(problem: CrossEntropy, target: Target) -> Plan:
    rows, classes, reduced = problem.rows, problem.classes, problem.reduction != "none"
    targets = Targets(
        Pointer("labels"),
        pointer_to(problem, "weights"),
        Pointer("fault"),
        rows,
        classes,
        problem.ignored,
        problem.smoothing,
    )
    losses = Operand("losses" if reduced else "loss", (rows,), problem.dtype)
    plan = target.single(
        "cross_entropy",
        Pointer("x"),
        targets,
        Pointer(losses.name),
        Pointer("dx"),
        problem.logits,
        problem.reduction == "mean",
        work=rows * (classes * 2 * _EXP_COST + _ROW_COST),
    )
    if not reduced:
        return plan
    # The rows come divided already, which leaves only the mean of no rows to be made NaN.
    op: ReduceOp = "mean" if problem.reduction == "mean" and rows == 0 else "sum"
    total = plan_for(Reduce(1, rows, 1, problem.dtype, op), target)
    adding = (launch.renamed({"x": losses.name, "y": "loss"}) for launch in total.launches)
    return Plan(plan.name, (*plan.launches, *adding), (losses, *total.scratch))
