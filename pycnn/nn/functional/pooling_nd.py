"""Pooling of signals and volumes, by the kernels for images.

A volume is pooled within each plane, and then as images that have a row for each plane.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from pycnn.core import Tensor
from pycnn.core.primitives.orders import as_maps
from pycnn.core.storage import CACHED
from pycnn.nn.functional.arguments import Size, over_signals, over_volumes, sizes
from pycnn.nn.functional.pooling import average, maximum
from pycnn.problems import Axis, PoolShape, Shape, Window


class _Stages(NamedTuple):
    pools: Sequence[tuple[Shape, PoolShape]]  # each with the shape of its images
    out: Shape


def _staged(op: str, x: Shape, axes: Sequence[Axis]) -> _Stages:
    windows = [(prod((x[0], *x[2:-2])), Window(*(Axis(1, 1, 1), *axes)[-2:]))]
    if len(axes) == 3:
        pixels = axes[1].out * axes[2].out
        windows.append((x[0], Window(axes[0], Axis(pixels, pixels, 1))))
    pools = [((n, x[1], *w.image), PoolShape.checked(op, n, x[1], w)) for n, w in windows]
    return _Stages(pools, (*x[:2], *(axis.out for axis in axes)))


@lru_cache(CACHED)
def _sliding_stages(op: str, x: Shape, ceil_mode: bool, *geometry: Shape) -> _Stages:
    axes = [
        Window.checked(op, (1, size), (1, taps), (1, stride), (0, pad), (1, gap), ceil_mode).cols
        for size, taps, stride, pad, gap in zip(x[2:], *geometry, strict=True)
    ]
    return _staged(op, x, axes)


def _sliding(
    op: str, x: Shape, kernel: Size, stride: Any, padding: Size, dilation: Size, ceil_mode: bool
) -> _Stages:
    count = len(x) - 2
    taps = sizes("kernel size", kernel, count)
    steps = taps if stride in (None, (), []) else sizes("stride", stride, count)
    others = sizes("padding", padding, count), sizes("dilation", dilation, count)
    return _sliding_stages(op, x, ceil_mode, taps, steps, *others)


@lru_cache(CACHED)
def _adaptive_stages(op: str, x: Shape, out: Shape) -> _Stages:
    pairs = zip(x[2:], out, strict=True)
    return _staged(op, x, [Window.adaptive(op, (1, size), (1, n)).cols for size, n in pairs])


def _adaptive(op: str, x: Shape, size: Any) -> _Stages:
    wanted = size if isinstance(size, list | tuple) else [size] * len(x[2:])
    if len(wanted) == len(x[2:]):
        wanted = [own if n is None else n for n, own in zip(wanted, x[2:], strict=True)]
    return _adaptive_stages(op, x, sizes("output size", wanted, len(x[2:])))


def _average(x: Tensor, stages: _Stages, count_padding: bool = True, divisor: Any = None) -> Tensor:
    counted = "padded" if count_padding else "pixels"
    for images, pool in stages.pools:
        x = average(as_maps(x, images), pool, counted if divisor is None else divisor)
        divisor = divisor and 1
    return as_maps(x, stages.out)


def _maximum(x: Tensor, stages: _Stages, return_indices: bool) -> Any:
    if not return_indices:
        for images, pool in stages.pools:
            x = maximum(as_maps(x, images), pool, False)
        return as_maps(x, stages.out)
    (images, pool), *later = stages.pools
    y, indices = maximum(as_maps(x, images), pool, True)
    for rows, pool in later:
        y, chosen = maximum(as_maps(y, rows), pool, True)
        planes = chosen // rows[3]
        indices = planes * prod(images[2:]) + as_maps(indices, rows).gather(2, planes)
    return as_maps(y, stages.out), as_maps(indices, stages.out)


def _max_pool(op: str, batched: Any) -> Any:
    def pool(
        input: Tensor,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        stages = _sliding(op, input.shape, kernel_size, stride, padding, dilation, ceil_mode)
        return _maximum(input, stages, return_indices)

    pool.__name__ = pool.__qualname__ = op
    return batched(pool)


max_pool1d = _max_pool("max_pool1d", over_signals)
max_pool3d = _max_pool("max_pool3d", over_volumes)


@over_signals
def avg_pool1d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    stages = _sliding("avg_pool1d", input.shape, kernel_size, stride, padding, 1, ceil_mode)
    return _average(input, stages, count_include_pad)


@over_volumes
def avg_pool3d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    stages = _sliding("avg_pool3d", input.shape, kernel_size, stride, padding, 1, ceil_mode)
    return _average(input, stages, count_include_pad, divisor_override)


@over_signals
def adaptive_avg_pool1d(input: Tensor, output_size: Any) -> Tensor:
    return _average(input, _adaptive("adaptive_avg_pool1d", input.shape, output_size))


@over_volumes
def adaptive_avg_pool3d(input: Tensor, output_size: Any) -> Tensor:
    return _average(input, _adaptive("adaptive_avg_pool3d", input.shape, output_size))


@over_signals
def adaptive_max_pool1d(input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
    stages = _adaptive("adaptive_max_pool1d", input.shape, output_size)
    return _maximum(input, stages, return_indices)


@over_volumes
def adaptive_max_pool3d(input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
    stages = _adaptive("adaptive_max_pool3d", input.shape, output_size)
    return _maximum(input, stages, return_indices)
