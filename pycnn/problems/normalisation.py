"""Batch norm and local response norm, over the channels of an (N, H, W, C) array."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import NamedTuple

from pycnn.dtypes import DType, accumulator, int64
from pycnn.problems.base import Operand, Part, Problem, Shape, problem, require_float
from pycnn.problems.expression import Builder, parse
from pycnn.problems.fusion import (
    after_unpooling,
    mapped,
    require_fusable,
    results_of,
    tensors_of,
    then_activate,
    then_pool,
)
from pycnn.problems.pooling import PoolShape
from pycnn.problems.window import Window


@problem
class _OverChannels(Problem):
    shape: Shape  # (N, H, W, C); a matrix is (N, 1, 1, C)
    dtype: DType

    def __post_init__(self) -> None:
        require_float("normalisation", self.dtype)

    @property
    def rows(self) -> int:
        return prod(self.shape[:3])

    @property
    def channels(self) -> int:
        return self.shape[3]

    def pool_shape(self, window: Window) -> PoolShape:
        return PoolShape(self.shape[0], self.channels, window)

    def _per_channel(self, name: str) -> Operand:
        return Operand(name, (self.channels,), accumulator(self.dtype))


@problem
class Moments(_OverChannels):
    """Each channel's mean and biased variance."""

    def declare(self) -> Iterator[Operand]:
        yield Operand("x", self.shape, self.dtype)
        for name in ("mean", "var"):
            yield self._per_channel(name)._replace(access="write")


@problem
class BatchNorm(_OverChannels):
    """y = activation(pool((x - mean) / sqrt(var + eps) * gamma + beta)).

    With a momentum, it also moves the running statistics towards mean and the unbiased variance.
    """

    eps: float = 1e-5
    momentum: float | None = None
    pool: Window | None = None  # of a max pool
    pool_key: str | None = None
    activation: str | None = None
    counted: bool = False  # it adds 1 to `count`, the number of batches seen

    def __post_init__(self) -> None:
        super().__post_init__()
        require_fusable(self.activation)

    def declare(self) -> Iterator[Operand]:
        pool = self.pool and self.pool_shape(self.pool)
        y = Operand("y", pool.y if pool else self.shape, self.dtype, "write")
        yield Operand("x", self.shape, self.dtype)
        yield from map(self._per_channel, ("mean", "var", "gamma", "beta"))
        yield from tensors_of(self.activation, y)
        if self.momentum is not None:
            for name in ("running_mean", "running_var"):
                yield self._per_channel(name)._replace(access="update")
        if self.counted:
            yield Operand("count", (1,), int64, "update")
        yield from results_of(self.activation, y)
        if pool:
            yield pool.mask._replace(access="write")

    def parts(self) -> tuple[Part, ...]:
        if self.activation:
            return then_activate(replace(self, activation=None), self.activation)
        if self.pool:
            rest = replace(self, pool=None, pool_key=None)
            return then_pool(rest, self.pool_shape(self.pool), self.dtype, self.pool_key)
        return ()


@problem
class BatchNormSums(_OverChannels):
    """The first half of batch norm's gradient: dgamma and dbeta.

    With an `activation_grad`, the gradient to sum is that expression of dy, and is stored as dx.
    It may read the batch norm's result as z, which is worked out again from x.
    """

    eps: float = 1e-5
    activation_grad: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_fusable(self.activation_grad, results=1, z=True)

    @property
    def reads_z(self) -> bool:
        return "z" in parse(self.activation_grad or "copy").names

    def declare(self) -> Iterator[Operand]:
        yield (dy := Operand("dy", self.shape, self.dtype))
        yield from tensors_of(self.activation_grad, dy)
        yield dy._replace(name="x")
        yield from map(self._per_channel, ("mean", "var", *("gamma", "beta") * self.reads_z))
        if self.activation_grad:
            yield dy._replace(name="dx", access="write")
        for name in ("dgamma", "dbeta"):
            yield self._per_channel(name)._replace(access="write")

    def overwritable(self) -> tuple[str, ...]:
        tensors = tensors_of(self.activation_grad, self.operands[0])
        return ("dy", *(each.name for each in tensors)) if self.activation_grad else ()

    def parts(self) -> tuple[Part, ...]:
        if not self.activation_grad:
            return ()
        builder, parsed = Builder(), parse(self.activation_grad)
        *inputs, z = (f"x{at}" for at in range(max(parsed.arity, 1) + 1))
        text = builder.text(*builder.inline(self.activation_grad, *inputs, z=z))
        again = Part(BatchNorm(self.shape, self.dtype, self.eps), {"y": "z"})
        return (
            *[again] * self.reads_z,
            Part(mapped(text, self.operand("dx")), {"x0": "dy", z: "z", "y": "dx"}),
            Part(replace(self, activation_grad=None), {"dy": "dx"}),
        )


@problem
class BatchNormGrad(_OverChannels):
    eps: float = 1e-5
    frozen: bool = False  # mean and var are constants rather than statistics of x
    pooled: Window | None = None  # dy is the gradient of that max pool, and comes with its mask
    summed: bool = False  # dgamma and dbeta are given, as BatchNormSums found them

    def declare(self) -> Iterator[Operand]:
        pool = self.pooled and self.pool_shape(self.pooled)
        sums = [self._per_channel(name) for name in ("dgamma", "dbeta")]
        yield Operand("dy", pool.y if pool else self.shape, self.dtype)
        if pool:
            yield pool.mask
        yield Operand("x", self.shape, self.dtype)
        yield from map(self._per_channel, ("mean", "var", "gamma"))
        if self.summed:
            yield from sums
        yield Operand("dx", self.shape, self.dtype, "write")
        if not self.summed:
            yield from (each._replace(access="write") for each in sums)

    def overwritable(self) -> tuple[str, ...]:
        return ("x",) if self.pooled else ("x", "dy")

    def parts(self) -> tuple[Part, ...]:
        if self.pooled:
            rest = replace(self, pooled=None)
            return after_unpooling(rest, self.pool_shape(self.pooled), self.dtype)
        if self.summed:
            return ()
        sums = BatchNormSums(self.shape, self.dtype, self.eps)
        return Part(sums, {}), Part(replace(self, summed=True), {})


class ResponseRule(NamedTuple):
    """As kernels/common/normalisation.h takes it."""

    size: int
    scale: float  # of the sum of squares
    beta: float
    k: float


@problem
class _LocalResponse(_OverChannels):
    size: int
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.size < 1:
            raise ValueError(f"local_response_norm: the size must be positive, not {self.size}.")

    @property
    def rule(self) -> ResponseRule:
        """A window of 2C - 1 already holds all C channels from each of them, so none is wider."""
        size = min(self.size, max(1, 2 * self.channels - 1))
        return ResponseRule(size, self.alpha / self.size, float(self.beta), float(self.k))


@problem
class LocalResponse(_LocalResponse):
    """y = x / (k + alpha / size * sum of x^2)^beta, over `size` channels from c - size // 2 on."""

    def declare(self) -> Iterator[Operand]:
        yield Operand("x", self.shape, self.dtype)
        yield Operand("y", self.shape, self.dtype, "write")


@problem
class LocalResponseGrad(_LocalResponse):
    def declare(self) -> Iterator[Operand]:
        yield Operand("dy", self.shape, self.dtype)
        yield Operand("x", self.shape, self.dtype)
        yield Operand("dx", self.shape, self.dtype, "write")
