"""The ways in which fused problems come apart, shared by convolution and batch norm."""

from pycnn.dtypes import DType
from pycnn.problems.base import Part, Problem
from pycnn.problems.elementwise import MONOTONE_ACTIVATIONS, Map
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


def after_unpooling(last: Problem, pool: PoolShape, dtype: DType) -> tuple[Part, ...]:
    return Part(MaxPoolGrad(pool, dtype), {"dx": "unpooled"}), Part(last, {"dy": "unpooled"})
