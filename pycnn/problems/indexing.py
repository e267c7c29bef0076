"""Reading and writing by index, along the middle axis of an (n, length, c) array."""

from collections.abc import Iterator
from dataclasses import field, replace

from pycnn.dtypes import DType, int64
from pycnn.problems.base import FAULT, Operand, Part, Problem, problem, require_float
from pycnn.problems.elementwise import Map, View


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
    With `in_place`, y starts from its own values rather than 0, and a fault leaves it as it was.
    """

    accumulate: bool = False
    in_place: bool = field(default=False, kw_only=True, repr=False)

    def declare(self) -> Iterator[Operand]:
        x, indices, fault, y = self._declare(self.count, self.size)
        yield from (x, indices)
        yield from (y._replace(access="update"), fault) if self.in_place else (fault, y)

    def parts(self) -> tuple[Part, ...]:
        if not self.in_place:
            return ()
        plain = replace(self, in_place=False)
        placed = Part(plain, {"y": "placed"})
        if self.accumulate:
            add = replace(Map.dense("add", self.operand("y").size, self.dtype), checked=True)
            return placed, Part(add, {"x0": "y", "x1": "placed"})
        # Ones, scattered likewise, mark the elements that change.
        n, _, c = self.operand("indices").shape
        marks, ones = replace(plain, n=n, c=c), n * self.count * c
        whole = View(self.dtype, self.n * self.size * self.c, (self.size * self.c, self.c, 1))
        hit = View(self.dtype, n * self.size * c, (0, 1, 0) if self.shared else whole.strides)
        choose = Map.strided("where", (self.n, self.size, self.c), [hit, whole, whole], whole)
        return (
            Part(Map("copy", (ones,), (1.0,), View(self.dtype, ones, (1,))), {"y": "ones"}),
            Part(marks, {"x": "ones", "y": "hit"}),
            placed,
            Part(replace(choose, checked=True), {"x0": "hit", "x1": "placed", "x2": "y"}),
        )
