"""The counter-based generator: element i depends only on a key and on i, on every device."""

from collections.abc import Iterator
from math import inf, isfinite
from typing import NamedTuple, Self

import ml_dtypes
import numpy as np

from pycnn.dtypes import DType, int64
from pycnn.problems.base import KEY, Operand, Part, Problem, problem, require_float
from pycnn.problems.elementwise import Map

# A random number has 24 bits, so a probability is a threshold out of this many.
CHANCES = 2**24


class Cast(NamedTuple):
    size: int
    source: DType
    result: DType


@problem
class Draw(Problem):
    """Makes the next key from a generator's (seed, count of draws), and counts the draw."""

    count: int = 1  # of keys: `key`, then `key1` and so on
    cast: Cast | None = None  # of floats from x0 to y, which only shares the launch

    @property
    def keys(self) -> list[str]:
        return [f"{KEY.name}{at or ''}" for at in range(self.count)]

    def declare(self) -> Iterator[Operand]:
        cast = Map.dense("copy", *self.cast).operands if self.cast else ()
        yield from cast[:1]
        yield Operand("generator", (2,), int64, "update")
        yield from (KEY._replace(name=name, access="write") for name in self.keys)
        yield from cast[1:]

    def parts(self) -> tuple[Part, ...]:
        draws = tuple(Part(Draw(), {KEY.name: name}) for name in self.keys)
        if self.cast:
            return *draws, Part(Map.dense("copy", *self.cast), {})
        return draws if self.count > 1 else ()


@problem
class Dropout(Problem):
    """Drops element i if random(key, i) < threshold. With the same key it is its own gradient."""

    size: int
    dtype: DType
    rate: float

    def __post_init__(self) -> None:
        require_float("dropout", self.dtype)
        if not 0 <= self.rate <= 1:
            raise ValueError(f"dropout: the probability must be from 0 to 1, not {self.rate}.")

    @property
    def threshold(self) -> int:
        return round(self.rate * CHANCES)

    @property
    def scale(self) -> float:
        return 1 / (1 - self.rate) if self.rate < 1 else 0.0

    def declare(self) -> Iterator[Operand]:
        yield Operand("x", (self.size,), self.dtype)
        yield KEY
        yield Operand("y", (self.size,), self.dtype, "write")


class RandomScaling(NamedTuple):
    shift: float
    scale: float
    limit: float = inf


@problem
class Random(Problem):
    """y = min(shift + scale * z, limit), with z standard normal or else uniform in [0, 1)."""

    size: int
    dtype: DType
    is_normal: bool
    scaling: RandomScaling

    def __post_init__(self) -> None:
        require_float("random numbers", self.dtype)

    @classmethod
    def uniform(cls, size: int, dtype: DType, low: float = 0.0, high: float = 1.0) -> Self:
        """In [low, high), also after rounding to the type."""
        require_float("random numbers", dtype)
        largest = float(ml_dtypes.finfo(dtype).max)
        if not (-largest <= low <= high <= largest and high - low <= largest):
            raise ValueError(f"uniform: {low} to {high} is not a rising range that {dtype} holds.")
        below = np.nextafter(np.array(high, dtype), np.array(low, dtype))
        return cls(size, dtype, False, RandomScaling(float(low), float(high - low), float(below)))

    @classmethod
    def normal(cls, size: int, dtype: DType, mean: float = 0.0, std: float = 1.0) -> Self:
        if not (isfinite(mean) and 0 <= std < inf):
            raise ValueError(f"normal: needs a finite mean and std >= 0, not {mean} and {std}.")
        return cls(size, dtype, True, RandomScaling(float(mean), float(std)))

    def declare(self) -> Iterator[Operand]:
        yield KEY
        yield Operand("y", (self.size,), self.dtype, "write")


@problem
class RandomIntegers(Problem):
    """Uniform in [low, high). For a range of exactly 2^32, no two of the first 2^32 are equal."""

    size: int
    low: int
    high: int

    def __post_init__(self) -> None:
        if not -(2**63) <= self.low < self.high <= 2**63 or self.high - self.low == 2**64:
            raise ValueError(f"randint: {self.low} to {self.high} is not a rising range of int64.")

    def declare(self) -> Iterator[Operand]:
        yield KEY
        yield Operand("y", (self.size,), int64, "write")
