"""One optimiser step over a whole group of parameters."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple, Self

from pycnn.dtypes import DType, accumulator, float32, float64, int64
from pycnn.problems.base import FAULT, Operand, Problem, problem, require_float

Rule = Literal["sgd", "momentum", "nesterov", "adam", "adamw"]
# The running averages that each rule keeps for a parameter.
MOMENTS: dict[Rule, tuple[str, ...]] = {
    "sgd": (),
    "momentum": ("m",),
    "nesterov": ("m",),
    "adam": ("m", "v"),
    "adamw": ("m", "v"),
}


class Settings(NamedTuple):
    """The `settings` operand. It lives on the device, so a recorded step sees a new rate."""

    rate: float
    weight_decay: float = 0.0
    beta1: float = 0.0  # SGD's momentum
    beta2: float = 0.0  # SGD's dampening
    eps: float = 0.0


@problem
class Update(Problem):
    """Moves each `param<i>` along `grad<i>` as PyTorch would, and adds one to `steps<i>`."""

    rule: Rule
    sizes: tuple[int, ...]
    dtype: DType
    guarded: bool = False  # nothing changes unless the scalar `guard` is finite
    weight_copy: DType | None = None  # the type of the copies that are kept current
    copied: tuple[int, ...] = ()  # the parameters that have one
    checked: bool = False  # nothing changes while the `fault` record is set

    def __post_init__(self) -> None:
        require_float("optimiser", self.dtype)

    def only(self, numbers: Sequence[int]) -> tuple[Self, dict[str, str]]:
        """The step of just those parameters, and for each of its operands the name here."""
        copied = tuple(at for at, number in enumerate(numbers) if number in self.copied)
        part = replace(self, sizes=tuple(self.sizes[number] for number in numbers), copied=copied)
        names = {}
        for name, *_ in part.operands:
            kind = name.rstrip("0123456789")
            names[name] = name if kind == name else f"{kind}{numbers[int(name[len(kind) :])]}"
        return part, names

    def declare(self) -> Iterator[Operand]:
        yield Operand("settings", (len(Settings._fields),), float64)
        if self.guarded:
            yield Operand("guard", (), float32)
        if self.checked:
            yield FAULT._replace(access="read")
        for i, size in enumerate(self.sizes):
            yield Operand(f"grad{i}", (size,), self.dtype)
        for i, size in enumerate(self.sizes):
            yield Operand(f"param{i}", (size,), self.dtype, "update")
            yield Operand(f"steps{i}", (), int64, "update")
            for moment in MOMENTS[self.rule]:
                yield Operand(f"{moment}{i}", (size,), accumulator(self.dtype), "update")
        if self.weight_copy is not None:
            for i in self.copied:
                yield Operand(f"weight_copy{i}", (self.sizes[i],), self.weight_copy, "update")
