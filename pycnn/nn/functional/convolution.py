"""Convolution of images, its transpose, and the dense layer."""

from functools import lru_cache
from math import prod
from typing import Any

from pycnn.core import Tensor
from pycnn.core.elementwise import cast
from pycnn.core.primitives.orders import as_rows
from pycnn.core.primitives.views import repacked
from pycnn.core.products import convolve, convolve_transposed, dense_shape
from pycnn.core.storage import CACHED
from pycnn.nn.functional.arguments import Size, over_images, pair, require_tensor, sizes
from pycnn.problems import Axis, ConvShape, Shape, Window
from pycnn.problems.window import Pair

_conv_shape = lru_cache(CACHED)(ConvShape.checked)


def as_padding(padding: Size | str, count: int = 2) -> Any:
    """ "same", or a number for each of so many dimensions."""
    if not isinstance(padding, str):
        return pair("padding", padding) if count == 2 else sizes("padding", padding, count)
    if padding not in ("same", "valid"):
        raise ValueError(f"conv{count}d: padding is 'same', 'valid' or a size, not {padding!r}.")
    return "same" if padding == "same" else (0,) * count


def require_filters(op: str, x: Shape, w: Shape, groups: int, transposed: bool = False) -> None:
    fits = len(w) == len(x) and min(groups, *w) > 0 and w[0] % groups == 0
    if not fits or x[1] != (w[0] if transposed else w[1] * groups):
        kernel = ", ".join("TRS"[5 - len(x) :])
        channels = f"{x[1]}, K / {groups}" if transposed else f"K, {x[1]} / {groups}"
        raise ValueError(f"{op}: for x {x}, w must be ({channels}, {kernel}), not {w}.")


@over_images
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
    algorithm: str = "auto",
) -> Tensor:
    """Cross-correlates images (N, C, H, W) with filters (K, C / groups, R, S)."""
    geometry = pair("stride", stride), as_padding(padding), pair("dilation", dilation)
    shape = _conv_shape(input.shape, weight.shape, *geometry, groups)
    out = (shape.n, shape.k, *shape.window.out)
    return convolve("conv2d", shape, input, weight, bias, out, algorithm)


@over_images
def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
    algorithm: str = "auto",
) -> Tensor:
    """The input gradient of conv2d, as a layer. The weights are (C, K / groups, R, S)."""
    geometry = pair("stride", stride), pair("padding", padding), pair("dilation", dilation)
    extra = pair("output_padding", output_padding)
    shape = _transposed_shape(input.shape, weight.shape, groups, *geometry, extra)
    out = (shape.n, shape.c, *shape.window.image)
    y = convolve_transposed("conv_transpose2d", shape, input, weight, out, algorithm)
    return add_bias("conv_transpose2d", y, bias)


def add_bias(op: str, y: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return y
    if bias.shape != y.shape[1:2]:
        raise ValueError(f"{op}: the bias must be {y.shape[1:2]}, not {bias.shape}.")
    return y + repacked(cast(bias, y.dtype), (*bias.shape, *[1] * (y.ndim - 2)))


@lru_cache(CACHED)
def _transposed_shape(x: Shape, w: Shape, groups: int, *geometry: Pair) -> ConvShape:
    op = "conv_transpose2d"
    require_filters(op, x, w, groups, transposed=True)
    axes = (transposed_axis(op, *each) for each in zip(x[2:], w[2:], *geometry, strict=True))
    return ConvShape(x[0], w[1] * groups, w[0], Window(*axes), groups)


def transposed_axis(
    op: str, size: int, taps: int, stride: int, padding: int, dilation: int, extra: int
) -> Axis:
    """Of the convolution whose output has that size."""
    if not 0 <= extra < max(stride, dilation):
        raise ValueError(f"{op}: output_padding {extra} must be below the stride or the dilation.")
    image = (size - 1) * stride - 2 * padding + dilation * (taps - 1) + extra + 1
    window = Window.checked(op, (1, image), (1, taps), (1, stride), (0, padding), (1, dilation))
    return window.cols._replace(out=size)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """input (..., C) times the transpose of weight (K, C), plus bias."""
    require_tensor("linear", input)
    x, w = input.shape, weight.shape
    if len(w) != 2 or not x or x[-1] != w[1] or 0 in w:
        raise ValueError(
            f"linear: the input {x} must end in as many features as the weights {w} have columns. "
            "Images need flattening first."
        )
    if len(x) != 2:
        rows = linear(as_rows(input, (prod(x[:-1]), w[1])), weight, bias)
        return as_rows(rows, (*x[:-1], w[0]))
    return convolve("linear", dense_shape(x[0], w[1], w[0]), input, weight, bias, (x[0], w[0]))
