"""Changing the size of feature maps: interpolation and pixel shuffle."""

from collections.abc import Sequence
from functools import lru_cache
from math import floor, prod
from typing import Any

import numpy as np

from pycnn.core import Tensor
from pycnn.core.creation import computed
from pycnn.core.primitives.orders import as_maps, reinterpreting
from pycnn.core.primitives.resampling import Blend, identity, resampling
from pycnn.core.storage import CACHED
from pycnn.dtypes import Array, DType, float32, float64
from pycnn.nn.functional.arguments import require_tensor, sizes
from pycnn.nn.functional.pooling import adaptive_avg_pool2d
from pycnn.nn.functional.pooling_nd import adaptive_avg_pool1d, adaptive_avg_pool3d
from pycnn.problems.base import require_float

# The modes that blend neighbours, and how many dimensions each resizes.
_SMOOTH = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
_MODES = ("nearest", "nearest-exact", "area", *_SMOOTH)


def resampled(x: Tensor, blends: Sequence[Blend]) -> Tensor:
    """Feature maps, with a blend for each dimension after the channels."""
    if not x.is_floating_point():
        for dim, blend in enumerate(blends, 2):
            x = x.index_select(dim, computed(blend.sources, device=x.device))
        return x

    (n, c, *before), after = x.shape, [blend.out for blend in blends]
    if len(blends) == 2:
        return resampling((n, c), *blends, x.dtype)(x)
    if len(blends) == 3 and not blends[0].is_identity:  # as images with a row for each plane
        pixels = before[1] * before[2]
        rows = as_maps(x, (n, c, before[0], pixels))
        x = resampling((n, c), blends[0], identity(pixels), x.dtype)(rows)
    batch, plane = (n * prod(after[:-2]), c), (identity(1), *blends)[-2:]
    y = resampling(batch, *plane, x.dtype)(as_maps(x, (*batch, plane[0].size, plane[1].size)))
    return as_maps(y, (n, c, *after))


def interpolate(
    input: Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resizes signals (N, C, L), images (N, C, H, W) or volumes (N, C, D, H, W)."""
    require_tensor("interpolate", input)
    before = input.shape[2:]
    if mode not in _MODES or not 1 <= _SMOOTH.get(mode, len(before)) == len(before) <= 3:
        raise ValueError(
            f"interpolate: the mode {mode!r} does not suit an input of shape {input.shape}. The "
            f"modes are {', '.join(_MODES)}; linear is for (N, C, L), and trilinear for volumes."
        )
    if align_corners is not None and mode not in _SMOOTH:
        raise ValueError(f"interpolate: the mode {mode!r} takes no align_corners.")
    if antialias and _SMOOTH.get(mode) != 2:
        raise ValueError("interpolate: only the modes bilinear and bicubic take antialias.")
    if (size is None) == (scale_factor is None) or (size is not None and recompute_scale_factor):
        raise ValueError("interpolate: give either a size or a scale_factor.")
    after, factors = _resized(before, size, scale_factor)
    if mode == "area":
        pools = adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d
        return pools[len(before) - 1](input, after)
    if mode in _SMOOTH:
        require_float("interpolate", input.dtype)
    factors = (None,) * len(before) if recompute_scale_factor else factors
    if mode == "nearest" and len(before) == 2:  # here PyTorch goes by sizes that stay or double
        factors = [
            None if b in (a, 2 * a) else f for a, b, f in zip(before, after, factors, strict=True)
        ]
    options = mode, bool(align_corners), antialias, float64 if input.dtype == float64 else float32
    return resampled(
        input, [_blend(*axis, *options) for axis in zip(before, after, factors, strict=True)]
    )


def _resized(before: Sequence[int], size: Any, scale: Any) -> tuple[Sequence[int], Sequence[Any]]:
    """The new sizes, and the factor that gave each, if one did."""
    count, given = len(before), scale if size is None else size
    if isinstance(given, Sequence) and len(given) != count:
        raise ValueError(f"interpolate: {given} must have a number for each size in {before}.")
    if size is None:
        factors: Sequence[Any] = [
            *map(float, scale if isinstance(scale, Sequence) else [scale] * count)
        ]
        size = [floor(own * factor) for own, factor in zip(before, factors, strict=True)]
    else:
        factors, size = [None] * count, sizes("size", size, count)
    if min(*before, *size) < 1:
        raise ValueError(f"interpolate: the sizes {before} and {tuple(size)} must be positive.")
    return size, factors


@lru_cache(CACHED)
def _blend(
    size: int, out: int, factor: float | None, mode: str, align: bool, antialias: bool, real: DType
) -> Blend:
    """Positions are worked out in the type in which PyTorch does it, so that they round alike."""
    number, at = real.type, np.arange(out, dtype=real)
    step = number(1 / factor) if factor else number(size) / number(out)
    if align:
        step = number(size - 1) / number(max(out - 1, 1)) * (out > 1)
    if mode == "nearest":
        return Blend.of(size, np.minimum((at * step).astype(int), size - 1))
    centres = (at + 0.5) * step
    if mode == "nearest-exact":
        return Blend.of(size, np.minimum(centres.astype(int), size - 1))
    cubic = mode == "bicubic"
    reach = 2 if cubic else 1
    if antialias:
        return identity(size) if out == size else _antialiased(size, centres, max(step, 1), cubic)
    # Taps whose weight is 0 are kept, so that a NaN or an infinity spreads as far as in PyTorch.
    if out == size and not cubic:
        return Blend.of(size, np.arange(size)[:, None].repeat(2, 1), np.array([1, 0]))
    places = at * step if align else ((at + 0.5) * float64.type(step) - 0.5).astype(real)  # an FMA
    places = places if cubic else places.clip(0)
    sources = np.floor(places).astype(int)[:, None] + np.arange(1 - reach, 1 + reach)
    distances = abs(sources - places[:, None])
    weights = _cubic(distances, -0.75) if cubic else 1 - distances
    return Blend.of(size, sources.clip(0, size - 1), weights)


def _antialiased(size: int, centres: Array, width: Any, cubic: bool) -> Blend:
    """The filter is stretched to `width` inputs, and each output reads only those under it."""
    reach = width * (2 if cubic else 1)
    first, end = ((centres + side + 0.5).astype(int).clip(0, size) for side in (-reach, reach))
    targets, taps = np.nonzero(np.arange((end - first).max()) < (end - first)[:, None])
    sources = first[targets] + taps
    distances = abs(sources + 0.5 - centres[targets]) / width
    weights = _cubic(distances, -0.5) if cubic else (1 - distances).clip(0)
    return Blend(
        size, len(centres), targets, sources, weights / np.bincount(targets, weights)[targets]
    )


def _cubic(d: Array, a: float) -> Array:
    """Keys's kernel, whose slope at a distance of 1 is `a`."""
    outer = np.where(d < 2, a * (d - 1) * (d - 2) ** 2, 0)
    return np.where(d < 1, ((a + 2) * d - (a + 3)) * d * d + 1, outer)


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """From (..., C * r * r, H, W) to (..., C, H * r, W * r)."""
    r = upscale_factor
    if input.ndim < 3 or r < 1 or input.shape[-3] % (r * r):
        raise ValueError(f"pixel_shuffle: {input.shape} is not (..., C * {r} * {r}, H, W).")
    *batch, channels, height, width = input.shape
    parts = input.reshape(*batch, channels // (r * r), r, r, height, width)
    return _joined(parts, (3, 1, 4, 2, 0), (*batch, channels // (r * r), height * r, width * r))


def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """From (..., C, H * r, W * r) to (..., C * r * r, H, W)."""
    r = downscale_factor
    if input.ndim < 3 or r < 1 or input.shape[-2] % r or input.shape[-1] % r:
        raise ValueError(f"pixel_unshuffle: {input.shape} is not (..., C, H * {r}, W * {r}).")
    *batch, channels, height, width = input.shape
    parts = input.reshape(*batch, channels, height // r, r, width // r, r)
    return _joined(parts, (1, 3, 0, 2, 4), (*batch, channels * r * r, height // r, width // r))


def _joined(parts: Tensor, order: Sequence[int], shape: tuple[int, ...]) -> Tensor:
    """The last five dimensions, taken in that order, as the (H, W, C) of images."""
    batch = len(shape) - 3
    taken = (*range(batch), *(batch + dim for dim in order))
    filled = (*range(batch), batch + 1, batch + 2, batch)
    y = reinterpreting(parts.shape, taken, shape, filled)(parts)
    return y.clone() if y.root is parts.root else y
