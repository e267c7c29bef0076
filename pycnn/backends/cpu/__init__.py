"""The CPU back end: threaded SIMD kernels in the C++ extension."""

import os
import platform
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pycnn import _native
from pycnn.backends.cpu import (  # noqa: F401
    conv,
    elementwise,
    group_norm,
    indexing,
    normalisation,
    optimiser,
    pooling,
    random,
    resampling,
    rows,
    sampling,
)
from pycnn.backends.cpu.cores import default_threads
from pycnn.backends.cpu.planner import plan_for
from pycnn.backends.cpu.program import bound_program, reusable_program
from pycnn.backends.cpu.target import Plan, Target
from pycnn.backends.device import Call, Device, Slots
from pycnn.dtypes import Array
from pycnn.problems import Problem


class CpuDevice(Device):
    """Its memory is NumPy arrays of bytes, and its work is done by the time a call returns."""

    def __init__(self, instruction_set: str | None = None, threads: int | None = None) -> None:
        super().__init__("cpu")
        available = _native.instruction_sets()
        chosen = instruction_set or os.environ.get("PYCNN_ISA") or available[0]
        if chosen not in available:
            raise ValueError(
                f"This processor runs the instruction sets {available}, not {chosen!r}."
            )
        self.target = Target(chosen, threads or default_threads())

    def allocate(self, nbytes: int) -> Any:
        return _native.allocate(nbytes)

    def write(self, memory: Any, array: Array) -> None:
        np.copyto(memory.view(array.dtype).reshape(array.shape), array)

    def fetch(self, memory: Any) -> Array:
        return memory.copy()

    def plans(self, problem: Problem) -> Sequence[Plan]:
        return [plan_for(problem, self.target)]

    def prepare(self, problem: Problem, plan: Plan) -> Callable[..., None]:
        return reusable_program(problem, plan, self.target.threads).run

    def sequence(self, calls: Sequence[Call]) -> Callable[[], None]:
        return self.branched_sequence(calls)

    def branched_sequence(
        self, calls: Sequence[Call], movable: Sequence[Slots] = ()
    ) -> Callable[..., None]:
        """The calls run one by one, as each is shared among all threads."""
        plans = {problem: self.plan(problem) for problem in {call.problem for call in calls}}
        replay: Any = partial(bound_program(calls, plans, movable, self.target.threads).run)
        replay.kept_alive = list(calls)
        return replay

    def describe(self) -> dict[str, Any]:
        return {
            "name": _processor_name(),
            "instruction_set": self.target.instruction_set,
            "threads": self.target.threads,
        }


def _processor_name() -> str:
    listing = Path("/proc/cpuinfo")
    found = listing.exists() and re.search(r"model name\s*: (.*)", listing.read_text())
    return found[1] if found else platform.machine()
