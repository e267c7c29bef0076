"""Where a tensor's elements lie.

A plain tensor fills its storage: in row-major order, but channels-last if it is 4-D. Any other has
a `Layout`. That holds the strides which PyTorch would give it, and works out the real ones.

Ranks 3 to 5 have a second storage order too, which results inherit from their arguments.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from math import prod
from operator import index as as_integer
from typing import Any, NamedTuple

import numpy as np

from pycnn.core.storage import CACHED
from pycnn.dtypes import Array
from pycnn.problems import Shape

_CHANNELS_LAST = (0, 2, 3, 1)
_CHANNELS_FIRST = (0, 3, 1, 2)
# The order in which the filters (K, C, T, R, S) of a volume are those (K, T * C, R, S) of images.
PLANES_AS_CHANNELS = (0, 3, 4, 2, 1)
_SECOND_ORDERS: dict[int, list[Shape]] = {
    3: [(0, 2, 1)],
    4: [(0, 1, 2, 3)],
    5: [(0, 2, 3, 4, 1), PLANES_AS_CHANNELS],
}


def order(rank: int) -> Sequence[int]:
    """The dimensions from the outermost in storage to the innermost."""
    return _CHANNELS_LAST if rank == 4 else range(rank)


def channels_last(rank: int) -> Shape:
    return (0, *range(2, rank), 1)


def row_major(rank: int) -> Shape:
    return tuple(range(rank))


def stored_shape(shape: Shape) -> Shape:
    return tuple(shape[dim] for dim in _CHANNELS_LAST) if len(shape) == 4 else shape


def visible_shape(stored: Shape) -> Shape:
    return tuple(stored[dim] for dim in _CHANNELS_FIRST) if len(stored) == 4 else stored


def to_stored(array: Array) -> Array:
    return array.transpose(_CHANNELS_LAST) if array.ndim == 4 else array


def from_stored(array: Array) -> Array:
    return np.ascontiguousarray(array.transpose(_CHANNELS_FIRST)) if array.ndim == 4 else array


def dense_strides(shape: Shape, dims: Sequence[int]) -> Shape:
    """With the dimensions laid out in the order `dims`, from the outermost."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(dims):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def stored_strides(shape: Shape) -> Shape:
    return dense_strides(shape, order(len(shape)))


def broadcast_strides(shape: Shape, strides: Shape, rank: int) -> Shape:
    own = (0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
    return (0,) * (rank - len(shape)) + tuple(own)


@lru_cache(CACHED)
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
    if isinstance(dim, bool):
        raise TypeError(f"{op}: a dimension is an integer, not {dim}.")
    bound = max(rank, 1)
    if not -bound <= as_integer(dim) < bound:
        raise IndexError(f"{op}: there is no dimension {dim} in a tensor of {rank} dimensions.")
    return as_integer(dim) % bound


def as_shape(sizes: tuple[Any, ...]) -> Shape:
    """From the arguments of a call such as f(2, 3) or f((2, 3))."""
    if len(sizes) == 1 and isinstance(sizes[0], (tuple, list)):
        return tuple(map(as_integer, sizes[0]))
    return tuple(map(as_integer, sizes))


@lru_cache(CACHED)
def around(shape: Shape, dim: int) -> tuple[int, int, int]:
    """The (outer, length, inner) form of a tensor's storage, around one of its dimensions."""
    stored = stored_shape(shape) or (1,)
    at = order(len(stored)).index(dim)
    return prod(stored[:at]), stored[at], prod(stored[at + 1 :])


class Strided(NamedTuple):
    """The elements at `offset + index . strides`."""

    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def contiguous(cls, shape: Shape) -> Strided:
        return cls(shape, dense_strides(shape, range(len(shape))))

    def steps_like(self, strides: Shape) -> bool:
        """The stride of a dimension of size 1 is never used, and so does not count."""
        triples = zip(self.shape, self.strides, strides, strict=True)
        return 0 in self.shape or all(size == 1 or a == b for size, a, b in triples)

    @property
    def is_contiguous(self) -> bool:
        return self.steps_like(Strided.contiguous(self.shape).strides)

    @property
    def repeats(self) -> bool:
        """Whether several indices give one element, as after `expand` or `unfold`."""
        reach = 0
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride <= reach:
                return 0 not in self.shape
            reach += (size - 1) * stride
        return False

    def distinct(self) -> Strided:
        """With each broadcast dimension cut to one element."""
        pairs = zip(self.shape, self.strides, strict=True)
        return self._replace(shape=tuple(size if step else min(size, 1) for size, step in pairs))

    def reshaped(self, shape: Shape) -> Strided | None:
        """The same elements in the same order, if any strides can give them that shape."""
        if prod(shape) <= 1:
            return Strided.contiguous(shape)._replace(offset=self.offset)
        runs = _merged(zip(self.shape, self.strides, strict=True))
        strides, (left, step) = [], runs.pop()
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, step = runs.pop()
            if left % size:
                return None
            strides.append(step)
            left, step = left // size, step * size
        return Strided(shape, tuple(reversed(strides)), self.offset)


def _merged(dims: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """(size, stride) pairs, outermost first, joined wherever one stride serves two."""
    runs: list[tuple[int, int]] = []
    for size, stride in dims:
        if runs and runs[-1][1] == size * stride:
            runs[-1] = runs[-1][0] * size, stride
        elif size != 1:
            runs.append((size, stride))
    return runs


@dataclass(frozen=True)
class Layout:
    """A tensor's elements, and those of the tensor that its storage was made for.

    Both count positions as PyTorch would lay that storage out. So they decide, as PyTorch does,
    whether `reshape` and `contiguous` copy.
    """

    own: Strided
    root: Strided

    @cached_property
    def _hash(self) -> int:
        return hash((self.own, self.root))

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def size(self) -> int:
        """The number of elements in the storage."""
        return prod(self.root.shape)

    @cached_property
    def stored(self) -> tuple[Strided, Shape] | None:
        """The elements' real places, and their strides in a plain tensor of the same shape.

        A dimension is split where it crosses those of a channels-last root: a flattened image is
        read as (C, H * W). None if no such split exists, as for some slices of a flattened image.
        """
        shape, strides, offset = self.own
        if 0 in shape:
            return Strided(shape, stored_strides(shape)), stored_strides(shape)
        real = stored_strides(self.root.shape)
        inwards = sorted(range(len(real)), key=lambda dim: -self.root.strides[dim])
        # A position is a number in mixed radix, and each of its digits has one real stride.
        digits = _merged((self.root.shape[dim], real[dim]) for dim in inwards) or [(1, 1)]
        radices = [radix for radix, _ in digits]
        units = [prod(radices[at + 1 :]) for at in range(len(digits))]

        def digits_of(position: int) -> Array:
            return np.array(np.unravel_index(position, radices))

        dims = []  # (size, step, stride in a plain tensor)
        for size, stride, target in zip(shape, strides, stored_strides(shape), strict=True):
            for unit in reversed(units[:-1]):
                inner = unit // stride if stride and unit % stride == 0 else 1
                if 1 < inner < size and size % inner == 0:
                    dims.append((inner, stride, target))
                    size, stride, target = size // inner, unit, target * inner
            dims.append((size, stride * (size > 1), target))
        sizes, steps, plain = zip(*dims, strict=True) if dims else ((), (), ())
        moves, first = [digits_of(step) for step in steps], digits_of(offset)
        last = first + sum((size - 1) * move for size, move in zip(sizes, moves, strict=True))
        if (last >= radices).any():  # a digit carries, so the real places are not evenly spaced
            return None
        weights = [stride for _, stride in digits]
        start, *real_steps = (int(each @ weights) for each in (first, *moves))
        return Strided(sizes, tuple(real_steps), start), plain

    @cached_property
    def strided(self) -> Strided | None:
        """The elements' real places, if one stride for each dimension gives them."""
        return self.stored[0] if self.stored and self.stored[0].shape == self.own.shape else None

    @cached_property
    def is_range(self) -> bool:
        """Whether the elements lie together, as those of a plain tensor do."""
        return self.strided is not None and self.strided.steps_like(stored_strides(self.own.shape))

    @cached_property
    def is_dense(self) -> bool:
        """Whether the storage is just what a plain tensor's would be."""
        return self.is_range and self.fills

    @cached_property
    def fills(self) -> bool:
        """Whether it has each element of the storage once."""
        return prod(self.own.shape) == self.size and not self.repeats

    @cached_property
    def repeats(self) -> bool:
        return self.own.repeats

    @cached_property
    def second_order(self) -> Shape | None:
        """The order of the dimensions in storage, if kernels want that one but it is not plain.

        It is channels-last for signals and volumes, and row-major for images that were permuted to
        (N, H, W, C). A row-major view of a line or a matrix is taken for (N, C, H, W).
        """
        rank = len(self.own.shape)
        if self.strided is None or self.is_range or self.repeats or rank not in _SECOND_ORDERS:
            return None
        if rank == 4 and len(self.root.shape) < 3:
            return None
        for dims in _SECOND_ORDERS[rank]:
            strides = [self.strided.strides[dim] for dim in dims if self.own.shape[dim] > 1]
            if all(outer > inner for outer, inner in pairwise(strides)):
                return dims
        return None


@lru_cache(CACHED)
def plain(shape: Shape) -> Layout:
    return Layout(Strided.contiguous(shape), Strided.contiguous(shape))


@lru_cache(4 * CACHED)
def simplest(own: Strided, root: Strided) -> Layout | None:
    """The layout, or None if it is that of a plain tensor."""
    layout = Layout(own, root)
    return None if own.is_contiguous and layout.is_dense else layout


@lru_cache(CACHED)
def stored_in(own: Strided, dims: Shape) -> Layout | None:
    """Of a tensor that fills its storage, with its dimensions there in the order `dims`."""
    if Strided(own.shape, dense_strides(own.shape, dims)).steps_like(stored_strides(own.shape)):
        return simplest(own, own)
    root = (visible_shape(tuple(each[dim] for dim in dims)) for each in own[:2])
    return Layout(own, Strided(next(root), next(root)))


def of_filters(shape: Shape) -> Layout | None:
    """Of a layer's weights, such that its kernels read them where they lie."""
    dims = {3: channels_last(3), 5: PLANES_AS_CHANNELS}.get(len(shape))
    return stored_in(Strided.contiguous(shape), dims) if dims else None


@lru_cache(CACHED)
def fill_alike(a: Layout | None, b: Layout | None) -> bool:
    """Whether two views have the same strides, and each fills a storage in the same order."""
    if not (a and b and a.fills and b.fills and a.strided and b.strided):
        return False
    return a.own == b.own and a.strided.steps_like(b.strided.strides)


def inherited_order(places: Sequence[Layout | None]) -> Shape | None:
    """The second order, if a result should keep it. Where arguments differ, channels go last."""
    orders = [p.second_order if p else None for p in places if not (p and p.repeats)]
    found = next(filter(None, orders), None)
    return None if found and len(found) == 4 and not all(orders) else found


def inherited(shape: Shape, places: Sequence[Layout | None]) -> Layout | None:
    """Of a contiguous result that is stored like these tensors of its rank."""
    dims = inherited_order(places) if any(places) else None
    return stored_in(Strided.contiguous(shape), dims) if dims else None


def format_order(memory_format: str, rank: int) -> Shape | None:
    """The order of dimensions that PyTorch's memory format asks for; None to preserve it."""
    if memory_format == "preserve_format":
        return None
    if memory_format == "contiguous_format":
        return row_major(rank)
    if (needed := {"channels_last": 4, "channels_last_3d": 5}.get(memory_format)) is None:
        raise ValueError(f"There is no memory format {memory_format!r}.")
    if rank != needed:
        raise ValueError(f"The format {memory_format} needs {needed} dimensions, not {rank}.")
    return channels_last(rank)


def of_result(shape: Shape, args: Sequence[tuple[Shape, Layout | None]]) -> Layout | None:
    """Of an elementwise result, which PyTorch orders like its arguments."""
    if not any(place for _, place in args):
        return None
    owns = [(place or plain(each)).own for each, place in args]
    strides = [broadcast_strides(own.shape, own.strides, len(shape)) for own in owns]

    def is_outside(a: int, b: int) -> bool | None:
        return next((each[a] > each[b] for each in strides if each[a] and each[b]), None)

    outwards = list(reversed(range(len(shape))))
    for moving in range(1, len(shape)):  # an insertion sort that steps over undecided pairs
        for other in reversed(range(moving)):
            if (swap := is_outside(outwards[other], outwards[moving])) is False:
                break
            if swap:
                outwards[other], outwards[moving] = outwards[moving], outwards[other]
                moving = other
    own = Strided(shape, dense_strides(shape, outwards[::-1]))
    dims = inherited_order([place for each, place in args if each == shape])
    return stored_in(own, dims) if dims else simplest(own, own)
