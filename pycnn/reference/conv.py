"""Convolution as a sum over filter taps of one small matrix product each."""

from collections.abc import Iterator

import numpy as np

from pycnn.dtypes import Array
from pycnn.problems import Conv, ConvDgrad, ConvShape, ConvWgrad, Window
from pycnn.reference.registry import Values, reference_for

Region = tuple[slice, slice, slice]


def _padded(x: Array, window: Window) -> Array:
    after = (max(0, axis.start(axis.out - 1) + axis.span - axis.size) for axis in window)
    return np.pad(x, [(0, 0), *zip((axis.pad for axis in window), after, strict=True), (0, 0)])


def _taps(window: Window) -> Iterator[tuple[int, int, Region]]:
    """Each tap, with the pixels of the padded image that it reads for all outputs."""
    for r, s in np.ndindex(window.kernel):
        rows, cols = (
            slice(tap * a.dilation, tap * a.dilation + (a.out - 1) * a.stride + 1, a.stride)
            for tap, a in zip((r, s), window, strict=True)
        )
        yield r, s, (slice(None), rows, cols)


def _by_group(images: Array, shape: ConvShape) -> Array:
    """(N, H, W, C) as one (pixels, channels) matrix for each group."""
    return images.reshape(-1, shape.groups, images.shape[3] // shape.groups).swapaxes(0, 1)


def _filters(w: Array, r: int, s: int, shape: ConvShape) -> Array:
    return w[:, r, s].reshape(shape.groups, shape.group_k, shape.group_c)


@reference_for(Conv)
def conv(problem: Conv, x: Array, w: Array, bias: Array | float = 0.0) -> Values:
    shape = problem.shape
    x, y = _padded(x, shape.window), np.zeros(shape.y)
    for r, s, region in _taps(shape.window):
        product = _by_group(x[region], shape) @ _filters(w, r, s, shape).mT
        y += product.swapaxes(0, 1).reshape(shape.y)
    return {"y": y + bias}


@reference_for(ConvDgrad)
def conv_dgrad(problem: ConvDgrad, dy: Array, w: Array) -> Values:
    shape = problem.shape
    dx, dy = _padded(np.zeros(shape.x), shape.window), _by_group(dy, shape)
    for r, s, region in _taps(shape.window):
        dx[region] += (dy @ _filters(w, r, s, shape)).swapaxes(0, 1).reshape(dx[region].shape)
    rows, cols = (slice(axis.pad, axis.pad + axis.size) for axis in shape.window)
    return {"dx": dx[:, rows, cols]}


@reference_for(ConvWgrad)
def conv_wgrad(problem: ConvWgrad, dy: Array, x: Array) -> Values:
    shape = problem.shape
    x, dw = _padded(x, shape.window), np.zeros(shape.w)
    for r, s, region in _taps(shape.window):
        product = _by_group(dy, shape).mT @ _by_group(x[region], shape)
        dw[:, r, s] = product.reshape(shape.k, shape.group_c)
    return {"dw": dw, "db": dy.sum((0, 1, 2))} if problem.bias else {"dw": dw}
