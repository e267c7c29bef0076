"""What can be timed, with its inputs and the results that every implementation must give."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from pycnn.backends.plan import ceil_div
from pycnn.check import sample
from pycnn.core.precision import PRECISIONS
from pycnn.dtypes import Array, DType
from pycnn.problems import (
    Conv,
    ConvDgrad,
    ConvPass,
    ConvShape,
    ConvWgrad,
    Epilogue,
    Problem,
    Scatter,
    Shape,
)
from pycnn.problems.base import KEY
from pycnn.reference import Values, solve, tolerance

BLOCK = Epilogue(bias=True, pool=True, activation="relu")

# What the reference can do in a fraction of a second.
_REFERENCE_FLOPS, _REFERENCE_BYTES = 4e9, 2**24
# Outputs that add up over the batch.
_SUMS = ("dw", "db", "dgamma", "dbeta", "loss")
# Several times any last-level cache, and the most sets of buffers that may make it up.
_COLD_BYTES, _MAX_SETS = 2**28, 4096
_MAX_CALLS_IN_GRAPH = 64


class Setup(NamedTuple):
    device: str
    precision: str = "float32"
    algorithm: str = "auto"
    cold: bool = False

    @property
    def dtype(self) -> DType:
        return PRECISIONS[self.precision]

    @property
    def on_gpu(self) -> bool:
        return self.device.startswith("cuda")

    @property
    def simulated(self) -> bool:
        return self.device.startswith("sim")

    @property
    def tolerance(self) -> float:
        return tolerance(self.conv(Conv, ConvShape.dense(1, 1, 1)), self.dtype)

    @property
    def torch_default(self) -> Self:
        """How PyTorch convolves when it is given no settings."""
        return self._replace(precision="tf32" if self.on_gpu else "float32")

    def conv(self, kind: type[ConvPass], shape: ConvShape, **options: Any) -> ConvPass:
        return kind(shape, self.dtype, self.algorithm, self.precision == "tf32", **options)


@dataclass(frozen=True)
class Case:
    name: str
    pass_name: str
    setup: Setup

    @property
    def problems(self) -> tuple[Problem, ...]:
        """The work, where it is known beforehand."""
        return ()

    @property
    def sets(self) -> int:
        """How many sets of buffers the calls take in turn."""
        return 1

    @property
    def burst(self) -> int:
        """How many calls an implementation makes each time that it is asked for one."""
        return 1

    @property
    def cold(self) -> bool:
        """Whether a set of buffers has left the caches by its next turn."""
        return self.sets * sum(problem.traffic for problem in self.problems) >= _COLD_BYTES

    def prepare(self) -> tuple[Values, Values | None]:
        """The inputs, and the right results if the reference can give them."""
        raise NotImplementedError


@dataclass(frozen=True)
class Batched(Case):
    """A large batch repeats a miniature one, which is all that the reference has to solve."""

    copies: int

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return {each.name: each.shape for problem in self.problems for each in problem.operands}

    def is_repeated(self, name: str) -> bool:
        raise NotImplementedError

    def enlarged(self, name: str, miniature: Array) -> Array:
        return np.resize(miniature, self.shapes[name])

    def ends(self, name: str, output: Any) -> list[Any]:
        """The parts of an output that are checked: its first and last copy of the miniature."""
        if not self.is_repeated(name):
            return [output]
        rows = len(output) // self.copies
        return [output[:rows], output[-rows:]]

    def _scaled(self, solved: Values) -> Values:
        return {
            name: each * self.copies if name in _SUMS else each for name, each in solved.items()
        }


@dataclass(frozen=True)
class Kernel(Batched):
    """One problem, run straight on the device."""

    problem: Problem
    miniature: Problem

    @classmethod
    def of(
        cls, name: str, pass_name: str, setup: Setup, n: int, build: Callable[[int], Problem]
    ) -> Self:
        """`build` makes the problem for any batch size."""
        copies = count_copies(n, build)
        return cls(name, pass_name, setup, copies, build(n), build(n // copies))

    @property
    def problems(self) -> tuple[Problem, ...]:
        return (self.problem,)

    @property
    def sets(self) -> int:
        sets = ceil_div(_COLD_BYTES, self.problem.traffic)
        return sets if self.setup.cold and sets <= _MAX_SETS else 1

    @property
    def burst(self) -> int:
        """A GPU replays many short calls as one graph, or the launch would be what is timed."""
        if self.sets > 1 or not self.setup.on_gpu:
            return self.sets
        return min(_MAX_CALLS_IN_GRAPH, ceil_div(4 * _COLD_BYTES, self.problem.traffic))

    def is_repeated(self, name: str) -> bool:
        return self.miniature.operand(name).shape != self.shapes[name]

    def ends(self, name: str, output: Any) -> list[Any]:
        ends = super().ends(name, output)
        return ends[:1] if KEY in self.problem.operands else ends  # random numbers do not repeat

    def prepare(self) -> tuple[Values, Values]:
        values = _sample(self.miniature)
        if isinstance(self.problem, Scatter) and not self.problem.accumulate:
            # As after a pool, no two indices are equal.
            values["indices"] = values["indices"] % 4 + 4 * np.arange(self.problem.count)[:, None]
        solved = solve(self.miniature, values)
        names = [each.name for each in self.problem.operands if each.access != "read"]
        if isinstance(self.problem, Conv):  # a near tie may fall either way
            names = ["y"]
        return values, self._scaled({name: solved[name] for name in names})


@dataclass(frozen=True)
class Chain(Kernel):
    """One kernel's calls in a graph. In the pass `overlap`, each may start as the last ends."""

    LENGTH: ClassVar[int] = 20

    @property
    def sets(self) -> int:
        return 1

    @property
    def burst(self) -> int:
        return self.LENGTH


@dataclass(frozen=True)
class Layer(Batched):
    """A convolution and both its gradients through autograd.

    A block adds bias, ReLU and a 2x2 max pool, and is compiled; a plain layer is eager.
    """

    shape: ConvShape
    block: bool = False

    @classmethod
    def of(cls, name: str, setup: Setup, shape: ConvShape, block: bool = False) -> Self:
        copies = count_copies(shape.n, lambda n: setup.conv(Conv, shape._replace(n=n)))
        return cls(name, "compiled" if block else "eager", setup, copies, shape, block)

    @property
    def problems(self) -> tuple[Problem, ...]:
        return tuple(conv_passes(self.setup, self.shape, self.block).values())

    def is_repeated(self, name: str) -> bool:
        return name in ("y", "dx")

    def prepare(self) -> tuple[Values, Values]:
        miniature = self.shape._replace(n=self.shape.n // self.copies)
        forward, dgrad, wgrad = conv_passes(self.setup, miniature, self.block).values()
        values = _sample(forward) | {"dy": _sample(dgrad)["dy"]}
        solved = solve(forward, values)
        passed = {}
        if self.block:
            coarsest = max(self.setup.tolerance, self.setup.torch_default.tolerance)
            slack = 2 * coarsest * solved["y"].max()
            values["dy"][_undecided(solved["unpooled"], slack)] = 0
            passed = {"mask": solved["mask"], "dy": np.where(solved["y"] > 0, values["dy"], 0)}
        gradients = solve(dgrad, values | passed) | solve(wgrad, values | passed)
        kept: Values = {name: gradients[name] for name in ("dx", "dw", "db") if name in gradients}
        return values, self._scaled({"y": solved["y"], **kept})


def conv_passes(setup: Setup, shape: ConvShape, block: bool = False) -> dict[str, ConvPass]:
    return {
        "forward": setup.conv(Conv, shape, epilogue=BLOCK if block else Epilogue()),
        "dgrad": setup.conv(ConvDgrad, shape, pooled=block),
        "wgrad": setup.conv(ConvWgrad, shape, pooled=block, bias=block),
    }


def count_copies(n: int, build: Callable[[int], Problem]) -> int:
    """The fewest equal parts of a batch that are each small enough for the reference."""
    fixed = build(1).traffic
    for copies in (each for each in range(1, n) if n % each == 0):
        part = build(n // copies)
        if part.flops <= _REFERENCE_FLOPS and part.traffic - fixed <= _REFERENCE_BYTES:
            return copies
    return n


def _sample(problem: Problem) -> Values:
    values = sample(problem, np.random.default_rng(0))
    if "dy" in values:  # a peer may round a sum over the whole batch to float16
        values["dy"] = (values["dy"] / 16).astype(values["dy"].dtype)
    return values


def _undecided(unpooled: Array, slack: float) -> Array:
    """The pool's windows in which rounding could move the maximum, or change its sign."""
    n, h, w, c = unpooled.shape
    windows = unpooled[:, : h // 2 * 2, : w // 2 * 2].reshape(n, h // 2, 2, w // 2, 2, c)
    *_, second, best = np.sort(windows.transpose(2, 4, 0, 1, 3, 5).reshape(4, n, h // 2, -1, c), 0)
    return (best - second < slack) | (np.abs(best) < slack)
