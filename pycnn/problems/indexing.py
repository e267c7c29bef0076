"""Reading and writing by index, along the middle axis of an (n, length, c) array."""

from collections.abc import Iterator
from dataclasses import field

from pycnn.dtypes import DType, int64
from pycnn.problems.base import FAULT, Operand, Problem, problem, require_float


@problem
class _Indexed(Problem):
    """`count` indices into each of n * c lines of `size` floats or int64. A bad one is a fault."""

    n: int
    c: int
    size: int
    count: int
    dtype: DType
    shared: bool = False  # one line of indices serves every n and c
    wraps: bool = field(default=False, kw_only=True)  # a negative index counts from the end

    def __post_init__(self) -> None:
        if self.dtype != int64:
            require_float("indexing", self.dtype)

    @property
    def lowest(self) -> int:
        """The lowest valid index."""
        return -self.size if self.wraps else 0

    def _declare(self, read: int, written: int) -> Iterator[Operand]:
        yield Operand("x", (self.n, read, self.c), self.dtype)
        n, c = (1, 1) if self.shared else (self.n, self.c)
        yield Operand("indices", (n, self.count, c), int64)
        yield FAULT
        yield Operand("y", (self.n, written, self.c), self.dtype, "write")


@problem
class Take(_Indexed):
    """y[n, j, c] = x[n, indices[n, j, c], c], or 0 for a bad index."""

    def declare(self) -> Iterator[Operand]:
        return self._declare(self.size, self.count)


@problem
class Scatter(_Indexed):
    """y[n, indices[n, j, c], c] = x[n, j, c], else 0. Of equal indices, the last j wins.

    With `accumulate` they are summed in the order of j; this and Take are each other's gradient.
    """

    accumulate: bool = False

    def declare(self) -> Iterator[Operand]:
        return self._declare(self.count, self.size)
