"""The ways in which fused problems come apart, shared by convolution and batch norm."""

from pycnn.dtypes import DType
from pycnn.problems.base import Part, Problem
from pycnn.problems.elementwise import MONOTONE_ACTIVATIONS, Map, View
from pycnn.problems.pooling import MaxPool, MaxPoolGrad, PoolShape


def require_fusable(activation: str | None) -> None:
    if activation not in (None, *MONOTONE_ACTIVATIONS):
        raise ValueError(f"Only {MONOTONE_ACTIVATIONS} can be fused, not {activation!r}.")


def then_activate(first: Problem, activation: str) -> tuple[Part, ...]:
    y = first.operand("y")
    activate = Map.dense(activation, y.size, y.dtype)
    return Part(first, {"y": "unactivated"}), Part(activate, {"x0": "unactivated"})


def then_pool(first: Problem, pool: PoolShape, dtype: DType) -> tuple[Part, ...]:
    return Part(first, {"y": "unpooled"}), Part(MaxPool(pool, dtype), {"x": "unpooled"})


def transposition(size: int, rows: int, cols: int, dtype: DType) -> Map:
    """The copy that turns over each matrix of rows x cols, among so many elements."""
    x, y = (View(dtype, size, (rows * cols, *strides)) for strides in ((1, cols), (rows, 1)))
    return Map.strided("copy", (size // (rows * cols), cols, rows), (x,), y)


def then_transpose(first: Problem, rows: int, cols: int) -> tuple[Part, ...]:
    name, _, dtype, _ = result = first.outputs[0]
    turn = transposition(result.size, rows, cols, dtype)
    return Part(first, {name: "untransposed"}), Part(turn, {"x0": "untransposed", "y": name})


def after_unpooling(last: Problem, pool: PoolShape, dtype: DType) -> tuple[Part, ...]:
    return Part(MaxPoolGrad(pool, dtype), {"dx": "unpooled"}), Part(last, {"dy": "unpooled"})
