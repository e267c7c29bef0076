"""NumPy as people write it for speed: convolution as im2col and one BLAS product."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pycnn.bench.cases import Kernel
from pycnn.bench.implementations.trials import Trial, on_host
from pycnn.dtypes import Array
from pycnn.problems import (
    Conv,
    ConvDgrad,
    ConvShape,
    ConvWgrad,
    Map,
    MaxPool,
    MaxPoolGrad,
    Softmax,
    SoftmaxGrad,
    Window,
)
from pycnn.reference import Values


def kernel(case: Kernel, values: Values, mode: str) -> Trial | None:
    return on_host(case, values, _OPS)


def _padded(x: Array, window: Window, fill: float = 0.0) -> Array:
    if not any(axis.pad for axis in window):
        return x
    widths = [(0, 0), *((axis.pad, axis.pad) for axis in window), (0, 0)]
    return np.pad(x, widths, constant_values=fill)


def _windows(padded: Array, window: Window) -> Array:
    """A view of the padded images as (R, S, N, P, Q, C)."""
    rows, cols = window
    view = sliding_window_view(padded, (rows.span, cols.span), (1, 2), writeable=True)
    view = view[:, :: rows.stride, :: cols.stride, :, :: rows.dilation, :: cols.dilation]
    return view.transpose(4, 5, 0, 1, 2, 3)


def _gathered(taps: Array, shape: tuple[int, ...], window: Window) -> Array:
    """The adjoint of `_windows`: adds each tap's (N, P, Q, C) values to the pixels that it read."""
    padded = _padded(np.zeros(shape, taps.dtype), window)
    windows = _windows(padded, window)
    for tap in np.ndindex(window.kernel):
        windows[tap] += taps[tap].reshape(windows.shape[2:])
    rows, cols = (slice(axis.pad, axis.pad + axis.size) for axis in window)
    return padded[:, rows, cols]


def _columns(x: Array, shape: ConvShape) -> Array:
    """(groups, pixels, taps x channels)"""
    windows = _windows(_padded(x, shape.window), shape.window)
    grouped = windows.reshape(*windows.shape[:5], shape.groups, -1).transpose(5, 2, 3, 4, 0, 1, 6)
    return grouped.reshape(shape.groups, -1, shape.window.taps * shape.group_c)


def _rows(dy: Array, shape: ConvShape) -> Array:
    """(groups, pixels, filters)"""
    return dy.reshape(-1, shape.groups, shape.group_k).swapaxes(0, 1)


def _conv(problem: Conv, x: Array, w: Array) -> Values:
    shape = problem.shape
    y = _columns(x, shape) @ w.reshape(shape.groups, shape.group_k, -1).mT
    return {"y": y.swapaxes(0, 1).reshape(shape.y)}


def _dgrad(problem: ConvDgrad, dy: Array, w: Array) -> Values:
    shape = problem.shape
    columns = _rows(dy, shape) @ w.reshape(shape.groups, shape.group_k, -1)
    if shape.pointwise:
        return {"dx": columns.swapaxes(0, 1).reshape(shape.x)}
    taps = columns.reshape(shape.groups, -1, *shape.window.kernel, shape.group_c)
    return {"dx": _gathered(taps.transpose(2, 3, 1, 0, 4), shape.x, shape.window)}


def _wgrad(problem: ConvWgrad, dy: Array, x: Array) -> Values:
    return {"dw": _rows(dy, problem.shape).mT @ _columns(x, problem.shape)}


def _max_pool(problem: MaxPool, x: Array) -> Values:
    shape = problem.shape
    taps = _windows(_padded(x, shape.window, -np.inf), shape.window).reshape(-1, *shape.y)
    return {"y": taps.max(0), "mask": taps.argmax(0)}


def _max_pool_grad(problem: MaxPoolGrad, dy: Array, mask: Array) -> Values:
    window = problem.shape.window
    taps = np.arange(window.taps, dtype=mask.dtype).reshape(*window.kernel, 1, 1, 1, 1)
    return {"dx": _gathered((mask == taps) * dy, problem.shape.x, window)}


def _softmax(problem: Softmax, x: Array) -> Values:
    y = np.exp(x - x.max(1, keepdims=True))
    y /= y.sum(1, keepdims=True)
    return {"y": y}


def _softmax_grad(problem: SoftmaxGrad, dy: Array, y: Array) -> Values:
    return {"dx": y * (dy - (dy * y).sum(1, keepdims=True))}


def _relu(problem: Map, x0: Array) -> Values:
    return {"y": np.maximum(x0, 0)}


def _relu_grad(problem: Map, x0: Array, x1: Array) -> Values:
    return {"y": x0 * (x1 > 0)}


_OPS: dict = {
    Conv: _conv,
    ConvDgrad: _dgrad,
    ConvWgrad: _wgrad,
    MaxPool: _max_pool,
    MaxPoolGrad: _max_pool_grad,
    Softmax: _softmax,
    SoftmaxGrad: _softmax_grad,
    "relu": _relu,
    "relu_grad": _relu_grad,
}
