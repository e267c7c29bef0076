"""Batch norm and local response norm, over the channels of an (N, H, W, C) array."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import NamedTuple

from pycnn.dtypes import DType, accumulator
from pycnn.problems.base import Operand, Part, Problem, Shape, problem, require_float
from pycnn.problems.fusion import after_unpooling, require_fusable, then_activate, then_pool
from pycnn.problems.pooling import PoolShape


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

    @property
    def pool_shape(self) -> PoolShape:
        n, h, w, c = self.shape
        return PoolShape.two_by_two(n, (h, w), c)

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
    """y = activation(pool((x - mean) / sqrt(var + eps) * gamma + beta + residual)).

    With a momentum, it also moves the running statistics towards mean and the unbiased variance.
    """

    eps: float = 1e-5
    momentum: float | None = None
    residual: bool = False
    pool: bool = False
    activation: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_fusable(self.activation)

    def declare(self) -> Iterator[Operand]:
        yield Operand("x", self.shape, self.dtype)
        yield from map(self._per_channel, ("mean", "var", "gamma", "beta"))
        if self.residual:
            yield Operand("residual", self.shape, self.dtype)
        if self.momentum is not None:
            for name in ("running_mean", "running_var"):
                yield self._per_channel(name)._replace(access="update")
        yield Operand("y", self.pool_shape.y if self.pool else self.shape, self.dtype, "write")
        if self.pool:
            yield self.pool_shape.mask._replace(access="write")

    def parts(self) -> tuple[Part, ...]:
        if self.activation:
            return then_activate(replace(self, activation=None), self.activation)
        if self.pool:
            return then_pool(replace(self, pool=False), self.pool_shape, self.dtype)
        return ()


@problem
class BatchNormGrad(_OverChannels):
    eps: float = 1e-5
    frozen: bool = False  # mean and var are constants rather than statistics of x
    pooled: bool = False  # dy is the gradient of a 2x2 max pool that followed, with its mask

    def declare(self) -> Iterator[Operand]:
        yield Operand("dy", self.pool_shape.y if self.pooled else self.shape, self.dtype)
        if self.pooled:
            yield self.pool_shape.mask
        yield Operand("x", self.shape, self.dtype)
        yield from map(self._per_channel, ("mean", "var", "gamma"))
        yield Operand("dx", self.shape, self.dtype, "write")
        for name in ("dgamma", "dbeta"):
            yield self._per_channel(name)._replace(access="write")

    def overwritable(self) -> tuple[str, ...]:
        return ("x",) if self.pooled else ("x", "dy")

    def parts(self) -> tuple[Part, ...]:
        if self.pooled:
            return after_unpooling(replace(self, pooled=False), self.pool_shape, self.dtype)
        return ()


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
