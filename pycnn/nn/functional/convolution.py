"""Convolution, transposed convolution, the dense layer and padding."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import prod

import numpy as np

from pycnn.core import Tensor
from pycnn.core.creation import computed
from pycnn.core.elementwise import cast
from pycnn.core.layout import as_shape
from pycnn.core.primitives.views import repacked
from pycnn.core.products import convolve, convolve_transposed, dense_shape
from pycnn.core.shaping import padded
from pycnn.core.storage import CACHED
from pycnn.dtypes import Array
from pycnn.nn.functional.arguments import Size, over_images, pair, require_tensor
from pycnn.problems import ConvShape, Shape, Window
from pycnn.problems.window import Padding, Pair

_conv_shape = lru_cache(CACHED)(ConvShape.checked)
# For each mode of padding, the element that stands at a position, which may lie outside.
_EDGES: dict[str, Callable[[Array, int], Array]] = {
    "reflect": lambda at, size: size - 1 - abs(size - 1 - abs(at)),
    "replicate": lambda at, size: at.clip(0, size - 1),
    "circular": lambda at, size: at % size,
}


def as_padding(padding: Size | str) -> Padding:
    if not isinstance(padding, str):
        return pair("padding", padding)
    if padding not in ("same", "valid"):
        raise ValueError(f"conv2d: padding is 'same', 'valid' or a size, not {padding!r}.")
    return "same" if padding == "same" else (0, 0)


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
    shape = _transposed_shape(input.shape, weight.shape, *geometry, extra, groups)
    out = (shape.n, shape.c, *shape.window.image)
    y = convolve_transposed("conv_transpose2d", shape, input, weight, out, algorithm)
    if bias is None:
        return y
    if bias.shape != (shape.c,):
        raise ValueError(f"conv_transpose2d: the bias must be {(shape.c,)}, not {bias.shape}.")
    return y + repacked(cast(bias, y.dtype), (shape.c, 1, 1))


@lru_cache(CACHED)
def _transposed_shape(
    x: Shape, w: Shape, stride: Pair, padding: Pair, dilation: Pair, extra: Pair, groups: int
) -> ConvShape:
    op = "conv_transpose2d"
    if len(w) != 4 or w[0] != x[1] or groups < 1 or w[0] % groups or min(w) < 1:
        raise ValueError(f"{op}: for x {x}, w must be ({x[1]}, K / {groups}, R, S), not {w}.")
    if not all(0 <= extra[i] < max(stride[i], dilation[i]) for i in (0, 1)):
        raise ValueError(f"{op}: output_padding {extra} must be below the stride or the dilation.")
    height, width = (
        (x[2 + i] - 1) * stride[i] - 2 * padding[i] + dilation[i] * (w[2 + i] - 1) + extra[i] + 1
        for i in (0, 1)
    )
    rows, cols = Window.checked(op, (height, width), (w[2], w[3]), stride, padding, dilation)
    window = Window(rows._replace(out=x[2]), cols._replace(out=x[3]))
    return ConvShape(x[0], w[1] * groups, w[0], window, groups)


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
        rows = linear(input.reshape(prod(x[:-1]), w[1]), weight, bias)
        return repacked(rows, (*x[:-1], w[0]))
    return convolve("linear", dense_shape(x[0], w[1], w[0]), input, weight, bias, (x[0], w[0]))


def pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    """Adds (before, after) elements to each dimension from the last on; a negative count crops."""
    counts = as_shape((pad,))
    if len(counts) % 2 or len(counts) > 2 * input.ndim:
        raise ValueError(f"pad: {counts} is not a pair each for dimensions of {input.shape}.")
    ends = [(0, 0)] * (input.ndim - len(counts) // 2)
    ends += zip(counts[-2::-2], counts[::-2], strict=True)
    if any(n + min(a, 0) + min(b, 0) < 0 for n, (a, b) in zip(input.shape, ends, strict=True)):
        raise ValueError(f"pad: {counts} crops more than there is of {input.shape}.")
    if mode == "constant":
        return padded(input, ends, value or 0)
    if mode not in _EDGES or value:
        raise ValueError(f"pad: the mode is 'constant', or one of {tuple(_EDGES)} with no value.")
    result = input
    for dim, (before, after) in enumerate(ends):
        if before or after:
            size = input.shape[dim]
            if mode != "replicate" and max(before, after) > size - (mode == "reflect"):
                raise ValueError(f"pad: {counts} is too much {mode} padding for {input.shape}.")
            if mode == "circular" and min(before, after) < 0:
                raise ValueError(f"pad: circular padding cannot crop, as {counts} would.")
            places = _EDGES[mode](np.arange(-before, size + after), size)
            result = result.index_select(dim, computed(places, device=input.device))
    return result.clone() if result is input else result
