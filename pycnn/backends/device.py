"""What every device offers: memory, and running problems on it."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from pycnn.backends.plan import Plan
from pycnn.dtypes import Array, DType
from pycnn.problems import Problem, Shape
from pycnn.problems.base import BAD_PROBABILITY, FAULT

# Constants are part of a problem, so a long run can meet any number of them.
_MAX_PREPARED = 4096


class Memory(Protocol):
    """Bytes on a device. A slice that starts at a multiple of ALIGNMENT is memory too."""

    @property
    def nbytes(self) -> int: ...

    def __getitem__(self, span: slice, /) -> Self: ...


class Call(NamedTuple):
    problem: Problem
    buffers: tuple[Memory, ...]  # one for each of the problem's operands


# Where a buffer is used in a sequence: the numbers of calls, each with that of its operand.
Slots = Sequence[tuple[int, int]]


class _PerThread(threading.local):
    fault: Memory | None = None


class Device(ABC):
    """Work may run asynchronously, but always in the order in which it was asked for."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.type = name.partition(":")[0]
        self._prepared: dict[Problem, Callable[..., None]] = {}
        self._per_thread = _PerThread()

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"device({self.name!r})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    @abstractmethod
    def allocate(self, nbytes: int) -> Memory:
        """Memory with arbitrary contents, freed when its last reference goes."""

    @abstractmethod
    def write(self, memory: Memory, array: Array) -> None:
        """Stores an array of the memory's size in row-major order, whatever its strides."""

    @abstractmethod
    def fetch(self, memory: Memory) -> Array:
        """A copy of the memory's bytes on the host, once earlier work is done."""

    @abstractmethod
    def plans(self, problem: Problem) -> Sequence[Plan[Any]]:
        """Every way to solve a problem, likeliest best first. ValueError says why there is none."""

    @abstractmethod
    def prepare(self, problem: Problem, plan: Plan[Any]) -> Callable[..., None]:
        """A function that runs a plan, given one Memory for each of the problem's operands."""

    @abstractmethod
    def sequence(self, calls: Sequence[Call]) -> Callable[[], None]:
        """A function that replays the calls as one unit. It keeps their memory alive."""

    @abstractmethod
    def branched_sequence(
        self, calls: Sequence[Call], movable: Sequence[Slots] = ()
    ) -> Callable[..., None]:
        """As `sequence`, but calls may run side by side unless one changes what the other uses.

        Each replay is given a Memory to stand in for each `movable` buffer. It needs only
        16-byte alignment, and must overlap no other buffer unless both are only read.
        """

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Facts about the hardware and its software, for reports."""

    def plan(self, problem: Problem) -> Plan[Any]:
        """The plan that `run` and `sequence` use."""
        return self.plans(problem)[0]

    def run(self, problem: Problem, *buffers: Memory) -> None:
        prepared = self._prepared.get(problem)
        if prepared is None:
            if len(self._prepared) >= _MAX_PREPARED:
                self.forget_plans()
            prepared = self._prepared[problem] = self.prepare(problem, self.plan(problem))
        prepared(*buffers)

    def forget_plans(self) -> None:
        """Makes `run` plan afresh, after a change to a setting that plans depend on."""
        self._prepared.clear()

    def upload(self, array: Array) -> Memory:
        memory = self.allocate(array.nbytes)
        self.write(memory, array)
        return memory

    def read(self, memory: Memory, shape: Shape, dtype: DType) -> Array:
        self.raise_faults()
        return self.fetch(memory).view(dtype).reshape(shape)

    def synchronize(self) -> None:
        """Waits for all work so far."""
        self.raise_faults()

    def seconds(self, work: Callable[[], object]) -> float:
        """How long the device takes over what `work` gives it."""
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    @property
    def fault(self) -> Memory:
        """The memory to pass for a problem's `fault` operand. Each thread has its own."""
        if self._per_thread.fault is None:
            self._per_thread.fault = self.upload(np.zeros(FAULT.shape, FAULT.dtype))
        return self._per_thread.fault

    def raise_faults(self) -> None:
        """Raises, once, the error that a kernel has recorded for this thread, if any."""
        if (fault := self._per_thread.fault) is None:
            return
        bound, index = self.fetch(fault).view(FAULT.dtype).tolist()
        if bound:
            self.write(fault, np.zeros(FAULT.shape, FAULT.dtype))
            if index == BAD_PROBABILITY:
                raise RuntimeError(
                    "binary_cross_entropy: an input or a target is NaN or not from 0 to 1. "
                    "For logits, use binary_cross_entropy_with_logits."
                )
            raise IndexError(
                f"The label or index {index} is out of range: it must be from 0 to {bound - 1}."
            )
