"""Problems that work along one axis: reductions, sorting, softmax and cross-entropy."""

from collections.abc import Iterator
from dataclasses import field, replace
from typing import Literal

from pycnn.dtypes import DType, accumulator, int64
from pycnn.problems.base import FAULT, Operand, Part, Problem, Shape, problem, require_float
from pycnn.problems.elementwise import Map, View

ReduceOp = Literal["sum", "mean", "sum_squares", "max", "argmax"]
Reduction = Literal["mean", "sum", "none"]


@problem
class _AlongAxis(Problem):
    """Works along the middle axis of an (outer, length, inner) array."""

    outer: int
    length: int
    inner: int
    dtype: DType

    @property
    def shape(self) -> Shape:
        return self.outer, self.length, self.inner


@problem
class Reduce(_AlongAxis):
    """Of floats or int64. NaN beats every number, and argmax gives the first of equal maxima."""

    op: ReduceOp

    def __post_init__(self) -> None:
        if self.dtype != int64 or self.op == "mean":
            require_float(self.op, self.dtype)
        if self.length == 0 and self.op in ("max", "argmax"):
            raise ValueError(f"{self.op}: an empty dimension has no maximum.")

    def declare(self) -> Iterator[Operand]:
        yield Operand("x", self.shape, self.dtype)
        result = int64 if self.op == "argmax" else accumulator(self.dtype)
        yield Operand("y", (self.outer, self.inner), result, "write")


@problem
class Sort(_AlongAxis):
    """Of floats or int64: y = x[indices]. NaN is the largest, and equal values keep their order."""

    descending: bool = False
    first: int | None = field(default=None, repr=False)  # if only so many of each line are wanted

    def __post_init__(self) -> None:
        if self.dtype != int64:
            require_float("sort", self.dtype)

    def declare(self) -> Iterator[Operand]:
        yield Operand("x", self.shape, self.dtype)
        shape = self.shape if self.first is None else (self.outer, self.first, self.inner)
        yield Operand("y", shape, self.dtype, "write")
        yield Operand("indices", shape, int64, "write")

    def parts(self) -> tuple[Part, ...]:
        if self.first is None:
            return ()
        parts = [Part(replace(self, first=None), {"y": "all_y", "indices": "all_indices"})]
        kept, line = self.first * self.inner, self.length * self.inner
        for name, _, dtype, _ in self.outputs:
            source, result = (View(dtype, self.outer * size, (size, 1)) for size in (line, kept))
            copy = Map.strided("copy", (self.outer, kept), [source], result)
            parts.append(Part(copy, {"x0": f"all_{name}", "y": name}))
        return tuple(parts)


@problem
class _Softmax(_AlongAxis):
    log: bool = False

    def __post_init__(self) -> None:
        require_float("softmax", self.dtype)


@problem
class Softmax(_Softmax):
    def declare(self) -> Iterator[Operand]:
        yield Operand("x", self.shape, self.dtype)
        yield Operand("y", self.shape, self.dtype, "write")


@problem
class SoftmaxGrad(_Softmax):
    def declare(self) -> Iterator[Operand]:
        yield Operand("dy", self.shape, self.dtype)
        yield Operand("y", self.shape, self.dtype)
        yield Operand("dx", self.shape, self.dtype, "write")


@problem
class CrossEntropy(Problem):
    """The loss and its gradient `dx`, d loss / d x, in one pass.

    A row whose label is `ignored` or out of range adds nothing; the latter is also a fault.
    """

    rows: int
    classes: int
    dtype: DType
    reduction: Reduction = "mean"
    ignored: int = -100
    smoothing: float = 0.0
    weighted: bool = False
    logits: bool = True  # else x holds log-probabilities already: the NLL loss
    narrow: bool = False  # dx has x's type, even if that is a 16-bit one

    def __post_init__(self) -> None:
        require_float("cross_entropy", self.dtype)
        if self.classes < 1:
            raise ValueError("cross_entropy: the input has no classes.")
        if self.reduction not in ("mean", "sum", "none"):
            raise ValueError(f"The reduction is 'mean', 'sum' or 'none', not {self.reduction!r}.")
        if not 0 <= self.smoothing <= 1:
            raise ValueError(f"label_smoothing must be from 0 to 1, not {self.smoothing}.")

    def declare(self) -> Iterator[Operand]:
        real = accumulator(self.dtype)
        yield Operand("x", (self.rows, self.classes), self.dtype)
        yield Operand("labels", (self.rows,), int64)
        if self.weighted:
            yield Operand("weights", (self.classes,), real)
        yield FAULT
        yield Operand("loss", (self.rows,) if self.reduction == "none" else (), real, "write")
        yield Operand("dx", (self.rows, self.classes), self.dtype if self.narrow else real, "write")
