"""Pooling of signals and volumes, by the kernels for images.

A volume is pooled within each plane, and then along its depth.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from pycnn.core import Tensor
from pycnn.core.primitives.orders import as_maps, images_of
from pycnn.nn.functional import pooling
from pycnn.nn.functional.arguments import Size, over_signals, over_volumes, sizes
from pycnn.nn.functional.ranks import along_depth, depth_as_rows, from_images, over_planes

Pool = Callable[..., Any]


def _geometry(count: int, kernel: Size, stride: Size | None, *others: Size) -> list[Sequence[int]]:
    given = kernel, kernel if stride in (None, (), []) else stride, *others
    names = "kernel size", "stride", "padding", "dilation"
    return [sizes(name, value, count) for name, value in zip(names, given, strict=False)]


def _sliding(pool: Pool, geometry: Sequence[Sequence[int]], **options: Any) -> tuple[Pool, Pool]:
    """The pool of the last two dimensions, and that along the depth of `depth_as_rows`."""
    pairs = list(zip(geometry, (1, 1, 0, 1), strict=False))
    planes = [(neutral, *each)[-2:] for each, neutral in pairs]
    depth = [(each[0], neutral) for each, neutral in pairs]
    return (
        lambda x, **more: pool(x, *planes, **options | more),
        lambda x, **more: pool(x, *depth, **options | more),
    )


def _adaptive(pool: Pool, x: Tensor, output_size: Any) -> tuple[Pool, Pool]:
    count = x.ndim - 2
    wanted = output_size if isinstance(output_size, Sequence) else [output_size] * count
    if len(wanted) != count:
        raise ValueError(
            f"The output size of a pool of {x.shape} has {count} numbers, not {wanted}."
        )
    return partial(pool, output_size=(1, *wanted)[-2:]), partial(
        pool, output_size=(wanted[0], None)
    )


def _pooled(x: Tensor, planes: Pool, depth: Pool) -> Tensor:
    y = over_planes(planes, x)
    return y if x.ndim == 3 else along_depth(depth, y)


def _maximum(x: Tensor, planes: Pool, depth: Pool, return_indices: bool) -> Any:
    if not return_indices:
        return _pooled(x, planes, depth)
    y, indices = (from_images(each, x) for each in planes(images_of(x), return_indices=True))
    if x.ndim == 3:
        return y, indices
    pixels, plane = y.shape[3] * y.shape[4], x.shape[3] * x.shape[4]
    maxima, chosen = depth(depth_as_rows(y), return_indices=True)
    depths = chosen // pixels
    indices = depths * plane + depth_as_rows(indices).gather(2, depths)
    shape = (*maxima.shape[:3], *y.shape[3:])
    return as_maps(maxima, shape), as_maps(indices, shape)


def _max_pool(name: str, count: int, batched: Any) -> Pool:
    def pool(
        input: Tensor,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        geometry = _geometry(count, kernel_size, stride, padding, dilation)
        pools = _sliding(pooling.max_pool2d, geometry, ceil_mode=ceil_mode)
        return _maximum(input, *pools, return_indices)

    pool.__name__ = pool.__qualname__ = name
    return batched(pool)


max_pool1d = _max_pool("max_pool1d", 1, over_signals)
max_pool3d = _max_pool("max_pool3d", 3, over_volumes)


@over_signals
def avg_pool1d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    geometry = _geometry(1, kernel_size, stride, padding)
    options = {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
    return _pooled(input, *_sliding(pooling.avg_pool2d, geometry, **options))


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
    geometry = _geometry(3, kernel_size, stride, padding)
    options = {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
    planes, depth = _sliding(pooling.avg_pool2d, geometry, **options)
    if divisor_override is not None:
        planes = partial(planes, divisor_override=divisor_override)
        depth = partial(depth, divisor_override=1)
    return _pooled(input, planes, depth)


@over_signals
def adaptive_avg_pool1d(input: Tensor, output_size: Any) -> Tensor:
    return _pooled(input, *_adaptive(pooling.adaptive_avg_pool2d, input, output_size))


@over_volumes
def adaptive_avg_pool3d(input: Tensor, output_size: Any) -> Tensor:
    return _pooled(input, *_adaptive(pooling.adaptive_avg_pool2d, input, output_size))


@over_signals
def adaptive_max_pool1d(input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
    pools = _adaptive(pooling.adaptive_max_pool2d, input, output_size)
    return _maximum(input, *pools, return_indices)


@over_volumes
def adaptive_max_pool3d(input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
    pools = _adaptive(pooling.adaptive_max_pool2d, input, output_size)
    return _maximum(input, *pools, return_indices)
