"""Keeping a step that meets a bad label or index from changing any state afterwards."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pycnn.backends import Memory
from pycnn.compile.graph import Buffer, Step
from pycnn.compile.trace import Trace
from pycnn.dtypes import INTEGERS
from pycnn.problems import Map, Problem, Update
from pycnn.problems.base import FAULT, KEY


def can_fault(problem: Problem) -> bool:
    return FAULT in problem.operands


def stages(steps: Sequence[Step], state: set[Buffer]) -> list[list[Step]]:
    """For the CPU, where a look at the record is free: cut wherever state changes after a risk."""
    cut: list[list[Step]] = [[]]
    at_risk = False
    for step in steps:
        if at_risk and any(
            step in each.writers for each in state.intersection(step.buffers.values())
        ):
            cut.append([])
            at_risk = False
        cut[-1].append(step)
        at_risk |= can_fault(step.problem)
    return cut


def skipped_on_fault(problem: Problem) -> Problem:
    """For a GPU, which the host does not wait for: a write that is void once a fault is set."""
    return replace(problem, checked=True) if isinstance(problem, Update | Map) else problem


def raise_bad_index(trace: Trace, problem: Problem, numbers: Sequence[int]) -> None:
    """Tries a problem's indices at once, so that the Python after it does not run, as eagerly.

    It can do so if they are known already, or follow from known ones by elementwise ops.
    """
    device, memories = trace.device, []
    for operand, number in zip(problem.operands, numbers, strict=True):
        memory: Any = device.fault
        if operand.dtype in INTEGERS and operand.access == "read" and operand != KEY:
            if (memory := _known(trace, number, len(trace.steps))) is None:
                return
        elif operand != FAULT:
            memory = device.allocate(operand.nbytes)
        memories.append(memory)
    device.run(problem, *memories)
    device.raise_faults()


def _known(trace: Trace, number: int, before: int, depth: int = 4) -> Memory | None:
    for storage, outside in trace.outside.items():
        if outside == number:
            return None if number in trace.written else storage.memory
    for at in reversed(range(before if depth else 0)):
        problem, numbers = trace.steps[at]
        accesses = {
            op.access for op, n in zip(problem.operands, numbers, strict=True) if n == number
        }
        if accesses - {"read"}:
            if accesses != {"write"} or not isinstance(problem, Map):
                return None
            sources: list[Any] = [_known(trace, each, at, depth - 1) for each in numbers[:-1]]
            if any(source is None for source in sources):
                return None
            memory = trace.device.allocate(trace.forms[number][0])
            trace.device.run(problem, *sources, memory)
            return memory
    return None
