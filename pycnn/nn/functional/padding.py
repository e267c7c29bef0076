"""Padding, and the windows of images as the columns of a matrix."""

from collections.abc import Sequence
from functools import lru_cache
from math import inf, prod

import numpy as np

from pycnn.core import Tensor
from pycnn.core.layout import as_shape
from pycnn.core.primitives.orders import as_rows, reinterpreting
from pycnn.core.primitives.resampling import Blend
from pycnn.core.primitives.views import repacked
from pycnn.core.primitives.windows import unfolding
from pycnn.core.shaping import padded
from pycnn.core.storage import CACHED
from pycnn.dtypes import Array
from pycnn.nn.functional.arguments import Size, over_images, pair
from pycnn.nn.functional.resampling import resampled
from pycnn.problems import Window
from pycnn.problems.window import Pair

EDGES = "reflect", "replicate", "circular"  # the modes that pad with an image's own pixels


def pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    """Adds (before, after) elements to each dimension from the last on; a negative count crops."""
    counts = as_shape((pad,))
    if len(counts) % 2 or len(counts) > 2 * input.ndim:
        raise ValueError(f"pad: {counts} is not a pair each for dimensions of {input.shape}.")
    kept = input.ndim - len(counts) // 2
    ends = [(0, 0)] * kept + list(zip(counts[-2::-2], counts[::-2], strict=True))
    if any(n + min(a, 0) + min(b, 0) < 0 for n, (a, b) in zip(input.shape, ends, strict=True)):
        raise ValueError(f"pad: {counts} crops more than there is of {input.shape}.")
    if mode == "constant":
        return padded(input, ends, value or 0)
    if mode not in EDGES or value:
        raise ValueError(f"pad: the mode is 'constant', or one of {EDGES} with no value.")
    if not 1 <= len(counts) // 2 <= 3:
        raise ValueError(f"pad: {mode} padding is for one to three dimensions, not {counts}.")
    before, blends = input.shape[kept:], []
    for size, pads in zip(before, ends[kept:], strict=True):
        if size < 1 or size + sum(pads) < 1:
            raise ValueError(f"pad: {counts} leaves nothing of {input.shape}.")
        if max(pads) > {"reflect": size - 1, "circular": size + min(*pads, 0)}.get(mode, inf):
            raise ValueError(f"pad: {counts} is too much {mode} padding for {input.shape}.")
        blends.append(_edged(size, *pads, mode))
    if kept == 2:
        return resampled(input, blends)
    y = resampled(input.reshape(1, prod(input.shape[:kept]), *before), blends)
    return repacked(y, input.shape[:kept] + y.shape[2:])


@lru_cache(CACHED)
def _edged(size: int, before: int, after: int, mode: str) -> Blend:
    at = np.arange(-before, size + after)
    if mode == "circular":  # it wraps around what is left after cropping
        first, kept = max(-before, 0), size + min(before, 0) + min(after, 0)
        return Blend.of(size, first + (at - first) % kept)
    return Blend.of(size, at.clip(0, size - 1) if mode == "replicate" else _reflected(at, size - 1))


def _reflected(at: Array, last: int) -> Array:
    return last - abs(last - abs(at))


def _window(op: str, image: Pair, *geometry: Size) -> Window:
    kernel, stride, padding, dilation = map(
        pair, ("kernel size", "stride", "padding", "dilation"), geometry
    )
    return Window.checked(op, image, kernel, stride, padding, dilation)


@over_images
def unfold(
    input: Tensor, kernel_size: Size, dilation: Size = 1, padding: Size = 0, stride: Size = 1
) -> Tensor:
    """From images to (N, C * kernel height * kernel width, windows)."""
    n, c, height, width = input.shape
    window = _window("unfold", (height, width), kernel_size, stride, padding, dilation)
    # The columns are row-major. One transpose of the images spares one for each tap.
    x = as_rows(input, input.shape)
    x = padded(x, [(0, 0), (0, 0), *((axis.pad, axis.pad) for axis in window)])
    for dim, axis in enumerate(window, 2):
        x = unfolding(x.shape, dim, axis)(x)
    shape = n, c * window.taps, prod(window.out)
    return reinterpreting(x.shape, (0, 1, 4, 5, 2, 3), shape, (0, 1, 2))(x)


def fold(
    input: Tensor,
    output_size: Size,
    kernel_size: Size,
    dilation: Size = 1,
    padding: Size = 0,
    stride: Size = 1,
) -> Tensor:
    """Puts each of unfold's columns back, and adds up what overlaps."""
    if input.ndim == 2:
        return fold(input[None], output_size, kernel_size, dilation, padding, stride)[0]
    image = pair("output size", output_size)
    window = _window("fold", image, kernel_size, stride, padding, dilation)
    if input.ndim != 3 or input.shape[1] % window.taps or input.shape[2] != prod(window.out):
        raise ValueError(f"fold: {input.shape} is not (N, C * {window.taps}, {prod(window.out)}).")
    batch = input.shape[0], input.shape[1] // window.taps
    x = input.reshape(*batch, *window.kernel, *window.out).permute(0, 1, 4, 5, 2, 3)
    for dim, axis in ((3, window.cols), (2, window.rows)):
        before = (*x.shape[:dim], axis.size + 2 * axis.pad, *x.shape[dim + 1 : -1])
        x = unfolding(before, dim, axis).adjoint(x)
    return padded(x, [(0, 0), (0, 0), *((-axis.pad, -axis.pad) for axis in window)])
