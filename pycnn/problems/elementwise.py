"""Elementwise arithmetic over strided views, which also covers copies, casts and fills."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from math import prod
from typing import NamedTuple, Self

from pycnn.dtypes import INTEGERS, DType, float32, float64, int64
from pycnn.problems.base import FAULT, Operand, Problem, Shape, problem

# Activations whose gradient follows from their output, as `<name>_grad(dy, y)`. They never
# decrease, so they commute with a max pool. These are the ones that can be fused.
MONOTONE_ACTIVATIONS = ("relu", "relu6", "tanh", "sigmoid")

_OPS_BY_ARITY = {
    1: "copy neg abs sign exp log sqrt relu relu6 tanh sigmoid gelu gelu_tanh",
    2: "add sub mul div pow maximum minimum eq ne lt le leaky_relu bce "
    "relu_grad relu6_grad tanh_grad sigmoid_grad gelu_grad gelu_tanh_grad",
    3: "muladd where leaky_relu_grad bce_grad",
}
ARITY = {op: arity for arity, ops in _OPS_BY_ARITY.items() for op in ops.split()}
_EXACT = "copy neg abs sign relu add sub mul maximum minimum eq ne lt le muladd where"
INTEGER_OPS = frozenset(_EXACT.split())
MAX_RANK = 8


class View(NamedTuple):
    """Elements `offset + index . strides` of a buffer of `size` elements; stride 0 broadcasts."""

    dtype: DType
    size: int
    strides: Shape
    offset: int = 0


@problem
class Map(Problem):
    """y = op(x0, x1, x2) at every index of `shape`. An argument is a view or a constant.

    Where y's view leaves part of its buffer alone, y counts as updated.
    """

    op: str
    shape: Shape
    args: tuple[View | float, ...]
    result: View
    checked: bool = False  # y is left as it is while the `fault` record is set

    def __post_init__(self) -> None:
        if ARITY.get(self.op) != len(self.args):
            raise ValueError(f"There is no elementwise op {self.op!r} of {len(self.args)} values.")
        if len(self.shape) > MAX_RANK:
            raise ValueError(f"{self.op}: {self.shape} has more than {MAX_RANK} dimensions.")

    @classmethod
    def dense(cls, op: str, size: int, dtype: DType, result: DType | None = None) -> Self:
        """The op on whole buffers of `size` elements."""
        view = View(dtype, size, (1,))
        written = view if result is None else view._replace(dtype=result)
        return cls(op, (size,), (view,) * ARITY[op], written)

    @classmethod
    def strided(cls, op: str, shape: Shape, args: Sequence[View | float], result: View) -> Self:
        """The op with its dimensions in y's storage order, merged wherever every view allows."""
        views = [result, *(arg for arg in args if isinstance(arg, View))]
        sizes: list[int] = []
        strides: list[list[int]] = []  # for each merged dimension, one for each view
        for dim in sorted(range(len(shape)), key=lambda dim: -result.strides[dim]):
            steps = [view.strides[dim] for view in views]
            if shape[dim] == 1:
                continue
            if sizes and strides[-1] == [step * shape[dim] for step in steps]:
                sizes[-1] *= shape[dim]
                strides[-1] = steps
            else:
                sizes.append(shape[dim])
                strides.append(steps)
        if not sizes:
            sizes, strides = [1], [[1] * len(views)]
        merged = (
            view._replace(strides=steps)
            for view, steps in zip(views, zip(*strides, strict=True), strict=True)
        )
        result = next(merged)
        args = [next(merged) if isinstance(arg, View) else arg for arg in args]
        return cls(op, tuple(sizes), tuple(args), result)

    @cached_property
    def arithmetic(self) -> DType:
        """The type in which the op is evaluated: int64, float32 or float64."""
        dtypes = [view.dtype for view in (*self.args, self.result) if isinstance(view, View)]
        whole = all(isinstance(arg, View) or float(arg).is_integer() for arg in self.args)
        if whole and self.op in INTEGER_OPS and all(dtype in INTEGERS for dtype in dtypes):
            return int64
        return float64 if float64 in dtypes else float32

    def overwritable(self) -> tuple[str, ...]:
        alike = (f"x{at}" for at, arg in enumerate(self.args) if arg == self.result)
        return tuple(alike) if self.outputs else ()

    def declare(self) -> Iterator[Operand]:
        for position, arg in enumerate(self.args):
            if isinstance(arg, View):
                yield Operand(f"x{position}", (arg.size,), arg.dtype)
        if self.checked:
            yield FAULT._replace(access="read")
        covered = prod(self.shape) == self.result.size and not self.checked
        yield Operand("y", (self.result.size,), self.result.dtype, "write" if covered else "update")
