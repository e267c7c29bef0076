"""Resizing images, or padding them with their own pixels, and the gradients of both."""

from collections.abc import Iterator

from pycnn.dtypes import DType, accumulator, int32
from pycnn.problems.base import Operand, Problem, problem, require_float
from pycnn.problems.window import Pair


@problem
class Resample(Problem):
    """y[n, p, q, c] = sum over i, j of rows[p, i] * columns[q, j] * x[n, i, j, c].

    The two matrices are sparse. They are stacked, `rows` first, in compressed sparse row form: the
    taps of line o are `sources` and `weights` from `starts[o]` to `starts[o + 1]`.
    """

    n: int
    c: int
    image: Pair
    out: Pair
    taps: int
    dtype: DType

    def __post_init__(self) -> None:
        require_float("interpolate", self.dtype)

    def declare(self) -> Iterator[Operand]:
        yield Operand("x", (self.n, *self.image, self.c), self.dtype)
        yield Operand("starts", (sum(self.out) + 1,), int32)
        yield Operand("sources", (self.taps,), int32)
        yield Operand("weights", (self.taps,), accumulator(self.dtype))
        yield Operand("y", (self.n, *self.out, self.c), self.dtype, "write")
