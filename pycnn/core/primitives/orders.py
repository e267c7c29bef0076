"""Seeing the same storage as a tensor of another shape, so that one kernel serves every rank."""

from __future__ import annotations

from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from pycnn import core
from pycnn.core import layout
from pycnn.core.context import context
from pycnn.core.layout import Layout, Strided, channels_last, row_major
from pycnn.core.mapping import compute
from pycnn.core.primitives.base import Graph, Outputs, Primitive, Wanted
from pycnn.core.storage import CACHED, Storage, allocate
from pycnn.core.tape import Node, source_of
from pycnn.problems import Shape

if TYPE_CHECKING:
    from pycnn.core.tensor import Tensor


def _dense(shape: Shape, dims: Shape) -> Strided:
    return Strided(shape, layout.dense_strides(shape, dims))


@lru_cache(CACHED)
def _lies_in(shape: Shape, place: Layout | None, dims: Shape) -> bool:
    place = place or layout.plain(shape)
    if place.strided is None or place.size != layout.plain(shape).size:
        return False
    return place.strided.steps_like(_dense(shape, dims).strides)


def storage_in(x: Tensor, dims: Shape) -> Storage:
    """The elements, dense, with the dimensions in that order: x's own storage, or else a copy."""
    if _lies_in(x.shape, x.layout, dims):
        return x.root
    storage = allocate(x.device, x.numel() * x.dtype.itemsize)
    place = layout.stored_in(layout.plain(x.shape).own, dims)
    compute("copy", x, out=core.Tensor(storage, x.shape, x.dtype, place))
    return storage


class _Reinterpreted(Node):
    __slots__ = ()

    def pull(self, gradient: Tensor, wanted: Wanted, retain: bool) -> Outputs:
        return self.backward.apply(gradient)


class Reinterpret(Primitive):
    """Takes the elements in one order of the dimensions, and deals them out to another shape.

    The result is stored in the order in which it was filled. It shares the input's storage if that
    lies so already, so one of the two must be a value that no user holds.
    """

    name = "reinterpret"

    def __init__(self, before: Shape, taken: Shape, shape: Shape, filled: Shape) -> None:
        self.before, self.taken, self.shape, self.filled = before, taken, shape, filled
        self._source = layout.stored_in(Strided.contiguous(before), taken)
        self.place = layout.stored_in(Strided.contiguous(shape), filled)

    @cached_property
    def inverse(self) -> Reinterpret:
        return Reinterpret(self.shape, self.filled, self.before, self.taken)

    def apply(self, *inputs: Tensor) -> Outputs:
        """Every 1-D and 3-D layer applies several of these, so it spares what it does not need."""
        (x,) = inputs
        storage = x.root if x.layout is self._source else storage_in(x, self.taken)
        y = core.Tensor(storage, self.shape, x.dtype, self.place)
        if context.tracer is not None:
            context.tracer.add(self, inputs, (y,))
        if context.grad_enabled and (source := source_of(x)) is not None:
            y._node, y._requires_grad = _Reinterpreted(self.name, (source,), self.inverse), True
        return (y,)

    def onnx(self, graph: Graph, *inputs: Any) -> Any:
        reshaped = _dense(self.before, self.taken).reshaped(self.shape)
        if reshaped and reshaped.steps_like(_dense(self.shape, self.filled).strides):
            return graph.emit("Reshape", *inputs, graph.sizes(lambda op: op.shape), allowzero=1)
        x = graph.emit("Transpose", *inputs, perm=self.taken)
        sizes = graph.sizes(lambda op: [op.shape[dim] for dim in op.filled])
        back = [self.filled.index(dim) for dim in range(len(self.shape))]
        return graph.emit("Transpose", graph.emit("Reshape", x, sizes, allowzero=1), perm=back)


reinterpreting = lru_cache(CACHED)(Reinterpret)


@lru_cache(CACHED)
def _between(before: Shape, shape: Shape, taken: Any, filled: Any) -> Reinterpret:
    return Reinterpret(before, taken(len(before)), shape, filled(len(shape)))


def reinterpreted(x: Tensor, shape: Shape, taken: Any, filled: Any) -> Tensor:
    """`taken` and `filled` are each `channels_last` or `row_major`."""
    return _between(x.shape, shape, taken, filled).apply(x)[0]


def as_maps(x: Tensor, shape: Shape) -> Tensor:
    """Feature maps with their pixels regrouped, such as volumes (N, C, D, H, W) as N * D images."""
    return _between(x.shape, shape, channels_last, channels_last).apply(x)[0]


def as_rows(x: Tensor, shape: Shape) -> Tensor:
    """A reshape that keeps the last dimension innermost in storage."""
    return _between(x.shape, shape, row_major, row_major).apply(x)[0]


def images_of(x: Tensor) -> Tensor:
    """Signals (N, C, L) as images one row high, and a volume's planes as images of their own."""
    n, c, *sizes = x.shape
    for size in sizes[:-2]:
        n *= size
    return as_maps(x, (n, c, *(1, 1, *sizes)[-2:]))
