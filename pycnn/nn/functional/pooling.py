"""Max, average and sum pooling, and max unpooling."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from pycnn.core import Tensor
from pycnn.core.primitives.indexing import Scatter
from pycnn.core.primitives.pooling import AvgPool, MaxPool, PoolIndices, planes
from pycnn.core.primitives.views import repacked
from pycnn.core.storage import CACHED
from pycnn.dtypes import int64
from pycnn.nn.functional.arguments import Size, over_images, pair
from pycnn.problems import PoolShape, Shape, Window
from pycnn.problems.window import Pair

_max_pool, _avg_pool = lru_cache(CACHED)(MaxPool), lru_cache(CACHED)(AvgPool)


def _geometry(kernel_size: Size, stride: Size | None, padding: Size) -> tuple[Pair, Pair, Pair]:
    kernel = pair("kernel size", kernel_size)
    return (
        kernel,
        kernel if stride in (None, (), []) else pair("stride", stride),
        pair("padding", padding),
    )


@lru_cache(CACHED)
def _sliding(op: str, x: Shape, *geometry: Any) -> PoolShape:
    return PoolShape.checked(op, x[0], x[1], Window.checked(op, (x[2], x[3]), *geometry))


def _adaptive(op: str, x: Shape, size: Any) -> PoolShape:
    sizes = size if isinstance(size, list | tuple) else (size, size)
    if len(sizes) == 2:
        sizes = [own if n is None else n for n, own in zip(sizes, x[2:], strict=True)]
    return _shared_out(op, x, pair("output size", sizes))


@lru_cache(CACHED)
def _shared_out(op: str, x: Shape, out: Pair) -> PoolShape:
    return PoolShape.checked(op, x[0], x[1], Window.adaptive(op, (x[2], x[3]), out))


def maximum(x: Tensor, shape: PoolShape, return_indices: bool) -> Any:
    y, mask = _max_pool(shape, x.dtype).apply(x)
    return (y, PoolIndices(shape)(x, mask)) if return_indices else y


def average(x: Tensor, shape: PoolShape, divisor: int | str) -> Tensor:
    return _avg_pool(shape, x.dtype, divisor)(x)


@over_images
def max_pool2d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maxima; with `return_indices`, also each one's `row * width + column` in its plane."""
    geometry = *_geometry(kernel_size, stride, padding), pair("dilation", dilation), ceil_mode
    return maximum(input, _sliding("max_pool2d", input.shape, *geometry), return_indices)


@over_images
def adaptive_max_pool2d(input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
    shape = _adaptive("adaptive_max_pool2d", input.shape, output_size)
    return maximum(input, shape, return_indices)


@over_images
def avg_pool2d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    geometry = *_geometry(kernel_size, stride, padding), (1, 1), ceil_mode
    counted = "padded" if count_include_pad else "pixels"
    divisor = counted if divisor_override is None else divisor_override
    return average(input, _sliding("avg_pool2d", input.shape, *geometry), divisor)


def sum_pool2d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
) -> Tensor:
    return avg_pool2d(input, kernel_size, stride, padding, ceil_mode, divisor_override=1)


@over_images
def adaptive_avg_pool2d(input: Tensor, output_size: Any) -> Tensor:
    return average(input, _adaptive("adaptive_avg_pool2d", input.shape, output_size), "padded")


@over_images
def max_unpool2d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Puts each value back where max_pool2d's indices say that it came from, among zeros."""
    before = input.shape
    indices = indices.unsqueeze(0) if indices.ndim == 3 else indices
    if indices.shape != before or indices.dtype != int64:
        raise ValueError(
            f"max_unpool2d: the indices must be int64 of shape {before}, "
            f"not {indices.dtype} of shape {indices.shape}."
        )
    kernel, step, pad = _geometry(kernel_size, stride, padding)
    natural = [(before[2 + i] - 1) * step[i] - 2 * pad[i] + kernel[i] for i in (0, 1)]
    out = pair("output size", natural if output_size is None else output_size[-2:])
    if min(out) < 1:
        raise ValueError(f"max_unpool2d: the output size must be positive, not {out}.")
    unpooled = Scatter(2, False, out[0] * out[1])(planes(input), planes(indices))
    return repacked(unpooled, (*before[:2], *out))
