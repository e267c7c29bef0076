"""Recorded work as plain data, by which programs are cached."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

from pycnn.backends import Device
from pycnn.core.storage import CACHED, Storage
from pycnn.dtypes import DType
from pycnn.problems import Map, Problem, View
from pycnn.problems.base import FAULT

FAULT_RECORD = 0  # the number of the buffer that stands for the running thread's


class Trace:
    """Problems in order, on buffers that are numbered as they first appear."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.steps: list[tuple[Problem, tuple[int, ...]]] = []
        self.forms: list[tuple[int, DType]] = [(FAULT.nbytes, FAULT.dtype)]  # bytes and type
        self.outside: dict[Storage, int] = {}  # the buffers that have memory already
        self.written: set[int] = set()  # those of them that a step changes

    def new_buffer(self, nbytes: int, dtype: DType) -> int:
        self.forms.append((nbytes, dtype))
        return len(self.forms) - 1

    def split_constants(self) -> tuple[Any, list[float]]:
        """All that decides a program but for the Python numbers in elementwise ops; and those."""
        structure = []
        constants: list[float] = []
        for problem, numbers in self.steps:
            outline, own = _outline(problem) if type(problem) is Map else (problem, ())
            structure.append((outline, numbers))
            constants += own
        return (self.device, tuple(structure), tuple(self.outside.values())), constants


@lru_cache(4 * CACHED)
def _outline(problem: Map) -> tuple[Any, tuple[float, ...]]:
    views = tuple(arg if isinstance(arg, View) else None for arg in problem.args)
    constants = tuple(arg for arg in problem.args if not isinstance(arg, View))
    if not constants:
        return problem, ()
    return (problem.op, problem.shape, views, problem.result, problem.arithmetic), constants


class Ends(NamedTuple):
    """The buffers through which a trace meets its caller."""

    inputs: tuple[int, ...]  # outside, but others at each call
    results: tuple[int, ...]
    # Of a function whose backward pass is a second program:
    backward_from: int | None = None  # the first step of that
    seeds: tuple[int, ...] = ()  # the gradients that it is given
    inference: bool = False  # whether its products were all made under no_grad
