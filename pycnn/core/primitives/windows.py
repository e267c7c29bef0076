"""Sliding windows along one dimension, as a view, and the sum that puts them back."""

from __future__ import annotations

from functools import lru_cache
from math import inf, prod
from typing import TYPE_CHECKING, Any

import numpy as np

from pycnn import core
from pycnn.core.layout import Layout, Strided, stored_in
from pycnn.core.mapping import compute
from pycnn.core.primitives.base import Gradients, Graph, Outputs, Primitive, Wanted
from pycnn.core.primitives.views import Slice, View, strides_of
from pycnn.core.storage import CACHED, filling, run
from pycnn.problems import Axis, Shape

if TYPE_CHECKING:
    from pycnn.core.tensor import Tensor


class Unfold(View):
    """The windows take the place of `dim`, and their taps are a new last dimension."""

    name = "unfold"

    def __init__(self, before: Shape, dim: int, axis: Axis) -> None:
        self.before, self.dim, self.axis = before, dim, axis
        self.shape = (*before[:dim], axis.out, *before[dim + 1 :], axis.taps)
        self.adjoint = OverlapAdd(self)

    def moved(self, own: Strided) -> Strided:
        strides = [*own.strides, own.strides[self.dim] * self.axis.dilation]
        strides[self.dim] *= self.axis.stride
        return Strided(self.shape, tuple(strides), own.offset)

    def backward(self, dy: Tensor, wanted: Wanted, *saved: Any) -> Gradients:
        return [self.adjoint(dy)]

    def places(self) -> Any:
        axis = self.axis
        return np.arange(axis.out)[:, None] * axis.stride + np.arange(axis.taps) * axis.dilation

    def onnx(self, graph: Graph, *inputs: Any) -> Any:
        windows, taps = graph.emit("Gather", *inputs, self.places(), axis=self.dim), self.dim + 1
        others = [dim for dim in range(len(self.shape)) if dim != taps]
        return graph.emit("Transpose", windows, perm=[*others, taps])


class OverlapAdd(Primitive):
    """Each element is the sum of the taps that `unfold` reads from it."""

    name = "fold"

    def __init__(self, unfold: Unfold) -> None:
        self.unfold, axis, shape = unfold, unfold.axis, unfold.shape
        # So many neighbouring taps never meet those of another window, and are added at once.
        apart = -(-axis.stride // axis.dilation) if axis.out > 1 else max(axis.taps, 1)
        whole = [slice(None)] * len(unfold.before)
        self.parts = [
            Slice(shape, [*whole, slice(at, at + apart)]) for at in range(0, axis.taps, apart)
        ]

    def forward(self, *inputs: Tensor) -> Outputs:
        (x,), shape = inputs, self.unfold.before
        (zeros,) = run(filling(prod(shape), x.dtype, 0), x.device)
        result = core.Tensor(zeros, shape, x.dtype, _stored_like(shape, strides_of(x)))
        for part in self.parts:
            sums = part.of(self.unfold.of(result))
            compute("add", sums, part.of(x), out=sums)
        return (result,)

    def backward(self, dy: Tensor, wanted: Wanted, *saved: Any) -> Gradients:
        return [self.unfold(dy)]

    def onnx(self, graph: Graph, *inputs: Any) -> Any:
        unfold, dim, rank = self.unfold, self.unfold.dim, len(self.unfold.before)
        others = [each for each in range(rank) if each != dim]
        taps = graph.emit("Transpose", *inputs, perm=[dim, rank, *others])
        sizes = graph.sizes(lambda op: [op.unfold.before[each] for each in (dim, *others)])
        zeros, places = graph.emit("Expand", 0, sizes), unfold.places()[..., None]
        sums = graph.emit("ScatterND", zeros, places, taps, reduction="add")
        return graph.emit("Transpose", sums, perm=[*range(1, dim + 1), 0, *range(dim + 1, rank)])


@lru_cache(CACHED)
def _stored_like(shape: Shape, windows: Layout) -> Layout | None:
    """With the dimensions in the order that they have in the windows' storage."""
    if windows.strided is None:
        return None
    strides = windows.strided.strides
    dims = sorted(range(len(shape)), key=lambda dim: -strides[dim] if shape[dim] > 1 else -inf)
    return stored_in(Strided.contiguous(shape), tuple(dims))


unfolding = lru_cache(CACHED)(Unfold)
