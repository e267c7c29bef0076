"""What every problem declares: its operands, its cost and, if it is fused, its parts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from math import prod
from typing import Literal, NamedTuple, TypeVar, dataclass_transform

from pycnn.dtypes import FLOATS, DType, int64

Shape = tuple[int, ...]


class Operand(NamedTuple):
    """A dense buffer. Its shape is in storage order, so images are (N, H, W, C)."""

    name: str
    shape: Shape
    dtype: DType
    access: Literal["read", "update", "write"] = "read"

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


# The key of one draw from the random generator.
KEY = Operand("key", (), int64)
# A record of the first out-of-range index: (bound, index), or zeros.
FAULT = Operand("fault", (2,), int64, "update")
# The index by which a loss records a probability that is out of range.
BAD_PROBABILITY = -(3 << 60)


class Part(NamedTuple):
    """One piece of a fused problem. Its operands keep their names, but for those in `aliases`."""

    problem: "Problem"
    aliases: dict[str, str]

    def name_of(self, operand: Operand) -> str:
        return self.aliases.get(operand.name, operand.name)


@dataclass(frozen=True)
class Problem:
    """A unit of work: shapes, types and options, validated when built and free of any device."""

    def declare(self) -> Iterator[Operand]:
        """The operands in calling order: read, then updated, then written."""
        raise NotImplementedError

    def parts(self) -> tuple[Part, ...]:
        """Simpler problems that do the same work in turn; none unless this one is fused."""
        return ()

    def overwritable(self) -> tuple[str, ...]:
        """Inputs, each read just where it would be written, that may be the first output too."""
        return ()

    @cached_property
    def operands(self) -> tuple[Operand, ...]:
        return tuple(self.declare())

    @cached_property
    def inputs(self) -> tuple[Operand, ...]:
        return tuple(operand for operand in self.operands if operand.access != "write")

    @cached_property
    def outputs(self) -> tuple[Operand, ...]:
        return tuple(operand for operand in self.operands if operand.access == "write")

    def operand(self, name: str) -> Operand:
        return {operand.name: operand for operand in self.operands}[name]

    @property
    def flops(self) -> int:
        """Arithmetic of the plain algorithm; zero where memory traffic is the cost."""
        return 0

    @property
    def traffic(self) -> int:
        """Bytes moved if every operand is touched once."""
        return sum(each.nbytes * (2 if each.access == "update" else 1) for each in self.operands)

    @cached_property
    def _hash(self) -> int:
        return hash((type(self), *(getattr(self, field.name) for field in fields(self))))

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        """Saved runs name problems by it, so a field with `repr=False` shows only if it is set."""
        values = ((each, getattr(self, each.name)) for each in fields(self))
        shown = (f"{f.name}={value!r}" for f, value in values if f.repr or value != f.default)
        return f"{type(self).__name__}({', '.join(shown)})"


P = TypeVar("P", bound=Problem)


@dataclass_transform(frozen_default=True)
def problem(cls: type[P]) -> type[P]:
    """A frozen dataclass that hashes its fields once, as every eager call looks it up."""
    cls.__hash__ = Problem.__hash__  # type: ignore[method-assign]
    return dataclass(frozen=True, repr=False)(cls)


def require_float(op: str, dtype: DType) -> None:
    if dtype not in FLOATS:
        raise TypeError(f"{op}: needs floating-point values, not {dtype}. Convert with .float().")


def require_fields(owner: object, rules: Mapping[str, tuple[object, str]]) -> None:
    """`rules` gives for each field whether it is right, and what it must be."""
    for name, (holds, rule) in rules.items():
        if not holds:
            raise ValueError(f"{name} must be {rule}, not {getattr(owner, name)!r}.")
