"""Judges results. The checks, the GPU's trials and the benchmarks all give their verdicts here."""

from collections.abc import Iterable
from math import prod

import numpy as np

from pycnn.dtypes import Array, DType
from pycnn.problems import BatchNorm, Conv, MaxPool, PoolIndices, Problem
from pycnn.reference.accuracy import relative_error, tolerance
from pycnn.reference.elementwise import evaluate
from pycnn.reference.registry import Values, solve


def first_excess(errors: Iterable[tuple[str, float, float]], source: str) -> str | None:
    """Given each output's name, error and limit, words for the first that is not within it."""
    for name, error, allowed in errors:
        if not error <= allowed:
            return f"{name} differs from {source} by {error:.1e} (limit {allowed:.0e})"
    return None


def mismatch(
    problem: Problem,
    inputs: Values,
    results: Values,
    expected: Values,
    rounded_to: DType | None = None,
) -> str | None:
    """How the results differ from the reference's by more than is allowed, if they do.

    Each is held to the limit of its own type, or else of a coarser one that it was `rounded_to`.
    """
    pool = _inexact_pool(problem)

    def judged(name: str, got: Array) -> tuple[str, float, float]:
        if pool and name == "mask":
            unpooled = expected.get("unpooled", inputs["x"])
            error = _mask_error(pool, got, unpooled, expected["mask"])
            return name, error, tolerance(problem, pool.dtype)
        if pool and pool.key and got.shape == pool.shape.y:
            # A near tie of the keys need be none of the values.
            same = results["mask"] == expected["mask"]
            got = np.where(same, got, expected[name].astype(got.dtype))
        dtype = got.dtype if rounded_to is None else rounded_to
        return name, _error(got, expected[name]), tolerance(problem, dtype)

    return first_excess(map(judged, results, results.values()), "the reference")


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
