"""Runs one problem on a device and compares every element with the reference."""

from math import prod
from typing import Any

import numpy as np

from pycnn.backends import Device, Plan
from pycnn.check.samples import sample
from pycnn.dtypes import Array, bfloat16
from pycnn.problems import BatchNorm, Conv, ConvWgrad, MaxPool, PoolIndices, Problem
from pycnn.reference import Values, relative_error, solve, tolerance
from pycnn.reference.elementwise import evaluate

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
    expected, pool = solve(problem, values), _inexact_pool(problem)
    coarse = _rounds_transforms(device, problem, plan)
    for overwrite in (None, *problem.overwritable()):
        results = execute(device, problem, values, plan, overwrite)
        for name, got in results.items():
            if pool and pool.key and got.shape == pool.shape.y and name != "mask":
                # A near tie of the keys need be none of the values.
                got = np.where(
                    results["mask"] == expected["mask"], got, expected[name].astype(got.dtype)
                )
            if pool and name == "mask":
                unpooled = expected.get("unpooled", values["x"])
                error = _mask_error(pool, got, unpooled, expected["mask"])
                allowed = tolerance(problem, pool.dtype)
            else:
                error = _error(got, expected[name])
                allowed = tolerance(problem, bfloat16 if coarse else got.dtype)
            if not error <= allowed:
                place = f" (written over {overwrite})" if overwrite else ""
                raise Mismatch(
                    f"{name}{place} is off by {error:.2e} (at most {allowed:.0e} is allowed) on "
                    f"{device}, with the plan {plan or device.plan(problem)} for {problem}"
                )


def _rounds_transforms(device: Device, problem: Problem, plan: Plan[Any] | None) -> bool:
    """Winograd rounds its factors to 16 bits again, which shows even in a float32 gradient."""
    narrow = isinstance(problem, ConvWgrad) and problem.dtype == bfloat16 and device.type == "cpu"
    return narrow and "winograd" in (plan or device.plan(problem)).name


def _error(got: Array, expected: Array) -> float:
    if got.dtype.kind == "i" and not np.array_equal(got, expected):
        return np.inf  # a 64-bit key has more digits than the float64 of relative_error
    return relative_error(got, expected)


def _inexact_pool(problem: Problem) -> MaxPool | None:
    """The problem's max pool, if that compares values which it has had to work out."""
    if isinstance(problem, Conv) and problem.epilogue.pool:
        return MaxPool(problem.shape.pool, problem.dtype, problem.epilogue.pool_key)
    if isinstance(problem, BatchNorm) and problem.pool:
        return MaxPool(problem.pool_shape(problem.pool), problem.dtype, problem.pool_key)
    return problem if isinstance(problem, MaxPool) and problem.key else None


def _mask_error(pool: MaxPool, mask: Array, unpooled: Array, expected: Array) -> float:
    """Rounding may break a near tie either way, so such a mask need only select a maximum."""
    if mask.max(initial=0) >= pool.shape.window.taps:
        return np.inf
    n, height, width, c = pool.shape.x
    keys = evaluate(pool.key or "copy", [unpooled])[0].reshape(n, height * width, c)
    places = (
        solve(PoolIndices(pool.shape), {"mask": each})["indices"] for each in (mask, expected)
    )
    pixels = prod(pool.shape.window.out)
    got, best = (np.take_along_axis(keys, at.reshape(n, pixels, c), 1) for at in places)
    return relative_error(got, best)
