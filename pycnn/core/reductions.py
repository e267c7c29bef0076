"""Sums, means, maxima and softmax, over some or all dimensions."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from functools import lru_cache
from math import inf, prod
from operator import index as as_integer
from typing import TYPE_CHECKING, Any, TypeAlias

from pycnn import core
from pycnn.core import layout
from pycnn.core.elementwise import cast, where, widened
from pycnn.core.gathering import Extremes, gather
from pycnn.core.precision import narrowed
from pycnn.core.primitives.reductions import Reduce, Softmax
from pycnn.core.primitives.views import repacked
from pycnn.core.spellings import takes_axis
from pycnn.core.storage import CACHED
from pycnn.dtypes import FLOATS, bool_, int64, uint8
from pycnn.problems import Shape
from pycnn.problems.base import require_float
from pycnn.problems.rows import ReduceOp

if TYPE_CHECKING:
    from pycnn.core.tensor import Tensor

Dims: TypeAlias = int | Sequence[int] | None

_reducing, _softmax = lru_cache(CACHED)(Reduce), lru_cache(CACHED, typed=True)(Softmax)


def _axes(op: str, dim: Dims, rank: int) -> Shape:
    return _checked_axes(op, tuple(dim) if isinstance(dim, list) else dim, rank)


@lru_cache(CACHED, typed=True)
def _checked_axes(op: str, dim: Dims, rank: int) -> Shape:
    dims = dim if isinstance(dim, Sequence) else () if dim is None else (dim,)
    axes = {layout.checked_dim(op, each, rank) for each in dims}
    if len(axes) != len(dims):
        raise ValueError(f"{op}: a dimension appears twice in {dim}.")
    return tuple(sorted(axes)) if axes and rank else tuple(range(rank))


def reduce(op: ReduceOp, x: Tensor, dim: Dims = None, keepdim: bool = True) -> Tensor:
    """The reduction in the accumulator's type."""
    if x.dtype not in FLOATS:
        x = cast(x, int64)
    order = x.layout and x.layout.second_order
    primitive = _reducing(op, x.shape, _axes(op, dim, len(x.shape)), x.dtype, keepdim, order)
    return repacked(primitive(x), primitive.final)


@lru_cache(CACHED)
def _without(shape: Shape, axes: Shape) -> Shape:
    return tuple(size for at, size in enumerate(shape) if at not in axes)


def _finish(kept: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    if keepdim:
        return kept
    return repacked(kept, _without(kept.shape, _axes("reduce", dim, len(kept.shape))))


def _total(op: ReduceOp, x: Tensor, dim: Dims, keepdim: bool, dtype: Any) -> Tensor:
    if dtype is None:
        return narrowed(reduce(op, x, dim, keepdim), x.dtype)
    return reduce(op, x.to(dtype), dim, keepdim).to(dtype)


@takes_axis
def sum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return _total("sum", input, dim, keepdim, dtype)


@takes_axis
def mean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return _total("mean", input, dim, keepdim, dtype)


def sum_to_size(input: Tensor, *size: Any) -> Tensor:
    """Undoes broadcasting."""
    if not (shape := layout.as_shape(size)):
        return sum(input)
    if input.shape == shape:
        return input
    if layout.broadcast_shape("sum_to_size", shape, input.shape) != input.shape:
        raise ValueError(f"sum_to_size: {shape} does not broadcast to {input.shape}.")
    aligned = (1,) * (input.ndim - len(shape)) + shape
    return repacked(sum(input, [dim for dim, n in enumerate(aligned) if n == 1], True), shape)


def _mirrored(x: Tensor) -> Tensor:
    """Values in the opposite order, so that a minimum is a maximum. It is its own inverse."""
    return -x if x.dtype in FLOATS else -1 - cast(x, int64)


@takes_axis
def amax(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return cast(reduce("max", input, dim, keepdim), input.dtype)


@takes_axis
def amin(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return cast(_mirrored(amax(_mirrored(input), dim, keepdim)), input.dtype)


@takes_axis
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    if dim is None:
        return repacked(reduce("argmax", input.flatten()), (1,) * input.ndim if keepdim else ())
    return reduce("argmax", input, as_integer(dim), keepdim)


@takes_axis
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return argmax(_mirrored(input.detach()), dim, keepdim)


def _found(x: Tensor, indices: Tensor, dim: int, keepdim: bool) -> Extremes:
    """The first of equal elements takes the gradient."""
    values = gather(x, dim, indices) if x.ndim else x.clone()
    return Extremes(_finish(values, dim, keepdim), _finish(indices, dim, keepdim))


@takes_axis
def max(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
    """The largest element; along a dimension, (values, indices); with a tensor, `maximum`."""
    if isinstance(dim, core.Tensor):
        return input.maximum(dim)
    return amax(input) if dim is None else _found(input, argmax(input, dim, True), dim, keepdim)


@takes_axis
def min(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
    if isinstance(dim, core.Tensor):
        return input.minimum(dim)
    return amin(input) if dim is None else _found(input, argmin(input, dim, True), dim, keepdim)


def _truth(holds: Tensor, input: Tensor) -> Tensor:
    return cast(holds, uint8 if input.dtype == uint8 else bool_)


@takes_axis
def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _truth(sum(input != 0, dim, keepdim) != 0, input)


@takes_axis
def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _truth(sum(input == 0, dim, keepdim) == 0, input)


def _variance(
    x: Tensor, dim: Dims, unbiased: bool | None, keepdim: bool, correction: float | None
) -> Tensor:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    if correction is None:
        correction = 1 if unbiased is None else int(unbiased)
    elif unbiased is not None:
        raise TypeError("var: give unbiased or correction, not both.")
    x = widened(x)
    count = prod(x.shape[axis] for axis in _axes("var", dim, x.ndim))
    squares = reduce("sum_squares", x - reduce("mean", x, dim), dim)
    return _finish(squares / builtins.max(count - correction, 0), dim, keepdim)


@takes_axis
def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    return narrowed(_variance(input, dim, unbiased, keepdim, correction), input.dtype)


@takes_axis
def std(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    variance = _variance(input, dim, unbiased, keepdim, correction)
    return narrowed(_flat_at_zero(variance).sqrt(), input.dtype)


def _flat_at_zero(x: Tensor) -> Tensor:
    """x, but with no gradient where it is zero, since a root has no finite slope there."""
    return where(x == 0, 0.0, x) if x.requires_grad else x


def norm(input: Tensor, p: Any = "fro", dim: Dims = None, keepdim: bool = False) -> Tensor:
    require_float("norm", input.dtype)
    if p in (2, "fro", None):
        total = _flat_at_zero(reduce("sum_squares", input, dim)).sqrt()
    elif isinstance(p, str):
        raise ValueError(f"norm: p is a number or 'fro', not {p!r}.")
    elif p in (inf, -inf):
        total = (amax if p > 0 else amin)(input.abs(), dim, True)
    elif p == 0:
        total = cast(reduce("sum", input != 0, dim), input.dtype)
    else:
        powers = _flat_at_zero(widened(input)).abs() ** p
        total = _flat_at_zero(reduce("sum", powers, dim)) ** (1 / p)
    return _finish(narrowed(total, input.dtype), dim, keepdim)


@takes_axis
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    x = widened(input) if input.dtype in FLOATS else input.float()
    peak = reduce("max" if x.numel() else "sum", x.detach(), dim)
    shift = where(peak.isinf(), 0.0, peak)
    total = reduce("sum", (x - shift).exp(), dim).log() + shift
    return _finish(narrowed(total, input.dtype), dim, keepdim)


@takes_axis
def softmax(input: Tensor, dim: int, dtype: Any = None) -> Tensor:
    x = input if dtype is None else input.to(dtype)
    return _softmax(x.shape, dim, x.dtype, False)(x)


@takes_axis
def log_softmax(input: Tensor, dim: int, dtype: Any = None) -> Tensor:
    x = input if dtype is None else input.to(dtype)
    return _softmax(x.shape, dim, x.dtype, True)(x)


@takes_axis
def diff(input: Tensor, n: int = 1, dim: int = -1) -> Tensor:
    for _ in range(n):
        size = input.size(dim)
        length = builtins.max(size - 1, 0)
        later, earlier = input.narrow(dim, size - length, length), input.narrow(dim, 0, length)
        input = later != earlier if input.dtype == bool_ else later - earlier
    return input if n else input.clone()
