"""Where a tensor's elements lie: densely in row-major order, but channels-last if it is 4-D."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from operator import index as as_integer
from typing import Any

import numpy as np

from pycnn.core.storage import CACHED
from pycnn.dtypes import Array, DType
from pycnn.problems import Shape, View

_CHANNELS_LAST = (0, 2, 3, 1)
_CHANNELS_FIRST = (0, 3, 1, 2)


def order(rank: int) -> Sequence[int]:
    """The dimensions from the outermost in storage to the innermost."""
    return _CHANNELS_LAST if rank == 4 else range(rank)


def stored_shape(shape: Shape) -> Shape:
    return tuple(shape[dim] for dim in _CHANNELS_LAST) if len(shape) == 4 else shape


def visible_shape(stored: Shape) -> Shape:
    return tuple(stored[dim] for dim in _CHANNELS_FIRST) if len(stored) == 4 else stored


def to_stored(array: Array) -> Array:
    return array.transpose(_CHANNELS_LAST) if array.ndim == 4 else array


def from_stored(array: Array) -> Array:
    return np.ascontiguousarray(array.transpose(_CHANNELS_FIRST)) if array.ndim == 4 else array


def is_row_major(shape: Shape) -> bool:
    return len(shape) != 4 or shape[1] == 1 or shape[2] * shape[3] == 1


def view_of(shape: Shape, dtype: DType, dims: Sequence[int] | None = None) -> View:
    """All of a tensor, with its dimensions stored in the order `dims` (by default, the usual)."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(order(len(shape)) if dims is None else dims):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return View(dtype, prod(shape), tuple(strides))


@lru_cache(CACHED)
def broadcast_view(shape: Shape, dtype: DType, target: Shape) -> View:
    view = view_of(shape, dtype)
    own = (0 if size == 1 else stride for size, stride in zip(shape, view.strides, strict=True))
    return view._replace(strides=(0,) * (len(target) - len(shape)) + tuple(own))


def broadcast_shape(op: str, *shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise ValueError(
            f"{op}: the shapes {listed} do not broadcast. Counted from the last, each dimension "
            "must be equal in all of them, or 1."
        ) from None


def checked_dim(op: str, dim: int, rank: int) -> int:
    """A dimension counted from the front. A scalar accepts 0 and -1."""
    bound = max(rank, 1)
    if not -bound <= as_integer(dim) < bound:
        raise IndexError(f"{op}: there is no dimension {dim} in a tensor of {rank} dimensions.")
    return dim % bound


def as_shape(sizes: tuple[Any, ...]) -> Shape:
    """From the arguments of a call such as f(2, 3) or f((2, 3))."""
    if len(sizes) == 1 and isinstance(sizes[0], (tuple, list)):
        return tuple(map(as_integer, sizes[0]))
    return tuple(map(as_integer, sizes))


def around(shape: Shape, dim: int) -> tuple[int, int, int]:
    """The (outer, length, inner) form of a tensor's storage, around one of its dimensions."""
    stored = stored_shape(shape) or (1,)
    at = order(len(stored)).index(dim)
    return prod(stored[:at]), stored[at], prod(stored[at + 1 :])


def region(shape: Shape, dtype: DType, index: Any) -> tuple[Shape, View]:
    """The elements that an index of integers, slices, None and ... selects."""
    return _region(shape, dtype, *map(_hashable, index if isinstance(index, tuple) else [index]))


def _hashable(item: Any) -> Any:
    if isinstance(item, slice):
        return item.start, item.stop, item.step
    if item is None or item is ... or type(item) is int or isinstance(item, np.integer):
        return item
    if getattr(item, "shape", None) == () and item.dtype.kind in "iu":
        return int(item)
    raise TypeError(
        f"An index is made of integers, slices, lists, tensors, None and one ..., not {item!r}."
    )


@lru_cache(CACHED)
def _region(shape: Shape, dtype: DType, *index: Any) -> tuple[Shape, View]:
    items = [slice(*item) if isinstance(item, tuple) else item for item in index]
    if sum(item is ... for item in items) > 1:
        raise IndexError("An index can hold only one ... (ellipsis).")
    spare = len(shape) - sum(item is not None and item is not ... for item in items)
    if spare < 0:
        raise IndexError(f"There are too many indices for a tensor of shape {shape}.")
    gap = next((at for at, item in enumerate(items) if item is ...), len(items))
    items[gap : gap + 1] = [slice(None)] * spare

    whole = view_of(shape, dtype)
    dims = iter(zip(shape, whole.strides, strict=True))
    kept: list[tuple[int, int]] = []
    offset = 0
    for item in items:
        size, stride = (1, 0) if item is None else next(dims, (0, 0))
        if item is None or isinstance(item, slice):
            chosen = range(size)[item or slice(None)]
            if chosen.step < 0:
                raise ValueError(f"The step of a slice must be positive, not {chosen.step}.")
            kept.append((len(chosen), stride * chosen.step))
            offset += stride * chosen.start if chosen else 0
        else:
            offset += stride * _position(item, size)
    strides = tuple(stride for _, stride in kept)
    return tuple(size for size, _ in kept), whole._replace(strides=strides, offset=offset)


def _position(item: int, size: int) -> int:
    if not -size <= item < size:
        raise IndexError(f"The index {item} is out of range for a dimension of size {size}.")
    return int(item) % size
