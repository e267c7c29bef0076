"""Finds the reference function of a problem, and composes those of a fused one."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from pycnn.dtypes import FLOATS, Array
from pycnn.problems import Problem

Values = dict[str, Array]
Function = TypeVar("Function", bound=Callable[..., Values])

_FUNCTIONS: dict[type[Problem], Callable[..., Values]] = {}


def reference_for(kind: type[Problem]) -> Callable[[Function], Function]:
    """Registers a function of a problem and its inputs, by name, that returns what it changes."""

    def register(function: Function) -> Function:
        _FUNCTIONS[kind] = function
        return function

    return register


def solve(problem: Problem, values: Values) -> Values:
    """What a problem updates and writes, in float64; for a fused one, its intermediates too."""
    inputs: dict[str, Any] = {}
    for operand in problem.inputs:
        dtype = np.float64 if operand.dtype in FLOATS else operand.dtype
        inputs[operand.name] = np.array(values[operand.name], dtype).reshape(operand.shape)
    if parts := problem.parts():
        results: Values = {}
        for part in parts:
            known = inputs | results
            given = {each.name: known[part.name_of(each)] for each in part.problem.inputs}
            solved = solve(part.problem, given)
            results |= {part.aliases.get(name, name): value for name, value in solved.items()}
    else:
        with np.errstate(all="ignore"):  # infinities and NaNs are results like any other
            results = _FUNCTIONS[type(problem)](problem, **inputs)
    shapes = {operand.name: operand.shape for operand in problem.operands}
    return {
        name: np.reshape(value, shapes.get(name, np.shape(value)))
        for name, value in results.items()
    }
