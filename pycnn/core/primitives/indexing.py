"""Choosing and placing elements by number, and sorting. Values are floats or int64."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import gcd
from typing import TYPE_CHECKING, Any

import numpy as np

from pycnn import core, problems
from pycnn.backends import Device
from pycnn.core import layout, views
from pycnn.core.layout import Layout, Strided
from pycnn.core.primitives.base import Gradients, Graph, Outputs, Primitive, Wanted
from pycnn.core.primitives.views import repack
from pycnn.core.storage import CACHED, Storage, run, run_checked
from pycnn.dtypes import FLOATS, float32, int64
from pycnn.problems import Shape

if TYPE_CHECKING:
    from pycnn.core.tensor import Tensor


def _resized(shape: Shape, dim: int, size: int) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])


_taking, _scattering = lru_cache(CACHED)(problems.Take), lru_cache(CACHED)(problems.Scatter)
_sorting = lru_cache(CACHED)(problems.Sort)


@lru_cache(64)
def _multiples(start: int, step: int, count: int, device: Device) -> Storage:
    values = start + step * np.arange(count, dtype=int64)
    return Storage(device, device.upload(values), "It is a constant.")


def multiples(start: int, step: int, count: int, device: Device) -> Tensor:
    """A table from an index to a position. Looking it up checks the index too."""
    return core.Tensor(_multiples(start, step, count, device), (count,), int64)


def _pitch(x: Tensor, dim: int) -> int | None:
    """For a view: a length of the root's rows such that each x[..., i] lies within one row."""
    if x.layout is None or x.layout.is_dense or x.layout.strided is None or not x.numel():
        return None
    shape, strides, offset = x.layout.strided
    pitch = gcd(strides[dim], x.layout.size)
    reach = sum((shape[at] - 1) * strides[at] for at in range(x.ndim) if at != dim)
    moves = x.dtype in FLOATS or pitch * x.dtype.itemsize % 4 == 0
    return pitch if moves and offset % pitch + reach < pitch else None


class Take(Primitive):
    """x at the indices along `dim`. They have the result's shape, or are one `shared` line."""

    name = "take"

    def __init__(self, dim: int, shared: bool, wraps: bool = False) -> None:
        self.dim, self.shared, self.wraps = dim, shared, wraps

    @staticmethod
    def moves(x: Tensor, dim: int) -> bool:
        """With a shared line, small integers pass for floats if their bytes divide into them."""
        return x.dtype in FLOATS or layout.around(x.shape, dim)[2] * x.dtype.itemsize % 4 == 0

    def forward(self, *inputs: Tensor) -> Outputs:
        x, indices = inputs
        count = indices.shape[0 if self.shared else self.dim]
        if self.shared and count < x.shape[self.dim] and (pitch := _pitch(x, self.dim)):
            return (self._from_root(x, indices, pitch),)
        (outer, size, inner), dtype = layout.around(x.shape, self.dim), x.dtype
        if dtype not in FLOATS and dtype != int64:
            inner, dtype = inner * dtype.itemsize // 4, float32
        problem = _taking(outer, inner, size, count, dtype, self.shared, wraps=self.wraps)
        (y,) = run_checked(problem, x.device, x.storage, indices.storage)
        return (core.Tensor(y, _resized(x.shape, self.dim, count), x.dtype),)

    def _from_root(self, x: Tensor, indices: Tensor, pitch: int) -> Tensor:
        """Takes whole rows of the root, so that a batch of a view does not copy all of it."""
        assert x.layout and x.layout.strided
        (_, strides, offset), dim, count = x.layout.strided, self.dim, len(indices)
        table = multiples(offset // pitch, strides[dim] // pitch, x.shape[dim], x.device)
        (numbers,) = Take(0, True, self.wraps).forward(table, indices)
        root = core.Tensor(x.root, (x.layout.size // pitch, pitch), x.dtype)
        (rows,) = Take(0, True).forward(root, numbers)
        own = Strided(_resized(x.shape, dim, count), _resized(strides, dim, pitch), offset % pitch)
        place = Layout(own, Strided.contiguous(rows.shape))
        storage = rows.root if place.is_dense else views.copy_out(rows.root, place, x.dtype)
        return core.Tensor(storage, own.shape, x.dtype)

    def save(self, wanted: Wanted, inputs: Sequence[Any], outputs: Outputs) -> Sequence[Any]:
        return inputs[1], inputs[0].shape[self.dim]

    def backward(self, dy: Tensor, wanted: Wanted, *saved: Any) -> Gradients:
        indices, size = saved
        return [Scatter(self.dim, self.shared, size, True, self.wraps)(dy, indices), None]

    def onnx(self, graph: Graph, *inputs: Any) -> Any:
        return graph.emit("Gather" if self.shared else "GatherElements", *inputs, axis=self.dim)


class Flip(Take):
    """Its indices run backwards, so it is its own gradient."""

    def backward(self, dy: Tensor, wanted: Wanted, *saved: Any) -> Gradients:
        return [self(dy, saved[0]), None]


class Scatter(Primitive):
    """x placed at the indices, among zeros or in a copy of a third input, the base.

    Clashes are summed in order, or the last one wins.
    """

    name = "scatter"

    def __init__(
        self, dim: int, shared: bool, size: int, accumulate: bool = False, wraps: bool = False
    ) -> None:
        self.dim, self.shared, self.size = dim, shared, size
        self.accumulate, self.wraps = accumulate, wraps

    def forward(self, *inputs: Tensor) -> Outputs:
        x, indices, *base = inputs
        shape = _resized(x.shape, self.dim, self.size)
        copies = [repack(shape, shape, True).forward(each)[0].root for each in base]
        (y,) = self.solve(x, indices, *copies) or copies
        return (core.Tensor(y, shape, x.dtype),)

    def solve(self, x: Tensor, indices: Tensor, *base: Storage) -> list[Storage]:
        """Changes the base if there is one, and otherwise makes the result."""
        outer, count, inner = layout.around(x.shape, self.dim)
        options = self.size, count, x.dtype, self.shared, self.accumulate
        problem = _scattering(outer, inner, *options, wraps=self.wraps, in_place=bool(base))
        return run_checked(problem, x.device, x.storage, indices.storage, *base)

    def save(self, wanted: Wanted, inputs: Sequence[Any], outputs: Outputs) -> Sequence[Any]:
        return inputs[1:2]

    def backward(self, dy: Tensor, wanted: Wanted, *saved: Any) -> Gradients:
        taken = Take(self.dim, self.shared, self.wraps)(dy, *saved)
        if len(wanted) == 2:
            return [taken, None]
        is_kept = self.accumulate or not wanted[2]
        return [taken, None, dy if is_kept else self(taken.new_zeros(taken.shape), *saved, dy)]

    def onnx(self, graph: Graph, *inputs: Any) -> Any:
        x, indices, *base = inputs
        own, rank = graph.emit("Shape", x), len(x.shape)
        if self.shared:
            line = graph.emit("Reshape", indices, np.array([-1] + [1] * (rank - self.dim - 1)))
            indices = graph.emit("Expand", line, own)
        if not base:
            size = graph.sizes(lambda op: [op.size])
            shape = graph.emit("Where", np.arange(rank) == self.dim, size, own)
            base = [graph.emit("Expand", 0, shape)]
        reduction = "add" if self.accumulate else "none"
        return graph.emit("ScatterElements", *base, indices, x, axis=self.dim, reduction=reduction)


class Sort(Primitive):
    """The first `count` in order, and their indices. Ties keep their order; NaN is the largest."""

    name = "sort"

    def __init__(self, dim: int, descending: bool, count: int) -> None:
        self.dim, self.descending, self.count = dim, descending, count

    def forward(self, *inputs: Tensor) -> Outputs:
        (x,) = inputs
        shape = _resized(x.shape, self.dim, self.count)
        first = None if shape == x.shape else self.count
        problem = _sorting(*layout.around(x.shape, self.dim), x.dtype, self.descending, first)
        y, indices = run(problem, x.device, x.storage)
        return core.Tensor(y, shape, x.dtype), core.Tensor(indices, shape, int64)

    def save(self, wanted: Wanted, inputs: Sequence[Any], outputs: Outputs) -> Sequence[Any]:
        return outputs[1], inputs[0].shape[self.dim]

    def backward(self, dy: Tensor, wanted: Wanted, *saved: Any) -> Gradients:
        indices, size = saved
        return [Scatter(self.dim, False, size)(dy, indices)]

    def onnx(self, graph: Graph, *inputs: Any) -> Any:
        count = graph.sizes(lambda op: [op.count])
        return graph.emit_pair("TopK", *inputs, count, axis=self.dim, largest=int(self.descending))
