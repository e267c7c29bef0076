"""The textbook loop nests, compiled by Numba: threaded, with channels innermost to vectorise."""

import numpy as np
from numba import njit, prange

from pycnn.bench.cases import Kernel
from pycnn.bench.implementations.trials import Trial, on_host
from pycnn.dtypes import Array
from pycnn.problems import (
    Axis,
    Conv,
    ConvDgrad,
    ConvWgrad,
    MaxPool,
    MaxPoolGrad,
    Shape,
    Softmax,
    SoftmaxGrad,
)
from pycnn.reference import Values

# Sums may be reordered, but infinities keep their meaning.
_compiled = njit(parallel=True, fastmath={"reassoc", "contract", "nsz", "arcp"})


def kernel(case: Kernel, values: Values, mode: str) -> Trial | None:
    return on_host(case, values, _OPS)


@njit(inline="always")
def _source(axis: Axis, out: int, tap: int) -> int:
    """The input that an output reads at a tap; -1 in the padding."""
    at = out * axis.stride - axis.pad + tap * axis.dilation
    return at if 0 <= at < axis.size else -1


@njit(inline="always")
def _first_channel(k: int, x: Array, w: Array) -> int:
    return k // (len(w) * w.shape[3] // x.shape[3]) * w.shape[3]


@_compiled
def _conv(x: Array, w: Array, shape: Shape, rows: Axis, cols: Axis) -> Array:
    y = np.empty(shape, np.float32)
    for n in prange(len(x)):
        for p, q, k in np.ndindex(shape[1:]):
            total, first = np.float32(0), _first_channel(k, x, w)
            for r, s in np.ndindex(rows.taps, cols.taps):
                i, j = _source(rows, p, r), _source(cols, q, s)
                if min(i, j) >= 0:
                    pixel, taps = x[n, i, j, first:], w[k, r, s]
                    for c in range(len(taps)):
                        total += pixel[c] * taps[c]
            y[n, p, q, k] = total
    return y


@_compiled
def _dgrad(dy: Array, w: Array, shape: Shape, rows: Axis, cols: Axis) -> Array:
    dx = np.zeros(shape, np.float32)
    for n in prange(len(dy)):
        for p, q, k in np.ndindex(dy.shape[1:]):
            gradient, first = dy[n, p, q, k], _first_channel(k, dx, w)
            for r, s in np.ndindex(rows.taps, cols.taps):
                i, j = _source(rows, p, r), _source(cols, q, s)
                if min(i, j) >= 0:
                    pixel, taps = dx[n, i, j, first:], w[k, r, s]
                    for c in range(len(taps)):
                        pixel[c] += gradient * taps[c]
    return dx


@_compiled
def _wgrad(dy: Array, x: Array, shape: Shape, rows: Axis, cols: Axis) -> Array:
    dw = np.zeros(shape, np.float32)
    for k in prange(len(dw)):
        first = _first_channel(k, x, dw)
        for n, p, q in np.ndindex(dy.shape[:3]):
            gradient = dy[n, p, q, k]
            for r, s in np.ndindex(rows.taps, cols.taps):
                i, j = _source(rows, p, r), _source(cols, q, s)
                if min(i, j) >= 0:
                    pixel, taps = x[n, i, j, first:], dw[k, r, s]
                    for c in range(len(taps)):
                        taps[c] += gradient * pixel[c]
    return dw


@_compiled
def _max_pool(x: Array, shape: Shape, rows: Axis, cols: Axis) -> tuple[Array, Array]:
    y, mask = np.full(shape, -np.inf, np.float32), np.zeros(shape, np.int32)
    for n in prange(len(x)):
        for p, q, r, s in np.ndindex(rows.out, cols.out, rows.taps, cols.taps):
            i, j = _source(rows, p, r), _source(cols, q, s)
            for c in range(shape[3] if min(i, j) >= 0 else 0):
                if x[n, i, j, c] > y[n, p, q, c]:
                    y[n, p, q, c], mask[n, p, q, c] = x[n, i, j, c], r * cols.taps + s
    return y, mask


@_compiled
def _max_pool_grad(dy: Array, mask: Array, shape: Shape, rows: Axis, cols: Axis) -> Array:
    dx = np.zeros(shape, np.float32)
    for n in prange(len(dy)):
        for p, q, c in np.ndindex(dy.shape[1:]):
            r, s = divmod(np.int64(mask[n, p, q, c]), cols.taps)
            dx[n, _source(rows, p, r), _source(cols, q, s), c] += dy[n, p, q, c]
    return dx


@_compiled
def _softmax(x: Array) -> Array:
    y = np.empty_like(x)
    for row in prange(len(x)):
        largest, total = x[row].max(), np.float32(0)
        for i in range(x.shape[1]):
            y[row, i] = np.exp(x[row, i] - largest)
            total += y[row, i]
        y[row] /= total
    return y


@_compiled
def _softmax_grad(dy: Array, y: Array) -> Array:
    dx = np.empty_like(y)
    for row in prange(len(y)):
        dx[row] = y[row] * (dy[row] - (dy[row] * y[row]).sum())
    return dx


@_compiled
def _gate(passed: Array, by: Array) -> Array:
    y = np.empty_like(passed)
    for i in prange(len(y)):
        y[i] = passed[i] if by[i] > 0 else 0
    return y


def _pooled(problem: MaxPool, x: Array) -> Values:
    y, mask = _max_pool(x, problem.shape.y, *problem.shape.window)
    return {"y": y, "mask": mask}


_OPS: dict = {
    Conv: lambda p, x, w: {"y": _conv(x, w, p.shape.y, *p.shape.window)},
    ConvDgrad: lambda p, dy, w: {"dx": _dgrad(dy, w, p.shape.x, *p.shape.window)},
    ConvWgrad: lambda p, dy, x: {"dw": _wgrad(dy, x, p.shape.w, *p.shape.window)},
    MaxPool: _pooled,
    MaxPoolGrad: lambda p, dy, mask: {"dx": _max_pool_grad(dy, mask, p.shape.x, *p.shape.window)},
    Softmax: lambda p, x: {"y": _softmax(x.reshape(p.shape[:2]))},
    SoftmaxGrad: lambda p, dy, y: {
        "dx": _softmax_grad(dy.reshape(p.shape[:2]), y.reshape(p.shape[:2]))
    },
    "relu": lambda p, x0: {"y": _gate(x0, x0)},
    "relu_grad": lambda p, x0, x1: {"y": _gate(x0, x1)},
}
