"""The three passes of a convolution. A dense layer, or any matrix product, is a 1x1 one."""

from collections.abc import Iterator
from dataclasses import field, replace
from math import prod
from typing import NamedTuple, Self

from pycnn.dtypes import DType, accumulator, float32
from pycnn.problems.base import KEY, Operand, Part, Problem, Shape, problem, require_float
from pycnn.problems.fusion import (
    after_unpooling,
    require_fusable,
    results_of,
    tensors_of,
    then_activate,
    then_pool,
    then_transpose,
)
from pycnn.problems.normalisation import BatchNormSums, Moments
from pycnn.problems.pooling import PoolShape
from pycnn.problems.random import Dropout
from pycnn.problems.window import Axis, Padding, Pair, Window

ALGORITHMS = ("auto", "direct", "im2col", "implicit", "winograd", "wgmma", "exact")


class ConvShape(NamedTuple):
    """n images of c channels meet k filters, each of which sees the c / groups of its group."""

    n: int
    c: int
    k: int
    window: Window
    groups: int = 1

    @classmethod
    def checked(
        cls,
        x: Shape,
        w: Shape,
        stride: Pair = (1, 1),
        padding: Padding = (0, 0),
        dilation: Pair = (1, 1),
        groups: int = 1,
    ) -> Self:
        """From the shapes that users see: x (N, C, H, W) and w (K, C / groups, R, S)."""
        if len(x) != 4 or len(w) != 4:
            raise ValueError(f"conv2d: x {x} must be (N, C, H, W) and w {w} must be (K, C, R, S).")
        if min(w[:2]) < 1:
            raise ValueError(f"conv2d: w {w} needs at least one filter and one channel.")
        if groups < 1 or w[0] % groups:
            raise ValueError(f"conv2d: the {w[0]} filters of w {w} do not form {groups} groups.")
        if x[1] != w[1] * groups:
            raise ValueError(
                f"conv2d: x {x} has {x[1]} channels but w {w} with groups={groups} expects "
                f"{w[1] * groups}. Shapes are (N, C, H, W); reorder NHWC images first."
            )
        window = Window.checked("conv2d", (x[2], x[3]), (w[2], w[3]), stride, padding, dilation)
        return cls(x[0], x[1], w[0], window, groups)

    @classmethod
    def dense(cls, n: int, c: int, k: int, groups: int = 1) -> Self:
        """Matrices: y (n, k) = x (n, c) times the transpose of w (k, c / groups)."""
        return cls(n, c, k, Window(Axis(1, 1, 1), Axis(1, 1, 1)), groups)

    @property
    def group_c(self) -> int:
        return self.c // self.groups

    @property
    def group_k(self) -> int:
        return self.k // self.groups

    @property
    def x(self) -> Shape:
        return (self.n, *self.window.image, self.c)

    @property
    def w(self) -> Shape:
        return (self.k, *self.window.kernel, self.group_c)

    @property
    def y(self) -> Shape:
        return (self.n, *self.window.out, self.k)

    @property
    def pointwise(self) -> bool:
        """Whether each output pixel reads just the same input pixel: a plain matrix product."""
        return all(a.taps == 1 and a.pad == 0 and a.out == a.size for a in self.window)

    @property
    def pool(self) -> PoolShape:
        return PoolShape.two_by_two(self.n, self.window.out, self.k)


class Epilogue(NamedTuple):
    """What happens to a convolution's result before it is stored, in this order."""

    bias: bool = False
    pool: bool = False  # 2x2 stride-2 max; it compares values rounded to the storage type
    activation: str | None = None  # an expression; see fusion.py
    dropout: float = 0.0
    statistics: bool = False  # also give the Moments of what is stored
    pool_key: str | None = None  # as MaxPool's


class ActivationGrad(NamedTuple):
    """Carries dx back through what made x: `expression` of dx and of the tensors that it needs.

    If that began with a batch norm, whose `eps` is then given, it does all of BatchNormSums' work.
    """

    expression: str
    eps: float | None = None


@problem
class ConvPass(Problem):
    shape: ConvShape
    dtype: DType
    algorithm: str = "auto"
    tf32: bool = False  # float32 factors may be cut to TF32

    def __post_init__(self) -> None:
        require_float("conv2d", self.dtype)
        if self.algorithm not in ALGORITHMS:
            raise ValueError(
                f"conv2d: the algorithm is one of {ALGORITHMS}, not {self.algorithm!r}."
            )
        if self.tf32 and self.dtype != float32:
            raise TypeError(f"conv2d: TF32 applies to float32, not {self.dtype}.")

    @property
    def precision(self) -> str:
        """The name of the type in which factors are multiplied."""
        return "tf32" if self.tf32 else self.dtype.name

    @property
    def flops(self) -> int:
        return 2 * prod(self.shape.y) * self.shape.window.taps * self.shape.group_c

    def _per_filter(self, name: str) -> Operand:
        return Operand(name, (self.shape.k,), accumulator(self.dtype))


@problem
class Conv(ConvPass):
    """y[n, p, q, k] = sum over r, s, c of x[n, row(p, r), column(q, s), c] * w[k, r, s, c]."""

    epilogue: Epilogue = Epilogue()
    # Last of all, y is taken as matrices of these rows and columns, and each is stored turned over.
    transposed: Pair | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_fusable(self.epilogue.activation)

    def declare(self) -> Iterator[Operand]:
        shape, epilogue = self.shape, self.epilogue
        y = Operand("y", shape.pool.y if epilogue.pool else shape.y, self.dtype, "write")
        yield Operand("x", shape.x, self.dtype)
        yield Operand("w", shape.w, self.dtype)
        if epilogue.bias:
            yield self._per_filter("bias")
        yield from tensors_of(epilogue.activation, y)
        if epilogue.dropout:
            yield KEY
        yield from results_of(epilogue.activation, y)
        if epilogue.pool:
            yield shape.pool.mask._replace(access="write")
        if epilogue.statistics:
            for name in ("mean", "var"):
                yield self._per_filter(name)._replace(access="write")

    def parts(self) -> tuple[Part, ...]:
        """Peels off the last stage of the epilogue. The bias is part of every kernel."""
        epilogue, y = self.epilogue, self.operand("y")
        if self.transposed:
            return then_transpose(replace(self, transposed=None), *self.transposed)
        if epilogue.statistics:
            rest = replace(self, epilogue=epilogue._replace(statistics=False))
            return Part(rest, {}), Part(Moments(y.shape, y.dtype), {"x": "y"})
        if epilogue.dropout:
            rest = replace(self, epilogue=epilogue._replace(dropout=0.0))
            drop = Dropout(y.size, y.dtype, epilogue.dropout)
            return Part(rest, {"y": "undropped"}), Part(drop, {"x": "undropped"})
        if epilogue.activation:
            rest = replace(self, epilogue=epilogue._replace(activation=None))
            return then_activate(rest, epilogue.activation)
        if epilogue.pool:
            rest = replace(self, epilogue=epilogue._replace(pool=False, pool_key=None))
            return then_pool(rest, self.shape.pool, self.dtype, epilogue.pool_key)
        return ()


@problem
class ConvGradient(ConvPass):
    pooled: bool = False  # dy is the gradient of a 2x2 max pool that followed, with its mask

    def _source(self) -> Iterator[Operand]:
        yield Operand("dy", self.shape.pool.y if self.pooled else self.shape.y, self.dtype)
        if self.pooled:
            yield self.shape.pool.mask

    def parts(self) -> tuple[Part, ...]:
        if self.pooled:
            return after_unpooling(replace(self, pooled=False), self.shape.pool, self.dtype)
        return ()


@problem
class ConvDgrad(ConvGradient):
    """The gradient of x; also the forward pass of a transposed convolution."""

    activation_grad: ActivationGrad | None = None
    transposed: Pair | None = field(default=None, repr=False)  # dx, as Conv's y
    dropout: float = field(default=0.0, repr=False)  # its gradient comes before the activation's

    def __post_init__(self) -> None:
        super().__post_init__()
        if fused := self.activation_grad:
            require_fusable(fused.expression, results=1, z=fused.eps is not None)

    @property
    def expression(self) -> str | None:
        return self.activation_grad and self.activation_grad.expression

    @property
    def sums(self) -> BatchNormSums | None:
        if self.activation_grad is None or (eps := self.activation_grad.eps) is None:
            return None
        return BatchNormSums(self.shape.x, self.dtype, eps, self.expression)

    def declare(self) -> Iterator[Operand]:
        dx = Operand("dx", self.shape.x, self.dtype, "write")
        yield from self._source()
        yield Operand("w", self.shape.w, self.dtype)
        if self.dropout:
            yield KEY
        yield from self.sums.operands[1:] if self.sums else (*tensors_of(self.expression, dx), dx)

    def overwritable(self) -> tuple[str, ...]:
        tensors = tensors_of(self.expression, self.operand("dx"))
        return () if self.transposed else tuple(each.name for each in tensors)

    def parts(self) -> tuple[Part, ...]:
        """Peels off the pooled source first, and then the last stage."""
        if self.transposed and not self.pooled:
            return then_transpose(replace(self, transposed=None), *self.transposed)
        if self.pooled or not (self.expression or self.dropout):
            return super().parts()
        if not self.expression:
            drop = Dropout(prod(self.shape.x), self.dtype, self.dropout)
            rest = Part(replace(self, dropout=0.0), {"dx": "undropped"})
            return rest, Part(drop, {"x": "undropped", "y": "dx"})
        plain = replace(self, activation_grad=None)
        if self.sums:
            return Part(plain, {"dx": "unactivated"}), Part(self.sums, {"dy": "unactivated"})
        return then_activate(plain, self.expression, "dx")


@problem
class ConvWgrad(ConvGradient):
    """The gradient of w, and of the bias if asked; in float32 even when x and dy are 16-bit."""

    bias: bool = False

    def declare(self) -> Iterator[Operand]:
        yield from self._source()
        yield Operand("x", self.shape.x, self.dtype)
        yield Operand("dw", self.shape.w, accumulator(self.dtype), "write")
        if self.bias:
            yield self._per_filter("db")._replace(access="write")
