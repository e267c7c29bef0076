"""What convolution and batch norm can fuse, and the ways in which fused problems come apart.

An *activation* is any expression of a problem's result, x0, and of the tensors x1, x2 and x3, which
are laid out alike. It gives y, and may give a second result, y1.
"""

from collections.abc import Iterator

from pycnn.dtypes import DType
from pycnn.problems.base import Operand, Part, Problem
from pycnn.problems.elementwise import Map, View
from pycnn.problems.expression import MAX_SIZE, parse
from pycnn.problems.pooling import MaxPool, MaxPoolGrad, PoolShape

MAX_TENSORS, MAX_RESULTS = 3, 2


def is_fusable(activation: str, results: int = MAX_RESULTS) -> bool:
    parsed = parse(activation)
    return (
        parsed.arity <= 1 + MAX_TENSORS
        and len(parsed.results) <= results
        and parsed.size <= MAX_SIZE
    )


def require_fusable(activation: str | None, results: int = MAX_RESULTS, z: bool = False) -> None:
    if activation and not is_fusable(activation, results):
        raise ValueError(
            f"{activation!r} is too large to fuse: it may have {MAX_TENSORS} further tensors, "
            f"{results} results and {MAX_SIZE} ops and numbers."
        )
    if activation and not z and "z" in parse(activation).names:
        raise ValueError(f"{activation!r} reads z, but there is no batch norm to give it.")


def tensors_of(activation: str | None, like: Operand) -> Iterator[Operand]:
    for at in range(1, parse(activation or "copy").arity):
        yield like._replace(name=f"x{at}", access="read")


def results_of(activation: str | None, y: Operand) -> Iterator[Operand]:
    yield y
    for at in range(1, len(parse(activation or "copy").results)):
        yield y._replace(name=f"y{at}")


def mapped(activation: str, y: Operand) -> Map:
    """The activation on its own."""
    view, parsed = View(y.dtype, y.size, (1,)), parse(activation)
    others = (view,) * (len(parsed.results) - 1)
    return Map(activation, (y.size,), (view,) * max(parsed.arity, 1), view, others=others)


def then_activate(first: Problem, activation: str, result: str = "y") -> tuple[Part, ...]:
    activate = mapped(activation, first.operand(result))
    return Part(first, {result: "unactivated"}), Part(activate, {"x0": "unactivated", "y": result})


def then_pool(first: Problem, pool: PoolShape, dtype: DType, key: str | None) -> tuple[Part, ...]:
    return Part(first, {"y": "unpooled"}), Part(MaxPool(pool, dtype, key), {"x": "unpooled"})


def after_unpooling(last: Problem, pool: PoolShape, dtype: DType) -> tuple[Part, ...]:
    return Part(MaxPoolGrad(pool, dtype), {"dx": "unpooled"}), Part(last, {"dy": "unpooled"})


def transposition(size: int, rows: int, cols: int, dtype: DType) -> Map:
    """The copy that turns over each matrix of rows x cols, among so many elements."""
    x, y = (View(dtype, size, (rows * cols, *strides)) for strides in ((1, cols), (rows, 1)))
    return Map.strided("copy", (size // (rows * cols), cols, rows), (x,), y)


def then_transpose(first: Problem, rows: int, cols: int) -> tuple[Part, ...]:
    name, _, dtype, _ = result = first.outputs[0]
    turn = transposition(result.size, rows, cols, dtype)
    return Part(first, {name: "untransposed"}), Part(turn, {"x0": "untransposed", "y": name})
