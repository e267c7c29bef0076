"""Max and average pooling."""

from collections.abc import Iterator
from typing import Literal, NamedTuple, Self

from pycnn.dtypes import DType, int32, int64, uint8
from pycnn.problems.base import Operand, Problem, Shape, problem, require_float
from pycnn.problems.elementwise import Map, View
from pycnn.problems.expression import parse
from pycnn.problems.window import Axis, Pair, Window

# Kernels carry a tap's number in a float32 lane beside its value.
MAX_TAPS = 2**24


class PoolShape(NamedTuple):
    n: int
    c: int
    window: Window

    @classmethod
    def checked(cls, op: str, n: int, c: int, window: Window) -> Self:
        if window.taps > MAX_TAPS:
            raise ValueError(f"{op}: a window of {window.kernel} has over {MAX_TAPS} pixels.")
        for axis in window:
            if 2 * axis.pad > axis.span:
                raise ValueError(f"{op}: padding {axis.pad} is over half the kernel's {axis.span}.")
            if axis.dilation > 1 and not all(map(axis.inside, range(axis.out))):
                raise ValueError(
                    f"{op}: with dilation {axis.dilation} and padding {axis.pad}, a window holds "
                    f"no pixel of the {window.image} image."
                )
        return cls(n, c, window)

    @classmethod
    def two_by_two(cls, n: int, image: Pair, c: int) -> Self:
        """A convolution's own pool: 2x2, side by side; an odd last row or column is unread."""
        return cls(n, c, Window.checked("max_pool2d", image, (2, 2), (2, 2)))

    @property
    def is_two_by_two(self) -> bool:
        return all(axis == Axis(axis.size, axis.size // 2, 2, 2) for axis in self.window)

    @property
    def x(self) -> Shape:
        return (self.n, *self.window.image, self.c)

    @property
    def y(self) -> Shape:
        return (self.n, *self.window.out, self.c)

    @property
    def mask(self) -> Operand:
        """For each output, the tap `row * kernel width + column` that held the maximum."""
        return Operand("mask", self.y, uint8 if self.window.taps <= 256 else int32)


@problem
class _Pool(Problem):
    shape: PoolShape
    dtype: DType

    def __post_init__(self) -> None:
        require_float("pooling", self.dtype)


@problem
class MaxPool(_Pool):
    """The first maximum of a window wins, unless there is a NaN: then the last NaN does.

    With a `key`, it gives the element of which that expression is greatest. So the pool of f(x) is
    f of the pool whose key is f.
    """

    key: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.key and (parse(self.key).arity > 1 or len(parse(self.key).results) > 1):
            raise ValueError(f"A pool's key is one value of x0 alone, not {self.key!r}.")

    def declare(self) -> Iterator[Operand]:
        yield Operand("x", self.shape.x, self.dtype)
        yield Operand("y", self.shape.y, self.dtype, "write")
        yield self.shape.mask._replace(access="write")


@problem
class MaxPoolGrad(_Pool):
    def declare(self) -> Iterator[Operand]:
        yield Operand("dy", self.shape.y, self.dtype)
        yield self.shape.mask
        yield Operand("dx", self.shape.x, self.dtype, "write")


@problem
class PoolIndices(Problem):
    """A mask as PyTorch's indices: `row * width + column` within the input plane."""

    shape: PoolShape

    def declare(self) -> Iterator[Operand]:
        yield self.shape.mask
        yield Operand("indices", self.shape.y, int64, "write")


@problem
class _Average(_Pool):
    # "padded" counts a window's padding and "pixels" does not; a divisor of 1 is sum pooling.
    divisor: int | Literal["padded", "pixels"] = "padded"

    @property
    def divisor_code(self) -> int:
        """The divisor as kernels/common/pooling.h takes it."""
        return (
            {"padded": 0, "pixels": -1}[self.divisor]
            if isinstance(self.divisor, str)
            else self.divisor
        )

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.divisor, int) and not 0 < self.divisor < 2**31:
            raise ValueError(
                f"avg_pool2d: the divisor must be from 1 to 2**31 - 1, not {self.divisor}."
            )


@problem
class AvgPool(_Average):
    def declare(self) -> Iterator[Operand]:
        yield Operand("x", self.shape.x, self.dtype)
        yield Operand("y", self.shape.y, self.dtype, "write")


@problem
class AvgPoolGrad(_Average):
    def declare(self) -> Iterator[Operand]:
        yield Operand("dy", self.shape.y, self.dtype)
        yield Operand("dx", self.shape.x, self.dtype, "write")

    def as_broadcast(self) -> Map | None:
        """Behind a global pool, every pixel gets the same gradient."""
        n, c, window = self.shape
        if not all((axis.out, axis.taps, axis.pad) == (1, axis.size, 0) for axis in window):
            return None
        pixels = window.taps
        share = 1 / (pixels if isinstance(self.divisor, str) else self.divisor)
        dy = View(self.dtype, n * c, (c, 0, 1))
        dx = View(self.dtype, n * pixels * c, (pixels * c, c, 1))
        return Map.strided("mul", (n, pixels, c), (dy, share), dx)
