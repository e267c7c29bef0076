"""Ops that rearrange elements. Tensors are dense, so all but some reshapes are copies."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from math import prod
from typing import Any

from pycnn.core import creation, elementwise, layout
from pycnn.core.storage import CACHED, Storage, allocate, filling, run
from pycnn.core.tape import record, tracks
from pycnn.core.tensor import Tensor
from pycnn.dtypes import DType
from pycnn.problems import Map, Shape, View


def reshape(x: Tensor, wanted: Shape) -> Tensor:
    before = x.shape
    shape, copies = _reshaping(before, wanted, x.dtype)
    result = x.alias(shape)
    for copy in copies:
        result = result.like(run(copy, x.device, result.storage)[0])
        result.storage.taken_from(x.storage)
    return record("reshape", result, (x,), lambda dy: [reshape(dy, before)])


@lru_cache(CACHED)
def _reshaping(before: Shape, wanted: Shape, dtype: DType) -> tuple[Shape, list[Map]]:
    """The full shape, and the copies that keep the elements in PyTorch's order."""
    size, known = prod(before), prod(length for length in wanted if length != -1)
    after = tuple(size // known if length == -1 and known else length for length in wanted)
    if wanted.count(-1) > 1 or min(after, default=0) < 0 or prod(after) != size:
        raise ValueError(
            f"reshape: the {size} elements of {before} cannot be arranged as {wanted}."
        )
    copies = []
    if not (len(before) == len(after) == 4 and before[:2] == after[:2]):
        if not layout.is_row_major(before):
            copies.append(_extraction(before, *_both_orders(before, dtype)))
        if not layout.is_row_major(after):
            copies.append(_extraction(after, *reversed(_both_orders(after, dtype))))
    return after, copies


def _both_orders(shape: Shape, dtype: DType) -> tuple[View, View]:
    return layout.view_of(shape, dtype), layout.view_of(shape, dtype, range(4))


@lru_cache(CACHED)
def _extraction(shape: Shape, source: View | float, target: View) -> Map:
    return Map.strided("copy", shape, [source], target)


def flatten(x: Tensor, start_dim: int, end_dim: int) -> Tensor:
    shape = x.shape
    first, last = (layout.checked_dim("flatten", dim, len(shape)) for dim in (start_dim, end_dim))
    if first > last:
        raise ValueError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}.")
    return reshape(x, (*shape[:first], prod(shape[first : last + 1]), *shape[last + 1 :]))


@lru_cache(CACHED)
def _gathering(shape: Shape, view: View) -> Map:
    return _extraction(shape, view, layout.view_of(shape, view.dtype))


def _take(x: Tensor, shape: Shape, view: View) -> Tensor:
    return Tensor(run(_gathering(shape, view), x.device, x.storage)[0], shape, x.dtype)


def _put(value: Tensor | float, shape: Shape, view: View, target: Storage) -> None:
    if isinstance(value, Tensor):
        source = layout.broadcast_view(value.shape, value.dtype, shape)
        run(_extraction(shape, source, view), target.device, value.storage, target)
    else:
        run(_extraction(shape, float(value), view), target.device, target)


def _extract(name: str, x: Tensor, shape: Shape, view: View, details: Any = None) -> Tensor:
    """Copies out a view that holds no element twice."""
    whole = x.shape

    def backward(dy: Tensor) -> list[Tensor]:
        if prod(shape) == view.size:
            dx = allocate(dy.device, view.size * dy.dtype.itemsize)
        else:
            (dx,) = run(filling(view.size, dy.dtype, 0), dy.device)
        _put(dy, shape, view, dx)
        return [Tensor(dx, whole, dy.dtype)]

    result = _take(x, shape, view)
    result.storage.taken_from(x.storage)
    return record(name, result, (x,), backward, details=details)


def permute(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    return _extract("permute", x, *_permuted(x.shape, x.dtype, dims), dims)


@lru_cache(CACHED)
def _permuted(shape: Shape, dtype: DType, dims: tuple[int, ...]) -> tuple[Shape, View]:
    order = [layout.checked_dim("permute", dim, len(shape)) for dim in dims]
    if sorted(order) != list(range(len(shape))):
        raise ValueError(f"permute: {dims} must name each dimension of {shape} once.")
    view = layout.view_of(shape, dtype)
    strides = tuple(view.strides[dim] for dim in order)
    return tuple(shape[dim] for dim in order), view._replace(strides=strides)


def expand(x: Tensor, sizes: Shape) -> Tensor:
    before = x.shape
    aligned = (1,) * (len(sizes) - x.ndim) + before
    shape = tuple(own if size == -1 else size for size, own in zip(sizes, aligned, strict=False))
    if layout.broadcast_shape("expand", before, shape) != shape:
        raise ValueError(f"expand: {before} does not broadcast to {sizes}.")
    result = _take(x, shape, layout.broadcast_view(before, x.dtype, shape))
    result.storage.taken_from(x.storage)
    return record("expand", result, (x,), lambda dy: [dy.sum_to_size(before)])


def repeat(x: Tensor, repeats: Shape) -> Tensor:
    if len(repeats) < x.ndim or min(repeats, default=0) < 0:
        raise ValueError(f"repeat: {repeats} is not a count for each dimension of {x.shape}.")
    x = reshape(x, (1,) * (len(repeats) - x.ndim) + x.shape).clone()
    for dim, count in enumerate(repeats):
        if count != 1:
            x = cat([x] * count or [x[along(dim, 0, 0)]], dim)
    return x


def select(x: Tensor, index: Any) -> Tensor:
    return _extract("index", x, *layout.region(x.shape, x.dtype, index))


def assign(x: Tensor, index: Any, value: Any) -> None:
    """x[index] = value."""
    shape, view = layout.region(x.shape, x.dtype, index)
    if not isinstance(value, Tensor | int | float):
        value = creation.tensor(value, x.dtype, x.device)
    source = value if isinstance(value, Tensor) else None
    if source is not None and layout.broadcast_shape("assign", source.shape, shape) != shape:
        raise ValueError(f"A value of shape {source.shape} does not fit a selection of {shape}.")
    if not tracks(x, source):
        _put(value, shape, view, x.storage)
        return
    form = None if source is None or not source.requires_grad else (source.shape, source.dtype)

    def backward(dy: Tensor) -> list[Tensor | None]:
        dx = dy.clone()
        _put(0, shape, view, dx.storage)
        return [dx, form and _take(dy, shape, view).sum_to_size(form[0]).to(form[1])]

    def changed() -> Tensor:
        result = elementwise.compute("copy", x)
        _put(value, shape, view, result.storage)
        return record("assign", result, (x, source), backward)

    elementwise.supersede(x, changed)


def along(dim: int, start: int, end: int) -> tuple[slice, ...]:
    return (*[slice(None)] * dim, slice(start, end))


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    shape, dtype, regions = _joined(tuple([(x.shape, x.dtype) for x in tensors]), dim)
    device = tensors[0].device
    result = Tensor(allocate(device, prod(shape) * dtype.itemsize), shape, dtype)
    pieces = []
    for tensor, region in zip(tensors, regions, strict=True):
        _put(tensor, *region, result.storage)
        pieces.append((region, tensor.dtype) if tensor._requires_grad else None)

    def backward(dy: Tensor) -> list[Tensor | None]:
        return [piece and _take(dy, *piece[0]).to(piece[1]) for piece in pieces]

    return record("cat", result, tensors, backward, details=dim)


@lru_cache(CACHED)
def _joined(
    forms: tuple[tuple[Shape, DType], ...], dim: int
) -> tuple[Shape, DType, list[tuple[Shape, View]]]:
    """The result's shape and type, and the region of it that each tensor fills."""
    shapes = [shape for shape, _ in forms]
    if not shapes or not shapes[0]:
        raise ValueError("cat: needs at least one tensor, of at least one dimension.")
    axis = layout.checked_dim("cat", dim, len(shapes[0]))
    if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
        raise ValueError(f"cat: the shapes {shapes} may differ only in dimension {dim}.")
    ends = list(accumulate((shape[axis] for shape in shapes), initial=0))
    shape = (*shapes[0][:axis], ends[-1], *shapes[0][axis + 1 :])
    dtype = elementwise.promoted(forms)
    return shape, dtype, [layout.region(shape, dtype, along(axis, *s)) for s in pairwise(ends)]


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if len(shapes := {tensor.shape for tensor in tensors}) > 1:
        raise ValueError(f"stack: the tensors must have one shape, not {sorted(shapes)}.")
    return cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


def split(x: Tensor, sizes: int | Sequence[int], dim: int) -> tuple[Tensor, ...]:
    axis = layout.checked_dim("split", dim, x.ndim)
    length = x.shape[axis]
    if isinstance(sizes, int) and sizes > 0:
        starts = list(range(0, length, sizes)) or [0]
    elif not isinstance(sizes, int) and sum(sizes) == length and min(sizes) >= 0:
        starts = list(accumulate(sizes[:-1], initial=0))
    else:
        raise ValueError(f"split: a dimension of size {length} cannot be cut into {sizes}.")
    spans = zip(starts, [*starts[1:], length], strict=True)
    return tuple(select(x, along(axis, *span)) for span in spans)
