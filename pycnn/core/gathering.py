"""Choosing and placing elements along one dimension, by number or by rank."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pycnn import core
from pycnn.core import creation, host, layout
from pycnn.core.elementwise import cast, where
from pycnn.core.primitives.indexing import Scatter, Sort, Take
from pycnn.core.primitives.views import repacked
from pycnn.core.spellings import takes_axis
from pycnn.dtypes import FLOATS, int32, int64

if TYPE_CHECKING:
    from pycnn.core.tensor import Tensor


class Extremes(NamedTuple):
    values: Tensor
    indices: Tensor


def _movable(x: Tensor) -> Tensor:
    return x if x.dtype in FLOATS else cast(x, int64)


def _require_choice(x: Tensor, dim: int, indices: Tensor) -> None:
    if indices.numel() and not x.shape[dim]:
        raise IndexError(f"A tensor of shape {x.shape} has nothing to choose in dimension {dim}.")


def take(x: Tensor, dim: int, line: Tensor, wraps: bool = True) -> Tensor:
    """x at a line of positions along `dim`. If it wraps, a negative one counts from the end."""
    _require_choice(x, dim, line)
    op = Take(dim, True, wraps)
    return op(x, line) if Take.moves(x, dim) else cast(op(cast(x, int64), line), x.dtype)


def put(x: Tensor, dim: int, indices: Tensor, values: Tensor, shared: bool = True) -> Tensor:
    """A copy of x with the values at the indices along `dim`."""
    _require_choice(x, dim, indices)
    scatter = Scatter(dim, shared, x.shape[dim], wraps=shared)
    line = (-1, *[1] * (x.ndim - dim - 1))
    ones = creation.ones(indices.shape, device=x.device)
    if shared:
        hits = Scatter(0, True, x.shape[dim], wraps=True)(ones, indices).reshape(line)
    else:
        hits = scatter(ones, indices)
    return where(hits != 0, cast(scatter(_movable(values), indices), x.dtype), x)


def _line(op: str, index: Tensor) -> Tensor:
    if index.dtype not in (int32, int64) or index.ndim > 1:
        raise TypeError(f"{op}: the index must be a line of integers, not {index.form[:2]}.")
    return cast(index, int64).flatten()


def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    axis = layout.checked_dim("index_select", dim, input.ndim)
    return take(input, axis, _line("index_select", index), wraps=False)


def index_add(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1
) -> Tensor:
    axis, line = layout.checked_dim("index_add", dim, input.ndim), _line("index_add", index)
    shape = (*input.shape[:axis], len(line), *input.shape[axis + 1 :])
    if (source.shape, source.dtype) != (shape, input.dtype):
        raise ValueError(f"index_add: the source must be {input.dtype} of shape {shape}.")
    _require_choice(input, axis, line)
    sums = Scatter(axis, True, input.shape[axis], accumulate=True)(_movable(source), line)
    return input.add(cast(sums, input.dtype), alpha=alpha)


def _matched(op: str, x: Tensor, dim: int, index: Tensor) -> tuple[int, Any]:
    """The dimension, and the index of the part of x that is as large as `index` in the others."""
    axis = layout.checked_dim(op, dim, x.ndim)
    if index.dtype not in (int32, int64) or not x.ndim == index.ndim > 0:
        raise TypeError(f"{op}: {x.shape} needs an int64 index of as many dimensions.")
    pairs = list(zip(index.shape, x.shape, strict=True))
    pairs[axis] = 0, 0
    if any(size > own for size, own in pairs):
        raise ValueError(f"{op}: {index.shape} may exceed {x.shape} only in dimension {dim}.")
    _require_choice(x, axis, index)
    if all(size == own for size, own in pairs):
        return axis, ...
    return axis, tuple(slice(None if size == own else size) for size, own in pairs)


def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    axis, part = _matched("gather", input, dim, index)
    x = input if part is ... else input[part]
    return cast(Take(axis, False)(_movable(x), cast(index, int64)), input.dtype)


def _source(op: str, x: Tensor, index: Tensor, src: Any) -> Tensor:
    if not isinstance(src, core.Tensor):
        return creation.full(index.shape, src, dtype=x.dtype, device=x.device)
    if src.dtype == x.dtype and src.ndim == index.ndim:
        part = src if src.shape == index.shape else src[tuple(map(slice, index.shape))]
        if part.shape == index.shape:
            return part
    raise ValueError(f"{op}: src must be {x.dtype}, and at least as large as {index.shape}.")


def scatter_(
    self: Tensor, dim: int, index: Tensor, src: Any = None, *, value: Any = None
) -> Tensor:
    axis, part = _matched("scatter", self, dim, index)
    values = _source("scatter", self, index, value if src is None else src)
    self[part] = put(
        self if part is ... else self[part], axis, cast(index, int64), values, shared=False
    )
    return self


def scatter(
    input: Tensor, dim: int, index: Tensor, src: Any = None, *, value: Any = None
) -> Tensor:
    return scatter_(input.clone(), dim, index, src, value=value)


def scatter_add_(self: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    axis, part = _matched("scatter_add", self, dim, index)
    values = _movable(_source("scatter_add", self, index, src))
    sums = Scatter(axis, False, self.shape[axis], accumulate=True)(values, cast(index, int64))
    self[part].add_(cast(sums, self.dtype))
    return self


def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return scatter_add_(input.clone(), dim, index, src)


def flip(input: Tensor, *order: Any, dims: Any = ()) -> Tensor:
    axes = [layout.checked_dim("flip", d, input.ndim) for d in layout.as_shape(order or (dims,))]
    if len(set(axes)) < len(axes):
        raise ValueError(f"flip: a dimension appears twice in {axes}.")
    x = input
    for axis in axes if input.ndim else ():
        x = take(x, axis, creation.arange(x.shape[axis] - 1, -1, -1, device=x.device))
    return x.clone() if x is input else x


@takes_axis
def repeat_interleave(input: Tensor, repeats: Any, dim: int | None = None) -> Tensor:
    """If `repeats` is a tensor, the result's shape depends on it, so the host reads it."""
    x, axis = (
        (input.flatten(), 0)
        if dim is None
        else (input, layout.checked_dim("repeat_interleave", dim, input.ndim))
    )
    counts = host.read(repeats) if isinstance(repeats, core.Tensor) else repeats
    places = creation.computed(np.arange(x.shape[axis]).repeat(counts), device=x.device)
    return take(x, axis, places)


def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    """The result's shape depends on the values, so the host reads them."""
    values = host.read(input != 0)
    places = np.argwhere(np.atleast_1d(values) if as_tuple else values)
    result = creation.tensor(places, device=input.device)
    return result.unbind(1) if as_tuple else result


@takes_axis
def sort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False
) -> Extremes:
    """Always stable."""
    axis = layout.checked_dim("sort", dim, input.ndim)
    x = _movable(input) if input.ndim else _movable(input).reshape(1)
    values, indices = Sort(axis, bool(descending)).apply(x)
    return Extremes(
        repacked(cast(values, input.dtype), input.shape), repacked(indices, input.shape)
    )


@takes_axis
def argsort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False
) -> Tensor:
    return sort(input.detach(), dim, descending).indices


@takes_axis
def topk(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Extremes:
    """Always in order, which `sorted=False` allows too."""
    if not 0 <= k <= input.size(dim):
        raise ValueError(f"topk: dimension {dim} of {input.shape} does not have {k} elements.")
    indices = argsort(input, dim, largest).narrow(dim, 0, k).contiguous()
    return Extremes(gather(input, dim, indices), indices)
