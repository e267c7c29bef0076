"""Group norm. Instance norm has a group for each channel, and layer norm one pixel and group."""

from collections.abc import Iterator

from pycnn.dtypes import DType, accumulator
from pycnn.problems.base import Operand, Part, Problem, Shape, problem, require_float
from pycnn.problems.rows import Reduce


@problem
class _Grouped(Problem):
    """Each image has statistics of its own for each group of neighbouring channels."""

    images: int
    pixels: int
    channels: int
    groups: int
    dtype: DType
    eps: float = 1e-5

    def __post_init__(self) -> None:
        require_float("normalisation", self.dtype)
        if min(self.pixels, self.channels, self.groups) < 1 or self.channels % self.groups:
            raise ValueError(f"group_norm: {self.shape} cannot form {self.groups} groups.")

    @property
    def shape(self) -> Shape:
        return self.images, self.pixels, self.channels

    @property
    def is_layer_norm(self) -> bool:
        return self.pixels == self.groups == 1

    def _per_channel(self, name: str) -> Operand:
        return Operand(name, (self.channels,), accumulator(self.dtype))

    def _statistics(self) -> Iterator[Operand]:
        for name in ("mean", "var"):
            yield Operand(name, (self.images, self.groups), accumulator(self.dtype))


@problem
class GroupNorm(_Grouped):
    """y = (x - mean) / sqrt(var + eps) * gamma + beta, with the biased variance."""

    def declare(self) -> Iterator[Operand]:
        yield Operand("x", self.shape, self.dtype)
        yield from map(self._per_channel, ("gamma", "beta"))
        yield Operand("y", self.shape, self.dtype, "write")
        yield from (each._replace(access="write") for each in self._statistics())


@problem
class GroupNormGrad(_Grouped):
    def declare(self) -> Iterator[Operand]:
        for name in ("dy", "x"):
            yield Operand(name, self.shape, self.dtype)
        yield from self._statistics()
        yield self._per_channel("gamma")
        yield Operand("dx", self.shape, self.dtype, "write")
        for name in ("dgamma", "dbeta"):
            yield self._per_channel(name)._replace(access="write")

    def totalling(self, rows: int) -> list[Part]:
        """How a plan adds up the rows that it has left in its scratch `dgammas` and `dbetas`."""
        total = Reduce(1, rows, self.channels, accumulator(self.dtype), "sum")
        return [Part(total, {"x": f"{name}s", "y": name}) for name in ("dgamma", "dbeta")]
