"""Runs one problem on a device and compares every element with the reference."""

from typing import Any

import numpy as np

from pycnn.backends import Device, Plan
from pycnn.check.samples import sample
from pycnn.dtypes import bfloat16
from pycnn.problems import ConvWgrad, Problem
from pycnn.reference import Values, mismatch, solve

# As a float of any width these bytes are a NaN, so an element that is never written fails.
_POISON = 0xFF


class Mismatch(AssertionError):
    """A kernel's result differs from the reference's."""


def execute(
    device: Device,
    problem: Problem,
    values: Values,
    plan: Plan[Any] | None = None,
    overwrite: str | None = None,
) -> Values:
    """What the device updates and writes, by the given plan or else its own choice.

    `overwrite` names an input whose buffer is to take the first output.
    """
    buffers = {
        operand.name: device.upload(
            np.full(operand.nbytes, _POISON, np.uint8)
            if operand.access == "write"
            else np.asarray(values[operand.name], operand.dtype).reshape(operand.shape)
        )
        for operand in problem.operands
    }
    if overwrite:
        buffers[problem.outputs[0].name] = buffers[overwrite]
    if plan is None:
        device.run(problem, *buffers.values())
    else:
        device.prepare(problem, plan)(*buffers.values())
    return {
        operand.name: device.read(buffers[operand.name], operand.shape, operand.dtype)
        for operand in problem.operands
        if operand.access != "read"
    }


def verify(
    device: Device, problem: Problem, plan: Plan[Any] | None = None, values: Values | None = None
) -> None:
    """Raises Mismatch unless the device agrees with the reference on `values`, or on a sample."""
    if values is None:
        values = sample(problem, np.random.default_rng(0))
    expected = solve(problem, values)
    rounded_to = bfloat16 if _rounds_transforms(device, problem, plan) else None
    for overwrite in (None, *problem.overwritable()):
        results = execute(device, problem, values, plan, overwrite)
        if found := mismatch(problem, values, results, expected, rounded_to):
            place = f", written over {overwrite}," if overwrite else ""
            chosen = plan or device.plan(problem)
            raise Mismatch(f"{found}{place} on {device}, with the plan {chosen} for {problem}")


def _rounds_transforms(device: Device, problem: Problem, plan: Plan[Any] | None) -> bool:
    """Winograd rounds its factors to 16 bits again, which shows even in a float32 gradient."""
    narrow = isinstance(problem, ConvWgrad) and problem.dtype == bfloat16 and device.type == "cpu"
    return narrow and "winograd" in (plan or device.plan(problem)).name
