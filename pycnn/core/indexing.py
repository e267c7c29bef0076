"""x[index] and x[index] = value. Integers and slices give views; lists and masks give copies."""

from __future__ import annotations

from functools import lru_cache
from math import prod
from operator import index as as_integer
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pycnn import core
from pycnn.core import creation, gathering, host
from pycnn.core.context import context
from pycnn.core.primitives.indexing import Scatter, multiples
from pycnn.core.primitives.views import Slice, repacked
from pycnn.core.storage import CACHED
from pycnn.dtypes import INTEGERS, bool_, int64, uint8
from pycnn.problems import Shape

if TYPE_CHECKING:
    from pycnn.core.tensor import Tensor

_ALL = (None, None, None)


class _Choice(NamedTuple):
    """Elements chosen by number, as positions in one dimension of a rearranged view."""

    view: Tensor  # the indexed dimensions are neighbours in it
    merged: Shape  # its shape with those as one
    dim: int
    positions: Tensor
    shape: Shape  # of the result

    @property
    def source(self) -> Tensor:
        return self.view if self.view.shape == self.merged else self.view.reshape(self.merged)

    @property
    def taken(self) -> Shape:
        return (*self.merged[: self.dim], len(self.positions), *self.merged[self.dim + 1 :])


def get(x: Tensor, index: Any) -> Tensor:
    if type(index) is int:  # as a data set is read
        return _slicing(x.shape, index)[0].apply(x)[0]
    op, lists = _parsed(x, index)
    if not lists:
        return op(x)
    choice = _chosen(x if op.is_whole else op(x), lists)
    result = repacked(gathering.take(choice.source, choice.dim, choice.positions), choice.shape)
    if not any(each.ndim for _, each in lists):
        result.root.read_only = "It was chosen by a tensor in a compiled function. Use x[i] = ..."
    return result


def assign(x: Tensor, index: Any, value: Any) -> None:
    """Of two values for one element, the last stays."""
    op, lists = _parsed(x, index)
    view = x if op.is_whole else op(x)
    if not isinstance(value, core.Tensor | int | float | np.generic):
        value = creation.tensor(value, x.dtype, x.device)
    if not lists:
        view.copy_(_fitted(value, view.shape))
    elif len(lists) == 1 and lists[0][1].dtype == bool_ and not getattr(value, "ndim", 0):
        ((dim, mask),) = lists
        _require_fit(view, dim, mask)
        view.masked_fill_(mask.reshape(mask.shape + (1,) * (view.ndim - dim - mask.ndim)), value)
    else:
        choice = _chosen(view, lists)
        values = _fitted(creation.as_tensor(value, x.dtype, x.device), choice.shape)
        values = values.expand(choice.shape).reshape(choice.taken)
        source, dim = choice.source, choice.dim
        gathering.put_(
            source, Scatter(dim, True, source.shape[dim], wraps=True), choice.positions, values
        )
        if source.root is not x.root:
            choice.view.copy_(source.reshape(choice.view.shape))


def _fitted(value: Any, shape: Shape) -> Any:
    """Leading dimensions of size 1 do not count."""
    if not isinstance(value, core.Tensor):
        return value
    spare = max(value.ndim - len(shape), 0)
    own = value.shape[spare:]
    pairs = zip(reversed(own), reversed(shape), strict=False)
    if prod(value.shape[:spare]) != 1 or any(size not in (1, room) for size, room in pairs):
        raise ValueError(f"A value of shape {value.shape} does not broadcast to {shape}.")
    return value.reshape(own) if spare else value


def _parsed(x: Tensor, index: Any) -> tuple[Slice, list[tuple[int, Tensor]]]:
    """The view that the plain items give, and each list with its dimension in that view."""
    if isinstance(index, list) and len(index) < 32:
        # PyTorch reads a short list as a tuple, unless it holds only numbers.
        index = index if all(map(np.isscalar, index)) else tuple(index)
    items: list[Any] = []
    lists = []
    for item in index if isinstance(index, tuple) else (index,):
        if type(item) is slice:
            bounds = item.start, item.stop, item.step
            items.append(tuple([each if each is None else as_integer(each) for each in bounds]))
        elif type(item) is int or item is None or item is ...:
            items.append(item)
        else:
            chosen = _as_index(x, item)
            if isinstance(chosen, int):
                items.append(chosen)
            elif chosen.dtype == bool_ and not chosen.ndim:  # it masks a new dimension
                lists.append((len(items), chosen.reshape(1)))
                items.append(None)
            else:
                lists.append((len(items), chosen))
                items += [_ALL] * (chosen.ndim if chosen.dtype == bool_ else 1)
    op, dims = _slicing(x.shape, *items)
    return op, [(dims[at], item) for at, item in lists]


def _as_index(x: Tensor, item: Any) -> int | Tensor:
    if isinstance(item, np.integer):
        return int(item)
    if not isinstance(item, core.Tensor | list | tuple | range | np.ndarray | bool | np.bool_):
        raise TypeError(
            f"An index is made of integers, slices, lists, tensors, None and one ..., not {item!r}."
        )
    numbers = item if isinstance(item, core.Tensor) else creation.tensor(item, device=x.device)
    is_mask = numbers.dtype in (bool_, uint8)
    if numbers.numel() and numbers.dtype not in INTEGERS:
        raise TypeError(f"A tensor cannot be indexed by {numbers.dtype} values.")
    if not (numbers.ndim or is_mask or context.recorder or context.tracer):
        return int(numbers)
    dtype = bool_ if is_mask else int64
    return numbers.to(dtype) if numbers.device is x.device else numbers.to(x.device, dtype)


@lru_cache(CACHED)
def _slicing(shape: Shape, *items: Any) -> tuple[Slice, list[int]]:
    """A slice is given as (start, stop, step). Also gives each item's dimension in the view."""
    if items.count(...) > 1:
        raise IndexError("An index can hold only one ... (ellipsis).")
    spare = len(shape) - sum(item is not None and item is not ... for item in items)
    if spare < 0:
        raise IndexError(f"There are too many indices for a tensor of shape {shape}.")
    slices: list[slice] = []
    kept: list[int] = []
    dims = []
    for item in items if ... in items else (*items, ...):
        dims.append(len(kept))
        if item is None:
            kept.append(1)
        elif item is ...:
            kept += shape[len(slices) : len(slices) + spare]
            slices += [slice(None)] * spare
        elif isinstance(item, tuple):
            if item[2] is not None and item[2] < 1:
                raise ValueError(f"The step of a slice must be positive, not {item[2]}.")
            kept.append(len(range(shape[len(slices)])[slice(*item)]))
            slices.append(slice(*item))
        elif -(size := shape[len(slices)]) <= item < size:
            slices.append(slice(item, item + 1 or None))
        else:
            raise IndexError(f"The index {item} is out of range for a dimension of size {size}.")
    return Slice(shape, slices, tuple(kept)), dims


def _require_fit(x: Tensor, dim: int, mask: Tensor) -> None:
    if mask.shape != x.shape[dim : dim + mask.ndim]:
        raise IndexError(f"A mask of shape {mask.shape} does not fit a tensor of shape {x.shape}.")


def _chosen(view: Tensor, lists: list[tuple[int, Tensor]]) -> _Choice:
    spans, numbers = [], []  # the dimensions that each list indexes, and its positions in them
    for dim, item in lists:
        spans.append(range(dim, dim + (item.ndim if item.dtype == bool_ else 1)))
        if item.dtype == bool_:  # the result's shape depends on its values, so the host reads it
            _require_fit(view, dim, item)
            item = creation.tensor(np.flatnonzero(host.read(item)), device=view.device)
        numbers.append(item)
    sizes = [prod(view.shape[dim] for dim in span) for span in spans]
    if len(lists) == 1:
        positions = numbers[0]
    else:
        # Looking a number up checks it against its own dimension.
        terms = []
        for at, (each, size) in enumerate(zip(numbers, sizes, strict=True)):
            table = multiples(0, prod(sizes[at + 1 :]), size, view.device)
            terms.append(repacked(gathering.take(table, 0, each.flatten()), each.shape))
        positions = sum(terms[1:], terms[0])
    # The chosen dimension takes the lists' place, or comes first if slices part them.
    indexed = [dim for span in spans for dim in span]
    first = indexed[0]
    if indexed[-1] - first >= len(indexed):
        view = view.permute(indexed + [dim for dim in range(view.ndim) if dim not in indexed])
        first = 0
    before, after = view.shape[:first], view.shape[first + len(indexed) :]
    merged, shape = (*before, prod(sizes), *after), (*before, *positions.shape, *after)
    return _Choice(view, merged, first, positions.flatten(), shape)
