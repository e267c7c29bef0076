"""Functions that rearrange elements. Those that give a view in PyTorch give one here."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from math import prod
from operator import index as as_integer
from typing import TYPE_CHECKING, Any

from pycnn.core import layout
from pycnn.core.layout import Layout, as_shape, checked_dim
from pycnn.core.mapping import promoted
from pycnn.core.primitives import elementwise
from pycnn.core.primitives.orders import as_rows, reinterpreting
from pycnn.core.primitives.views import (
    Concatenate,
    Embed,
    Expand,
    Permute,
    Reshape,
    Slice,
    repack,
    repacked,
    strides_of,
)
from pycnn.core.primitives.windows import unfolding
from pycnn.core.spellings import takes_axis
from pycnn.core.storage import CACHED
from pycnn.dtypes import DType
from pycnn.problems import Axis, Shape

if TYPE_CHECKING:
    from pycnn.core.tensor import Tensor

_ALL = slice(None)
_NO_VIEW = "It is a copy, as no strides give its source that shape. Use reshape, not view."


def is_contiguous(input: Tensor, memory_format: str = "contiguous_format") -> bool:
    if memory_format in ("contiguous_format", "preserve_format"):
        return input.layout is None or input.layout.own.is_contiguous
    if input.ndim != (5 if memory_format == "channels_last_3d" else 4):
        return False
    dims = layout.format_order(memory_format, input.ndim) or ()
    return strides_of(input).own.steps_like(layout.dense_strides(input.shape, dims))


def stride(input: Tensor, dim: int | None = None) -> Any:
    """As PyTorch would lay the tensor out."""
    strides = strides_of(input).own.strides
    return strides if dim is None else strides[checked_dim("stride", dim, input.ndim)]


def clone(input: Tensor, *, memory_format: str = "preserve_format") -> Tensor:
    if memory_format == "contiguous_format":
        return repack(input.shape, input.shape, True)(input)
    if (dims := layout.format_order(memory_format, input.ndim)) is None:
        return elementwise.copy(input)
    permuted = permute(input, dims)
    rows = as_rows(permuted, permuted.shape)
    return movedim(elementwise.copy(rows) if rows.root is input.root else rows, -1, 1)


def contiguous(input: Tensor, memory_format: str = "contiguous_format") -> Tensor:
    if is_contiguous(input, memory_format):
        return input
    if input.layout and input.layout.second_order and memory_format == "contiguous_format":
        dims = input.layout.second_order  # only the strides that are reported need to change
        return elementwise.copy(reinterpreting(input.shape, dims, input.shape, dims)(input))
    return clone(input, memory_format=memory_format)


def reshape(input: Tensor, *sizes: Any, shape: Sequence[int] = ()) -> Tensor:
    return _reshaping(input.shape, input.layout, as_shape(sizes or (shape,)))(input)


def view(input: Tensor, *sizes: Any) -> Tensor:
    result = reshape(input, *sizes)
    if result.root is not input.root:
        result.root.read_only = _NO_VIEW
    return result


@lru_cache(CACHED)
def _reshaping(before: Shape, place: Layout | None, wanted: Shape) -> Any:
    size, known = prod(before), prod(length for length in wanted if length != -1)
    after = tuple(size // known if length == -1 and known else length for length in wanted)
    if wanted.count(-1) > 1 or min(after, default=0) < 0 or prod(after) != size:
        raise ValueError(
            f"reshape: the {size} elements of {before} cannot be arranged as {wanted}."
        )
    if place is None or place.own.reshaped(after) is not None:
        return Reshape(before, after)
    return repack(before, after, True)


def view_as(input: Tensor, other: Tensor) -> Tensor:
    return view(input, other.shape)


def reshape_as(input: Tensor, other: Tensor) -> Tensor:
    return reshape(input, other.shape)


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    shape = input.shape
    first = checked_dim("flatten", start_dim, len(shape))
    last = checked_dim("flatten", end_dim, len(shape))
    if first > last:
        raise ValueError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}.")
    if first == last and shape:
        return input
    wanted = (*shape[:first], prod(shape[first : last + 1]), *shape[last + 1 :])
    return _reshaping(shape, input.layout, wanted)(input)


def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    at = checked_dim("unflatten", dim, input.ndim)
    parts = _reshaping(input.shape[at : at + 1], None, as_shape((sizes,))).shape
    return reshape(input, *input.shape[:at], *parts, *input.shape[at + 1 :])


@takes_axis
def squeeze(input: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    named = range(input.ndim) if dim is None else dim if isinstance(dim, Sequence) else [dim]
    dims = [checked_dim("squeeze", each, input.ndim) for each in named]
    return reshape(input, [n for at, n in enumerate(input.shape) if n != 1 or at not in dims])


@takes_axis
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    at = checked_dim("unsqueeze", dim, input.ndim + 1)
    return reshape(input, (*input.shape[:at], 1, *input.shape[at:]))


def permute(input: Tensor, *order: Any, dims: Sequence[int] = ()) -> Tensor:
    return _permuting(input.ndim, as_shape(order or (dims,)))(input)


@lru_cache(CACHED)
def _permuting(rank: int, dims: Shape) -> Permute:
    order = tuple(checked_dim("permute", dim, rank) for dim in dims)
    if sorted(order) != list(range(rank)):
        raise ValueError(f"permute: {dims} must name each of {rank} dimensions once.")
    return Permute(order)


def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    a, b = (checked_dim("transpose", dim, input.ndim) for dim in (dim0, dim1))
    return permute(input, [{a: b, b: a}.get(dim, dim) for dim in range(input.ndim)])


def movedim(input: Tensor, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    old, new = (
        [checked_dim("movedim", dim, input.ndim) for dim in as_shape((dims,))]
        for dims in (source, destination)
    )
    if not len(old) == len(set(old)) == len(new) == len(set(new)):
        raise ValueError(f"movedim: {source} and {destination} must pair different dimensions.")
    placed, rest = dict(zip(new, old, strict=True)), iter(sorted({*range(input.ndim)} - {*old}))
    return permute(
        input, [placed[dim] if dim in placed else next(rest) for dim in range(input.ndim)]
    )


def unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """Windows of that size along a dimension, with their elements as a new last one."""
    length = input.size(dimension)
    if not 0 <= size <= length or step < 1:
        raise ValueError(f"unfold: {length} elements have no windows of {size} in steps of {step}.")
    axis = Axis(length, (length - size) // step + 1, size, step)
    return unfolding(input.shape, dimension % input.ndim, axis)(input)


def t(input: Tensor) -> Tensor:
    if input.ndim > 2:
        raise ValueError(f"t: {input.shape} is not a matrix. Use transpose or permute.")
    return transpose(input, 0, -1)


def expand(input: Tensor, *sizes: Any) -> Tensor:
    return _expanding(input.shape, as_shape(sizes))(input)


@lru_cache(CACHED)
def _expanding(before: Shape, sizes: Shape) -> Expand:
    aligned = (-1,) * (len(sizes) - len(before)) + before
    shape = tuple(own if size == -1 else size for size, own in zip(sizes, aligned, strict=False))
    if min(shape, default=0) < 0 or layout.broadcast_shape("expand", before, shape) != shape:
        raise ValueError(f"expand: {before} does not broadcast to {sizes}.")
    return Expand(shape)


def expand_as(input: Tensor, other: Tensor) -> Tensor:
    return expand(input, other.shape)


def repeat(input: Tensor, *repeats: Any) -> Tensor:
    counts = as_shape(repeats)
    if len(counts) < input.ndim or min(counts, default=0) < 0:
        raise ValueError(f"repeat: {counts} is not a count for each dimension of {input.shape}.")
    x = reshape(input, (1,) * (len(counts) - input.ndim) + input.shape)
    for dim, count in enumerate(counts):
        if count != 1:
            order, (outer, size, inner) = tuple(layout.order(x.ndim)), layout.around(x.shape, dim)
            rows = reinterpreting(x.shape, order, (outer, 1, size * inner), (0, 1, 2))(x)
            copies = expand(rows, -1, count, -1)
            shape = (*x.shape[:dim], count * size, *x.shape[dim + 1 :])
            x = reinterpreting(copies.shape, (0, 1, 2), shape, order)(copies)
    return clone(x, memory_format="contiguous_format") if x.root is input.root else x


def tile(input: Tensor, *counts: Any, dims: Sequence[int] = ()) -> Tensor:
    given = as_shape(counts or (dims,))
    return repeat(input, (1,) * (input.ndim - len(given)) + given)


def roll(
    input: Tensor, shifts: int | Sequence[int], dims: int | Sequence[int] | None = None
) -> Tensor:
    if dims is None:
        return repacked(roll(flatten(input), shifts, 0), input.shape)
    for shift, dim in zip(as_shape((shifts,)), as_shape((dims,)), strict=True):
        size = input.size(dim)
        input = cat(split(input, [size - (last := shift % max(size, 1)), last], dim)[::-1], dim)
    return input


def meshgrid(*tensors: Any, indexing: str = "ij") -> tuple[Tensor, ...]:
    lines = tensors[0] if isinstance(tensors[0], list | tuple) else tensors
    if indexing not in ("ij", "xy") or any(line.ndim > 1 for line in lines):
        raise ValueError("meshgrid: needs tensors of one dimension, and indexing 'ij' or 'xy'.")
    if indexing == "xy" and len(lines) > 1:
        y, x, *rest = meshgrid(lines[1], lines[0], *lines[2:])
        return x, y, *rest
    shape = [line.numel() for line in lines]
    return tuple(
        expand(reshape(line, line.numel(), *[1] * (len(lines) - at)), shape)
        for at, line in enumerate(lines, 1)
    )


@lru_cache(CACHED)
def _narrowing(shape: Shape, dim: int, start: int, end: int) -> Slice:
    return Slice(shape, [slice(start, end) if at == dim else _ALL for at in range(len(shape))])


def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    size, start, length = input.size(dim), as_integer(start), as_integer(length)
    first = start + size if start < 0 else start
    if not 0 <= first <= first + length <= size:
        raise IndexError(f"narrow: {length} elements from {start} on do not fit in {size}.")
    return _narrowing(input.shape, dim % input.ndim, first, first + length)(input)


def select(input: Tensor, dim: int, index: int) -> Tensor:
    at, index = checked_dim("select", dim, len(input.shape)), as_integer(index)
    return input[(*[_ALL] * at, index) if at else index]


def split(
    input: Tensor, split_size: Any = None, dim: int = 0, *, split_size_or_sections: Any = None
) -> tuple[Tensor, ...]:
    split_size = split_size_or_sections if split_size is None else split_size
    length = input.size(dim)
    if isinstance(split_size, Sequence):
        sizes = list(map(as_integer, split_size))
    else:
        step = as_integer(split_size)
        sizes = [min(step, length - at) for at in range(0, length, max(step, 1))] or [0]
    if sum(sizes) != length or min(sizes, default=0) < 0:
        raise ValueError(f"split: a dimension of size {length} cannot be cut into {split_size}.")
    spans = pairwise(accumulate(sizes, initial=0))
    return tuple(narrow(input, dim, start, end - start) for start, end in spans)


@takes_axis
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    if chunks < 1:
        raise ValueError(f"chunk: the number of chunks must be positive, not {chunks}.")
    return split(input, -(-input.size(dim) // chunks) or [0] * chunks, dim)


@takes_axis
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    return tuple(select(input, dim, at) for at in range(input.size(dim)))


def padded(x: Tensor, ends: Sequence[tuple[int, int]], value: float = 0) -> Tensor:
    """With (before, after) more elements in each dimension; a negative count crops."""
    if any(min(pair) < 0 for pair in ends):
        x = x[tuple(slice(max(-a, 0), b if b < 0 else None) for a, b in ends)]
    spans = [(max(a, 0), n, max(b, 0)) for n, (a, b) in zip(x.shape, ends, strict=True)]
    return _padding(tuple(spans), value)(x)


@lru_cache(CACHED)
def _padding(spans: tuple[tuple[int, int, int], ...], value: float) -> Embed:
    shape = tuple(map(sum, spans))
    return Embed(Slice(shape, [slice(a, a + size) for a, size, _ in spans]), shape, value)


@takes_axis
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return _joining(tuple([(x.shape, x.dtype) for x in tensors]), dim)(*tensors)


@lru_cache(CACHED)
def _joining(forms: tuple[tuple[Shape, DType], ...], dim: int) -> Any:
    shapes = [shape for shape, _ in forms]
    if not shapes or not all(shapes):
        raise ValueError("cat: needs at least one tensor, each of at least one dimension.")
    if (0,) in shapes and (rank := max(map(len, shapes))) > 1:
        # As in PyTorch, an empty line can be joined to anything.
        axis, other = checked_dim("cat", dim, rank), max(shapes, key=len)
        empty = (*other[:axis], 0, *other[axis + 1 :])
        return lambda *xs: cat([repacked(x, empty) if x.shape == (0,) else x for x in xs], dim)
    axis = checked_dim("cat", dim, len(shapes[0]))
    if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
        raise ValueError(f"cat: the shapes {shapes} may differ only in dimension {dim}.")
    ends = list(accumulate((shape[axis] for shape in shapes), initial=0))
    shape = (*shapes[0][:axis], ends[-1], *shapes[0][axis + 1 :])
    parts = [_narrowing(shape, axis, *span) for span in pairwise(ends)]
    return Concatenate(shape, promoted(forms), axis, parts)


@takes_axis
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if len(shapes := {tensor.shape for tensor in tensors}) > 1:
        raise ValueError(f"stack: the tensors must have one shape, not {sorted(shapes)}.")
    return cat([unsqueeze(tensor, dim) for tensor in tensors], dim)
