"""Choosing and placing elements along one dimension, by number or by rank."""

from __future__ import annotations

from operator import index as as_integer
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pycnn import core
from pycnn.core import creation, host, in_place, layout
from pycnn.core.context import context
from pycnn.core.elementwise import cast
from pycnn.core.mapping import may_share
from pycnn.core.primitives.indexing import Flip, Scatter, Sort, Take
from pycnn.core.primitives.views import repacked
from pycnn.core.spellings import takes_axis
from pycnn.core.tape import tracks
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


def put(x: Tensor, op: Scatter, indices: Tensor, values: Tensor) -> Tensor:
    """A copy of x, with the values placed or added at the indices."""
    _require_choice(x, op.dim, indices)
    return cast(op(_movable(values), indices, _movable(x)), x.dtype)


def put_(x: Tensor, op: Scatter, indices: Tensor, values: Tensor) -> Tensor:
    """Unless it needs a history, this touches only the chosen elements."""
    is_plain = x.dtype in FLOATS or x.dtype == int64
    if not is_plain or tracks(x, values) or context.tracer is not None:
        return x.copy_(put(x, op, indices, values))
    _require_choice(x, op.dim, indices)
    values, indices = (each.clone() if may_share(each, x) else each for each in (values, indices))
    op.solve(values, indices, x.storage)
    return in_place.counted(x)


def _line(op: str, index: Tensor) -> Tensor:
    if index.dtype not in (int32, int64) or index.ndim > 1:
        raise TypeError(f"{op}: the index must be a line of integers, not {index.form[:2]}.")
    return cast(index, int64).flatten()


def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    axis = layout.checked_dim("index_select", dim, input.ndim)
    return take(input, axis, _line("index_select", index), wraps=False)


def _adding_lines(
    x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float
) -> tuple[Scatter, Tensor, Tensor]:
    axis, line = layout.checked_dim("index_add", dim, x.ndim), _line("index_add", index)
    shape = (*x.shape[:axis], len(line), *x.shape[axis + 1 :])
    if (source.shape, source.dtype) != (shape, x.dtype):
        raise ValueError(f"index_add: the source must be {x.dtype} of shape {shape}.")
    scaled = source if alpha == 1 else cast(source * alpha, x.dtype)
    return Scatter(axis, True, x.shape[axis], accumulate=True), line, scaled


def index_add(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1
) -> Tensor:
    return put(input, *_adding_lines(input, dim, index, source, alpha))


def index_add_(
    self: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1
) -> Tensor:
    return put_(self, *_adding_lines(self, dim, index, source, alpha))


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


def _scattered(op: str, x: Tensor, dim: int, index: Tensor, src: Any) -> Tensor:
    axis, part = _matched(op, x, dim, index)
    scatter = Scatter(axis, False, x.shape[axis], accumulate=op == "scatter_add")
    put_(x if part is ... else x[part], scatter, cast(index, int64), _source(op, x, index, src))
    return x


def scatter_(
    self: Tensor, dim: int, index: Tensor, src: Any = None, *, value: Any = None
) -> Tensor:
    return _scattered("scatter", self, dim, index, value if src is None else src)


def scatter(
    input: Tensor, dim: int, index: Tensor, src: Any = None, *, value: Any = None
) -> Tensor:
    return scatter_(input.clone(), dim, index, src, value=value)


def scatter_add_(self: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return _scattered("scatter_add", self, dim, index, src)


def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return scatter_add_(input.clone(), dim, index, src)


def flip(input: Tensor, *order: Any, dims: Any = ()) -> Tensor:
    axes = [layout.checked_dim("flip", d, input.ndim) for d in layout.as_shape(order or (dims,))]
    if len(set(axes)) < len(axes):
        raise ValueError(f"flip: a dimension appears twice in {axes}.")
    x = input
    for axis in axes if input.ndim else ():
        line = creation.arange(x.shape[axis] - 1, -1, -1, device=x.device)
        x = Flip(axis, True)(x, line) if x.dtype in FLOATS else take(x, axis, line)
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


def _sorted(op: str, x: Tensor, dim: int, descending: bool, count: int | None = None) -> Extremes:
    if not x.ndim:
        return Extremes(*(repacked(y, ()) for y in _sorted(op, x.reshape(1), dim, descending)))
    axis = layout.checked_dim(op, dim, x.ndim)
    sorting = Sort(axis, bool(descending), x.shape[axis] if count is None else count)
    values, indices = sorting.apply(_movable(x))
    return Extremes(cast(values, x.dtype), indices)


@takes_axis
def sort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False
) -> Extremes:
    """Always stable."""
    return _sorted("sort", input, dim, descending)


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
    return _sorted("topk", input, dim, largest, as_integer(k))
