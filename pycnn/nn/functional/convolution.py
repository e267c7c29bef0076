"""Convolution, transposed convolution, the dense layer and padding."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod

from pycnn.core import Tensor
from pycnn.core.creation import full
from pycnn.core.products import convolve, convolve_transposed, dense_shape
from pycnn.core.storage import CACHED
from pycnn.nn.functional.arguments import Size, over_images, pair, require_tensor
from pycnn.problems import ConvShape, Shape, Window
from pycnn.problems.window import Padding, Pair

_conv_shape = lru_cache(CACHED)(ConvShape.checked)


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
    return y + bias.to(y.dtype).reshape(-1, 1, 1)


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
        return linear(input.reshape(prod(x[:-1]), w[1]), weight, bias).reshape(*x[:-1], w[0])
    return convolve("linear", dense_shape(x[0], w[1], w[0]), input, weight, bias, (x[0], w[0]))


def pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    """Adds (before, after) elements to each dimension from the last on; a negative count crops."""
    if mode != "constant":
        raise ValueError(f"pad: only the mode 'constant' is supported, not {mode!r}.")
    if len(pad) % 2 or len(pad) > 2 * input.ndim:
        raise ValueError(f"pad: {tuple(pad)} is not a pair each for dimensions of {input.shape}.")
    ends = [(0, 0)] * (input.ndim - len(pad) // 2) + [*zip(pad[-2::-2], pad[::-2], strict=True)]
    spans = list(zip(input.shape, ends, strict=True))
    if min(pad, default=0) < 0:
        input = input[tuple(slice(max(-a, 0), n + min(b, 0)) for n, (a, b) in spans)]
    shape = [n + a + b for n, (a, b) in spans]
    result = full(shape, value or 0, dtype=input.dtype, device=input.device)
    result[tuple(slice(max(a, 0), n + a + min(b, 0)) for n, (a, b) in spans)] = input
    return result
