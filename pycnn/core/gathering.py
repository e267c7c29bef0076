"""Choosing elements by number, by a mask or by rank, as in `images[order[:64]]`."""

from __future__ import annotations

import operator
from math import prod
from typing import Any

import numpy as np

from pycnn.core import creation, layout, shaping
from pycnn.core.elementwise import cast, compute
from pycnn.core.precision import precision
from pycnn.core.recorder import refuse_recording
from pycnn.core.storage import Storage, run_checked
from pycnn.core.tape import record
from pycnn.core.tensor import Tensor
from pycnn.dtypes import FLOATS, INTEGERS, Array, bool_, float32, float64, int64
from pycnn.problems import Scatter, Shape, Take

_LISTS = (Tensor, list, range, np.ndarray)
_ALL = slice(None)


def indexed(x: Tensor, index: Any) -> Tensor:
    """x[index]. The common forms with lists of numbers stay on the device."""
    if isinstance(index, _LISTS):
        chosen = _as_index(x, index)
        return _masked(x, chosen) if chosen.dtype == bool_ else _rows_of(x, chosen)
    if not _has_lists(index):
        return shaping.select(x, index)
    *before, last = (_as_index(x, item) if _is_list(item) else item for item in index)
    if _is_line(last) and all(isinstance(item, slice) and item == _ALL for item in before):
        return _along(x, len(before), last)
    if _is_line(last) and len(before) == 1 and _is_line(before[0]) and len(before[0]) == len(last):
        return _pairs_of(x, before[0], last)
    places = _places(x.shape, index)
    distinct = x.requires_grad and np.unique(places).size == places.size
    return _rows_of(x.flatten(), creation.tensor(places, device=x.device), distinct)


def assign(x: Tensor, index: Any, value: Any) -> None:
    """x[index] = value. Of two values for one element, the last stays."""
    if not _has_lists(index):
        return shaping.assign(x, index, value)
    values = creation.as_tensor(value, x.dtype, x.device)
    if isinstance(index, Tensor) and index.dtype == bool_ and not values.ndim:
        _require_fit(x, index)
        mask = index.to(x.device).reshape(*index.shape, *[1] * (x.ndim - index.ndim))
        x.copy_(x.masked_fill(mask, values))
        return
    places, sources = _places(x.shape, index), np.arange(x.numel())
    sources[places.ravel()] = x.numel() + np.arange(places.size)
    both = shaping.cat([x.flatten(), values.expand(places.shape).flatten()])
    x.copy_(_rows_of(both, creation.tensor(sources, device=x.device), True).reshape(x.shape))


def _is_list(item: Any) -> bool:
    return isinstance(item, _LISTS) and getattr(item, "ndim", 1) > 0


def _has_lists(index: Any) -> bool:
    return any(map(_is_list, index)) if isinstance(index, tuple) else _is_list(index)


def _is_line(item: Any) -> bool:
    return isinstance(item, Tensor) and item.ndim == 1 and item.dtype != bool_


def _places(shape: Shape, index: Any) -> Array:
    """Where any index points, in row-major order. Unlike NumPy, PyTorch applies integers first."""
    refuse_recording("this form of index, which is worked out on the host")
    plain: list[Any] = []
    lists: list[Any] = []
    for item in index if isinstance(index, tuple) else [index]:
        if _is_list(item):
            lists.append(array := np.asarray(item, None if len(item) else int64))
            plain += [_ALL] * (array.ndim if array.dtype == bool_ else 1)
        elif item is None or item is ... or isinstance(item, slice):
            plain.append(item)
            lists.append(... if item is ... else _ALL)
        else:
            plain.append(operator.index(item))
    return np.arange(prod(shape)).reshape(shape)[tuple(plain)][tuple(lists)]


def _as_index(x: Tensor, index: Any) -> Tensor:
    chosen = creation.as_tensor(index, device=x.device)
    if (chosen.numel() and chosen.dtype not in INTEGERS) or not x.ndim:
        raise TypeError(f"A tensor of shape {x.shape} cannot be indexed by {chosen.dtype} values.")
    return chosen


def _from_front(numbers: Tensor, length: int) -> Tensor:
    numbers = cast(numbers, int64)
    return compute("where", (numbers < 0) & (numbers >= -length), numbers + length, numbers)


def _rows_of(x: Tensor, rows: Tensor, distinct: bool = False) -> Tensor:
    (length, *rest), count, width = x.shape, rows.numel(), prod(x.shape[1:])
    if count and not length:
        raise IndexError(f"A tensor of shape {x.shape} has no rows to choose.")
    flat = _from_front(rows, length).reshape(count, 1)

    # Take moves floats, bit for bit. A row is contiguous in storage, whatever its own order, so
    # a row of integers passes for floats if its bytes divide into them.
    fits = x.dtype in FLOATS or width * x.dtype.itemsize % 4 == 0
    source = x if fits else cast(x, int64)
    moved = x.dtype if x.dtype in FLOATS else float32
    sizes = 1, width * source.dtype.itemsize // moved.itemsize, length, count
    places = flat.expand(count, sizes[1]).storage
    (taken,) = run_checked(Take(*sizes, moved), x.device, source.storage, places)
    result = cast(Tensor(taken, (count, *rest), source.dtype), x.dtype)

    def backward(dy: Tensor) -> list[Tensor]:
        """A row chosen twice needs a sum, which a product with a 0/1 matrix does in fixed order."""
        if distinct:
            return [_scattered(dy, sizes, places, (length, *rest))]
        choices = creation.arange(length, device=dy.device).reshape(length, 1) == flat.flatten()
        with precision("float32"):
            dx = cast(choices, dy.dtype) @ Tensor(dy.storage, (count, width), dy.dtype)
        return [Tensor(dx.storage, (length, *rest), dy.dtype)]

    record("index", result, (x,), backward)
    result = result if rows.ndim == 1 else result.reshape(*rows.shape, *rest)
    if not rows.ndim:  # for more than one number, PyTorch copies too
        result.storage.taken_from(x.storage)
    return result


def _scattered(dy: Tensor, sizes: tuple[int, int, int, int], at: Storage, shape: Shape) -> Tensor:
    (dx,) = run_checked(Scatter(*sizes, dy.dtype), dy.device, dy.storage, at)
    return Tensor(dx, shape, dy.dtype)


def _require_fit(x: Tensor, mask: Tensor) -> None:
    if mask.shape != x.shape[: mask.ndim]:
        raise IndexError(f"A mask of shape {mask.shape} does not fit a tensor of shape {x.shape}.")


def _masked(x: Tensor, mask: Tensor) -> Tensor:
    """The result's shape depends on the mask's values, so the host reads them."""
    _require_fit(x, mask)
    rows = creation.tensor(np.flatnonzero(mask.numpy()), device=x.device)
    return _rows_of(x.reshape(mask.numel(), *x.shape[mask.ndim :]), rows, distinct=True)


def _along(x: Tensor, dim: int, numbers: Tensor, distinct: bool = False) -> Tensor:
    line = _from_front(numbers, x.size(dim)).reshape(numbers.numel(), *[1] * (x.ndim - dim - 1))
    return gather(x, dim, line.expand(*x.shape[:dim], len(line), *x.shape[dim + 1 :]), distinct)


def _pairs_of(x: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    line = _from_front(columns, x.size(1)).reshape(len(columns), *[1] * (x.ndim - 1))
    places = line.expand(len(line), 1, *x.shape[2:])
    return gather(_rows_of(x, rows), 1, places).squeeze(1)


def gather(x: Tensor, dim: int, index: Tensor, distinct: bool = False) -> Tensor:
    """`distinct` promises that no element is chosen twice, which makes the gradient cheap."""
    axis, shape = layout.checked_dim("gather", dim, x.ndim), x.shape
    before, after = shape[:axis], shape[axis + 1 :]
    if index.dtype != int64 or not x.ndim == index.ndim > 0:
        raise TypeError(f"gather: {shape} needs an int64 index of as many dimensions.")
    if (index.shape[:axis], index.shape[axis + 1 :]) != (before, after):
        raise ValueError(f"gather: {index.shape} may differ from {shape} only in dimension {dim}.")
    outer, length, inner = layout.around(shape, axis)
    if index.numel() and not length:
        raise IndexError(f"A tensor of shape {shape} has nothing to choose.")
    sizes = outer, inner, length, index.shape[axis]
    source, moved = (x, x.dtype) if x.dtype in FLOATS else (cast(x, int64), float64)
    (taken,) = run_checked(Take(*sizes, moved), x.device, source.storage, index.storage)
    result = cast(Tensor(taken, index.shape, source.dtype), x.dtype)

    def backward(dy: Tensor) -> list[Tensor]:
        if distinct or sizes[3] == 1:
            return [_scattered(dy, sizes, index.storage, shape)]
        positions = creation.arange(length, device=dy.device).reshape(length, 1, *[1] * len(after))
        hits = index.unsqueeze(axis) == positions
        return [cast(compute("where", hits, dy.unsqueeze(axis), 0.0).sum(axis + 1), dy.dtype)]

    return record("gather", result, (x,), backward, (index.storage,))


def flip(x: Tensor, dims: Shape) -> Tensor:
    for axis in [layout.checked_dim("flip", dim, x.ndim) for dim in dims]:
        x = _along(x, axis, creation.arange(x.size(axis) - 1, -1, -1, device=x.device), True)
    return x if dims else x.clone()


def argsort(x: Tensor, dim: int, descending: bool, k: int | None = None) -> Tensor:
    """The first k places in order, found on the host. Ties keep their order; NaN is the largest."""
    axis = layout.checked_dim("sort", dim, x.ndim)
    if k is not None and not 0 <= k <= x.size(axis):
        raise ValueError(f"topk: dimension {dim} of {x.shape} does not have {k} elements.")
    values = cast(x.detach(), float64 if x.dtype in FLOATS else int64).numpy()
    if descending:
        rising = np.flip(values, axis).argsort(axis, kind="stable")
        order = np.flip(x.size(axis) - 1 - rising, axis)
    else:
        order = values.argsort(axis, kind="stable")
    return creation.tensor(order[(*[_ALL] * axis, slice(k))], device=x.device)
