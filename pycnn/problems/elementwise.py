"""Elementwise arithmetic over strided views, which also covers copies, casts and fills."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from math import prod
from typing import NamedTuple, Self

from pycnn.dtypes import INTEGERS, DType, float32, float64, int64
from pycnn.problems.base import FAULT, Operand, Problem, Shape, problem
from pycnn.problems.expression import INTEGER_OPS, MAX_SIZE, parse

MAX_RANK = 8
MAX_ARGS, MAX_RESULTS = 8, 4


class View(NamedTuple):
    """Elements `offset + index . strides` of a buffer of `size` elements; stride 0 broadcasts."""

    dtype: DType
    size: int
    strides: Shape
    offset: int = 0


@problem
class Map(Problem):
    """y = op(x0, x1, ...) at every index of `shape`, where `op` is an expression.

    An argument is a view or a constant. Where a result's view leaves part of its buffer alone, it
    counts as updated. A result may share its buffer with an argument that has the same view.
    """

    op: str
    shape: Shape
    args: tuple[View | float, ...]
    result: View
    checked: bool = False  # results are left as they are while the `fault` record is set
    others: tuple[View, ...] = ()  # the further results, y1, y2 and y3

    def __post_init__(self) -> None:
        parsed = parse(self.op)
        # An epilogue's expression need not read its x0.
        if len(self.args) not in (parsed.arity, max(parsed.arity, 1)) or "z" in parsed.names:
            raise ValueError(f"There is no elementwise op {self.op!r} of {len(self.args)} values.")
        if len(parsed.results) != len(self.results):
            raise ValueError(f"{self.op!r} does not give {len(self.results)} results.")
        if parsed.size > MAX_SIZE or len(self.args) > MAX_ARGS or len(self.results) > MAX_RESULTS:
            raise ValueError(
                f"{self.op!r} is too large: a Map may have {MAX_ARGS} arguments, {MAX_RESULTS} "
                f"results and {MAX_SIZE} ops and numbers."
            )
        if len(self.shape) > MAX_RANK:
            raise ValueError(f"{self.op}: {self.shape} has more than {MAX_RANK} dimensions.")

    @classmethod
    def dense(cls, op: str, size: int, dtype: DType, result: DType | None = None) -> Self:
        """The op on whole buffers of `size` elements."""
        view = View(dtype, size, (1,))
        written = view if result is None else view._replace(dtype=result)
        return cls(op, (size,), (view,) * parse(op).arity, written)

    @classmethod
    def strided(
        cls, op: str, shape: Shape, args: Sequence[View | float], result: View, *others: View
    ) -> Self:
        """The op with its dimensions in y's storage order, merged wherever every view allows."""
        views = [result, *(arg for arg in args if isinstance(arg, View)), *others]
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
        return cls(op, tuple(sizes), tuple(args), result, others=tuple(merged))

    @property
    def results(self) -> tuple[View, ...]:
        return (self.result, *self.others)

    @property
    def result_names(self) -> list[str]:
        return [f"y{at or ''}" for at in range(len(self.results))]

    @property
    def views(self) -> dict[str, View]:
        """By their operands' names."""
        read = {f"x{at}": arg for at, arg in enumerate(self.args) if isinstance(arg, View)}
        return read | dict(zip(self.result_names, self.results, strict=True))

    @cached_property
    def arithmetic(self) -> DType:
        """The type in which the op is evaluated: int64, float32 or float64."""
        dtypes, parsed = [view.dtype for view in self.views.values()], parse(self.op)
        numbers = (*parsed.numbers, *(arg for arg in self.args if not isinstance(arg, View)))
        if (
            all(dtype in INTEGERS for dtype in dtypes)
            and all(node.op in INTEGER_OPS for node in parsed.nodes)
            and all(float(number).is_integer() for number in numbers)
        ):
            return int64
        return float64 if float64 in dtypes else float32

    def overwritable(self) -> tuple[str, ...]:
        alike = (f"x{at}" for at, arg in enumerate(self.args) if arg == self.result)
        return tuple(alike) if self.operand("y").access == "write" else ()

    def declare(self) -> Iterator[Operand]:
        for position, arg in enumerate(self.args):
            if isinstance(arg, View):
                yield Operand(f"x{position}", (arg.size,), arg.dtype)
        if self.checked:
            yield FAULT._replace(access="read")
        for name, view in zip(self.result_names, self.results, strict=True):
            covered = prod(self.shape) == view.size and not self.checked
            yield Operand(name, (view.size,), view.dtype, "write" if covered else "update")
