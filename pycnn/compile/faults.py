"""Keeping a step that meets a bad label or index from changing any state afterwards."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from pycnn.backends import Memory
from pycnn.compile.graph import Buffer, Step
from pycnn.compile.trace import Trace
from pycnn.dtypes import INTEGERS
from pycnn.problems import Map, Operand, Problem, Update
from pycnn.problems.base import FAULT, KEY

_MAX_DEPTH = 4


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

    It can do so if they are known already, or follow from known values by a few cheap ops.
    """
    if _try(trace, problem, numbers, len(trace.steps), _MAX_DEPTH, _is_index) is not None:
        trace.device.raise_faults()


def _is_index(operand: Operand) -> bool:
    return operand.access == "read" and operand.dtype in INTEGERS and operand != KEY


def _is_input(operand: Operand) -> bool:
    return operand.access != "write"


def _try(
    trace: Trace,
    problem: Problem,
    numbers: Sequence[int],
    at: int,
    depth: int,
    matters: Callable[[Operand], bool],
) -> list[Memory] | None:
    """Runs a step aside, on the true values of the operands that matter, if those can be had."""
    memories: list[Any] = []
    for operand, number in zip(problem.operands, numbers, strict=True):
        if operand == FAULT:
            memories.append(trace.device.fault)
        elif not matters(operand):
            memories.append(trace.device.allocate(operand.nbytes))
        elif operand.access == "read" and (known := _value(trace, number, at, depth)) is not None:
            memories.append(known)
        else:
            return None
    trace.device.run(problem, *memories)
    return memories


def _value(trace: Trace, number: int, before: int, depth: int) -> Memory | None:
    for storage, outside in trace.outside.items():
        if outside == number:
            return None if number in trace.written else storage.memory
    for at in reversed(range(before if depth else 0)):
        problem, numbers = trace.steps[at]
        for place, operand in enumerate(problem.operands):
            if numbers[place] == number and operand.access != "read":
                if problem.flops:
                    return None
                memories = _try(trace, problem, numbers, at, depth - 1, _is_input)
                return memories[place] if memories else None
    return None
