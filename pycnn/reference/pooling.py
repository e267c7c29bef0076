"""Pooling, one window at a time."""

from collections.abc import Iterator

import numpy as np

from pycnn.dtypes import Array
from pycnn.problems import (
    AvgPool,
    AvgPoolGrad,
    MaxPool,
    MaxPoolGrad,
    PoolIndices,
    Window,
)
from pycnn.reference.elementwise import evaluate
from pycnn.reference.registry import Values, reference_for


def _windows(window: Window) -> Iterator[tuple[int, int, list[tuple[int, int, int]]]]:
    """Each output pixel, with the (tap, row, column) of the real pixels in its window."""
    rows, cols = window
    for p, q in np.ndindex(window.out):
        yield (
            p,
            q,
            [(r * cols.taps + s, h, w) for r, h in rows.inside(p) for s, w in cols.inside(q)],
        )


@reference_for(MaxPool)
def max_pool(problem: MaxPool, x: Array) -> Values:
    keys = np.broadcast_to(evaluate(problem.key or "copy", [x])[0], x.shape)
    y, best = np.zeros((2, *problem.shape.y))
    mask = np.zeros(problem.shape.y, int)
    for p, q, taps in _windows(problem.shape.window):
        for tap, h, w in taps:
            key = keys[:, h, w]
            wins = (key > best[:, p, q]) | np.isnan(key) | (tap == taps[0][0])
            for kept, found in ((best, key), (y, x[:, h, w]), (mask, tap)):
                kept[:, p, q] = np.where(wins, found, kept[:, p, q])
    return {"y": y, "mask": mask}


@reference_for(MaxPoolGrad)
def max_pool_grad(problem: MaxPoolGrad, dy: Array, mask: Array) -> Values:
    dx = np.zeros(problem.shape.x)
    for p, q, taps in _windows(problem.shape.window):
        for tap, h, w in taps:
            dx[:, h, w] += np.where(mask[:, p, q] == tap, dy[:, p, q], 0)
    return {"dx": dx}


@reference_for(PoolIndices)
def pool_indices(problem: PoolIndices, mask: Array) -> Values:
    indices = np.zeros(mask.shape, int)
    for p, q, taps in _windows(problem.shape.window):
        for tap, h, w in taps:
            indices[:, p, q][mask[:, p, q] == tap] = h * problem.shape.window.cols.size + w
    return {"indices": indices}


def _divisor(problem: AvgPool | AvgPoolGrad, p: int, q: int, pixels: int) -> int:
    if problem.divisor != "padded":
        return pixels if problem.divisor == "pixels" else problem.divisor
    rows, cols = (
        min(axis.length(o), axis.size + axis.pad - axis.start(o))
        for axis, o in zip(problem.shape.window, (p, q), strict=True)
    )
    return rows * cols


@reference_for(AvgPool)
def avg_pool(problem: AvgPool, x: Array) -> Values:
    y = np.zeros(problem.shape.y)
    for p, q, taps in _windows(problem.shape.window):
        y[:, p, q] = sum(x[:, h, w] for _, h, w in taps) / _divisor(problem, p, q, len(taps))
    return {"y": y}


@reference_for(AvgPoolGrad)
def avg_pool_grad(problem: AvgPoolGrad, dy: Array) -> Values:
    dx = np.zeros(problem.shape.x)
    for p, q, taps in _windows(problem.shape.window):
        for _, h, w in taps:
            dx[:, h, w] += dy[:, p, q] / _divisor(problem, p, q, len(taps))
    return {"dx": dx}
