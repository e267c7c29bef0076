"""Primitives that give a view, and those that copy elements into a new arrangement."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pycnn import core
from pycnn.backends import Device
from pycnn.core import layout, views
from pycnn.core.context import context, setting
from pycnn.core.layout import Layout, Strided
from pycnn.core.mapping import compute
from pycnn.core.primitives.base import Gradients, Graph, Outputs, Primitive, Wanted, unexportable
from pycnn.core.storage import CACHED, Storage, allocate, filling, run
from pycnn.core.tape import Deferred, Node
from pycnn.dtypes import DType, int64
from pycnn.problems import Shape

if TYPE_CHECKING:
    from pycnn.core.tensor import Tensor


class ViewOf(NamedTuple):
    """A view's base, and the history that the base had when the view's own was made."""

    base: Tensor
    node: Node | None
    tracked: bool | None  # not if it was made under no_grad, or by a Function

    def refresh(self, view: Tensor) -> None:
        """After a tracked write to the base, derives the view's history from the base's anew."""
        base = self.base
        if base._node is self.node or base.root is not view.root:
            return
        if self.tracked:
            with setting("grad_enabled", True):
                view.set_history(Region.of(view).take(base)._node)
            view._view = ViewOf(base, base._node, True)
        elif context.grad_enabled:
            raise RuntimeError(
                "This view was made under no_grad or by a Function, and its base has since been "
                "changed in place with gradients tracked. Take the view again, or use a clone()."
            )


def strides_of(x: Tensor) -> Layout:
    return x.layout or layout.plain(x.shape)


class View(Primitive):
    """Another tensor on the same storage."""

    def moved(self, own: Strided) -> Strided:
        raise NotImplementedError

    def of(self, x: Tensor) -> Tensor:
        """The view, with neither history nor base."""
        shape, place = _moved(self, x.shape, x.layout)
        return core.Tensor(x.root, shape, x.dtype, place)

    def forward(self, *inputs: Tensor) -> Outputs:
        (x,) = inputs
        view, parent = self.of(x), x._view
        view._data_writes = x._data_writes
        if parent is None or parent.base.root is not x.root:
            view._view = ViewOf(x, x._node, context.grad_enabled)
        else:
            base = parent.base
            view._view = ViewOf(base, base._node, parent.tracked and context.grad_enabled)
        return (view,)

    def onnx_inverse(self, graph: Graph, changed: Any, original: Any) -> Any:
        """The original's new value, after a write to the view."""
        raise unexportable("a write to part of a tensor")


@lru_cache(4 * CACHED)
def _moved(op: View, shape: Shape, place: Layout | None) -> tuple[Shape, Layout | None]:
    place = place or layout.plain(shape)
    own = op.moved(place.own)
    return own.shape, layout.simplest(own, place.root)


class Detach(View):
    """An alias that has no base, and passes no gradient."""

    name = "detach"

    def apply(self, *inputs: Tensor) -> Outputs:
        (x,) = inputs
        alias = x.alias()
        if context.tracer is not None:
            context.tracer.add(self, inputs, (alias,))
        return (alias,)

    def onnx(self, graph: Graph, *inputs: Any) -> Any:
        return inputs[0]

    def onnx_inverse(self, graph: Graph, changed: Any, original: Any) -> Any:
        return changed


class Repack(Primitive):
    """A reshape whose result is a plain tensor, not a view. Unless it is told to copy, it may
    share the input's storage, so it is for values that no user holds."""

    name = "reshape"

    def __init__(self, before: Shape, shape: Shape, copies: bool = False) -> None:
        self.before, self.shape, self.copies = before, shape, copies
        self._layout = Layout(Strided.contiguous(shape), Strided.contiguous(before))

    def forward(self, *inputs: Tensor) -> Outputs:
        (x,) = inputs
        storage, place = x.root, self._layout
        if x.layout is not None:
            if (own := x.layout.own.reshaped(self.shape)) is not None:
                place = layout.simplest(own, x.layout.root) or layout.plain(self.shape)
            elif not x.layout.is_dense:
                storage = views.copy_out(storage, x.layout, x.dtype)
        if not place.is_dense or (self.copies and storage is x.root):
            storage = views.copy_out(storage, place, x.dtype)
        return (core.Tensor(storage, self.shape, x.dtype),)

    def backward(self, dy: Tensor, wanted: Wanted, *saved: Any) -> Gradients:
        return [repacked(dy, self.before)]

    def onnx(self, graph: Graph, *inputs: Any) -> Any:
        return graph.emit("Reshape", *inputs, graph.sizes(lambda op: op.shape), allowzero=1)


repack = lru_cache(CACHED)(Repack)


def repacked(x: Tensor, shape: Shape) -> Tensor:
    return x if x.shape == shape and x.layout is None else repack(x.shape, shape)(x)


class Reshape(View):
    name = "view"

    def __init__(self, before: Shape, shape: Shape) -> None:
        self.before, self.shape = before, shape

    def moved(self, own: Strided) -> Strided:
        moved = own.reshaped(self.shape)
        assert moved is not None
        return moved

    def backward(self, dy: Tensor, wanted: Wanted, *saved: Any) -> Gradients:
        """One image of a batch stays channels-last."""
        is_image = len(self.shape) == 4 and self.shape == (1, *self.before)
        return [dy.reshape(self.before) if is_image else repacked(dy, self.before)]

    onnx = Repack.onnx

    def onnx_inverse(self, graph: Graph, changed: Any, original: Any) -> Any:
        return graph.emit("Reshape", changed, graph.emit("Shape", original))


class Permute(View):
    name = "permute"

    def __init__(self, dims: Shape) -> None:
        self.dims, self.inverse = dims, tuple(map(dims.index, range(len(dims))))

    def moved(self, own: Strided) -> Strided:
        shape, strides = (tuple(each[dim] for dim in self.dims) for each in own[:2])
        return Strided(shape, strides, own.offset)

    def backward(self, dy: Tensor, wanted: Wanted, *saved: Any) -> Gradients:
        return [dy.permute(self.inverse)]

    def onnx(self, graph: Graph, *inputs: Any) -> Any:
        return graph.emit("Transpose", *inputs, perm=self.dims) if self.dims else inputs[0]

    def onnx_inverse(self, graph: Graph, changed: Any, original: Any) -> Any:
        return Permute(self.inverse).onnx(graph, changed)


class Expand(View):
    name = "expand"

    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    def moved(self, own: Strided) -> Strided:
        strides = layout.broadcast_strides(own.shape, own.strides, len(self.shape))
        return Strided(self.shape, strides, own.offset)

    def backward(self, dy: Tensor, wanted: Wanted, *saved: Any) -> Gradients:
        return [dy]

    def onnx(self, graph: Graph, *inputs: Any) -> Any:
        return graph.emit("Expand", *inputs, graph.sizes(lambda op: op.shape))


class Slice(View):
    """A slice of each dimension, then dimensions of size 1 dropped or added to give `shape`."""

    name = "slice"

    def __init__(self, before: Shape, slices: Sequence[slice], shape: Shape | None = None) -> None:
        self.before, self.slices = before, slices
        self.ranges = [range(size)[each] for size, each in zip(before, slices, strict=True)]
        self.sliced = tuple(map(len, self.ranges))
        self.shape = self.sliced if shape is None else shape
        self.is_whole = self.shape == before and all(each == slice(None) for each in slices)

    def moved(self, own: Strided) -> Strided:
        pairs = list(zip(self.ranges, own.strides, strict=True))
        offset = own.offset + sum(chosen.start * stride for chosen, stride in pairs)
        part = Strided(self.sliced, tuple(chosen.step * stride for chosen, stride in pairs), offset)
        return part if self.shape == self.sliced else Reshape(self.sliced, self.shape).moved(part)

    def backward(self, dy: Tensor, wanted: Wanted, *saved: Any) -> Gradients:
        return [Pieces(self, dy)]  # type: ignore[list-item]

    def onnx(self, graph: Graph, *inputs: Any) -> Any:
        starts = graph.sizes(lambda op: [each.start or 0 for each in op.slices])
        ends = graph.sizes(lambda op: [2**62 if s.stop is None else s.stop for s in op.slices])
        axes, steps = np.arange(len(self.slices)), np.array([r.step for r in self.ranges], int64)
        y = graph.emit("Slice", *inputs, starts, ends, axes, steps) if self.slices else inputs[0]
        if self.shape == self.sliced:
            return y
        return graph.emit("Reshape", y, graph.sizes(lambda op: op.shape), allowzero=1)


class Pieces(Deferred):
    """The gradients of slices of one tensor. Padding each with zeros would cost a whole pass."""

    def __init__(self, part: Slice, dy: Tensor) -> None:
        self.shape, self.dtype = part.before, dy.dtype
        self.pieces, self.size = [(part, dy)], dy.numel()
        self.rest: Tensor | None = None  # the sum of any whole gradients

    def __add__(self, other: Pieces | Tensor) -> Pieces:
        if not isinstance(other, Pieces):
            self.rest = other if self.rest is None else self.rest + other
            return self
        other.pieces += self.pieces  # the new one has one piece, and no rest
        other.size += self.size
        if other.size > prod(self.shape):  # overlapping pieces must not pile up
            other.rest, other.pieces, other.size = other.total(), [], 0
        return other

    def total(self) -> Tensor:
        if (total := self.rest) is not None:
            total, pieces = total.clone() if self.pieces else total, self.pieces
        elif joining := _tiling(self.dtype, *(part for part, _ in self.pieces)):
            return joining(*(dy for _, dy in self.pieces))
        else:
            (part, dy), *pieces = self.pieces
            total = Embed(part, self.shape)(dy)
        for part, dy in pieces:
            part(total).add_(dy)
        return total


@lru_cache(64)
def _tiling(dtype: DType, *parts: Slice) -> Concatenate | None:
    """If the slices cut one dimension up, as `split` does, the op that joins them again."""
    shape = parts[0].before
    cut = {dim for part in parts for dim, size in enumerate(part.sliced) if size != shape[dim]}
    if len(cut) != 1:
        return None
    (dim,), reached = cut, 0
    for chosen in sorted((part.ranges[dim] for part in parts), key=lambda each: each.start):
        if (chosen.start, chosen.step) != (reached, 1):
            return None
        reached += len(chosen)
    return Concatenate(shape, dtype, dim, parts) if reached == shape[dim] else None


class AsStrided(View):
    """Any elements of a plain tensor, none of them twice."""

    name = "as_strided"

    def __init__(self, before: Shape, place: Strided) -> None:
        self.before, self.place = before, place

    def moved(self, own: Strided) -> Strided:
        return self.place

    def __call__(self, *inputs: Any) -> Tensor:
        return super().__call__(repacked(inputs[0], self.before))

    def backward(self, dy: Tensor, wanted: Wanted, *saved: Any) -> Gradients:
        return [Embed(self, self.before)(dy)]


class Embed(Primitive):
    """A new tensor that holds the input in one view of it, and `value` elsewhere."""

    name = "pad"

    def __init__(self, view: View, shape: Shape, value: float = 0) -> None:
        self.view, self.shape, self.value = view, shape, value

    def forward(self, *inputs: Tensor) -> Outputs:
        (x,), size = inputs, prod(self.shape)
        if x.numel() == size:
            storage = allocate(x.device, size * x.dtype.itemsize)
        else:
            (storage,) = run(filling(size, x.dtype, self.value), x.device)
        place = layout.inherited(self.shape, [x.layout]) if x.ndim == len(self.shape) else None
        result = core.Tensor(storage, self.shape, x.dtype, place)
        compute("copy", x, out=self.view.of(result))
        return (result,)

    def backward(self, dy: Tensor, wanted: Wanted, *saved: Any) -> Gradients:
        return [self.view(dy)]

    def onnx(self, graph: Graph, *inputs: Any) -> Any:
        def pads(op: Any) -> list[int]:
            after = [size - r.stop for size, r in zip(op.shape, op.view.ranges, strict=True)]
            return [chosen.start for chosen in op.view.ranges] + after

        return graph.emit("Pad", *inputs, graph.sizes(pads), self.value)


class Region(NamedTuple):
    """A view's place within its base, which need not fill the storage itself."""

    place: Strided
    size: int  # of the storage

    @classmethod
    def of(cls, view: Tensor) -> Region:
        return cls(strides_of(view).own, strides_of(view).size)

    def _framed(self, x: Tensor, base: Strided) -> tuple[Tensor, AsStrided | None]:
        """The values of the base at the positions that it has in storage, and the way back."""
        if base.is_contiguous and x.numel() == self.size:
            return x, None
        if base.repeats:
            raise RuntimeError(f"Gradients cannot pass through this write. {views.REPEATS}")
        back = AsStrided((self.size,), base)
        return Embed(back, (self.size,))(x), back

    def take(self, base: Tensor) -> Tensor:
        if self.place.distinct().repeats:
            raise RuntimeError("This view's base was changed in place after unfold. Unfold again.")
        frame, _ = self._framed(base, strides_of(base).own)
        part = AsStrided(frame.shape, self.place.distinct())(frame)
        return part if part.shape == self.place.shape else part.expand(self.place.shape)

    def split(self, gradient: Tensor, base: Strided) -> Gradients:
        """The gradients of the base's earlier value, and of what was written to the view."""
        frame, back = self._framed(gradient, base)
        view = AsStrided(frame.shape, self.place.distinct())
        rest = Cleared(view)(frame)
        part = view(frame)
        if part.shape != self.place.shape:  # its repeats share the gradient
            part = (part * (part.numel() / prod(self.place.shape))).expand(self.place.shape)
        return [rest if back is None else back(rest), part]


class Cleared(Primitive):
    """A copy with zeros in one view of it."""

    name = "cleared"

    def __init__(self, view: AsStrided) -> None:
        self.view = view

    def forward(self, *inputs: Tensor) -> Outputs:
        (x,) = inputs
        (result,) = repack(x.shape, x.shape, True).forward(x)
        compute("copy", 0, out=self.view.of(result))
        return (result,)

    def backward(self, dy: Tensor, wanted: Wanted, *saved: Any) -> Gradients:
        return [self(dy)]


class WriteThrough(Primitive):
    """The history of a base after a write to one of its views. The write itself is done."""

    name = "write_through"

    def __init__(self, view: Tensor, base: Tensor) -> None:
        self.region, self.base = Region.of(view), strides_of(base).own

    def backward(self, dy: Tensor, wanted: Wanted, *saved: Any) -> Gradients:
        return self.region.split(dy, self.base)


class Concatenate(Primitive):
    name = "cat"

    def __init__(self, shape: Shape, dtype: DType, dim: int, parts: Sequence[Slice]) -> None:
        self.shape, self.dtype, self.dim, self.parts = shape, dtype, dim, parts

    def forward(self, *inputs: Tensor) -> Outputs:
        storage = allocate(inputs[0].device, prod(self.shape) * self.dtype.itemsize)
        place = layout.inherited(
            self.shape, [x.layout for x in inputs if x.ndim == len(self.shape)]
        )
        result = core.Tensor(storage, self.shape, self.dtype, place)
        for x, part in zip(inputs, self.parts, strict=True):
            compute("copy", x, out=part.of(result))
        return (result,)

    def backward(self, dy: Tensor, wanted: Wanted, *saved: Any) -> Gradients:
        pairs = zip(self.parts, wanted, strict=True)
        # Fusion needs dense parts. Otherwise the next op may read one where it lies.
        if context.recorder is None or (dy.layout and dy.layout.second_order):
            return [part(dy) if want else None for part, want in pairs]
        return [repacked(part(dy), part.shape) if want else None for part, want in pairs]

    def onnx(self, graph: Graph, *inputs: Any) -> Any:
        return graph.emit("Concat", *(graph.cast(x, self.dtype) for x in inputs), axis=self.dim)


class Transfer(Primitive):
    name = "to"

    def __init__(self, source: Device, target: Device) -> None:
        self.source, self.target = source, target

    def forward(self, *inputs: Tensor) -> Outputs:
        (x,) = inputs
        place = x.layout if x.layout and x.layout.second_order and x.layout.fills else None
        values = (x.root if place else x.storage).read((x.numel(),), x.dtype)
        moved = Storage(self.target, self.target.upload(values))
        return (core.Tensor(moved, x.shape, x.dtype, place),)

    def backward(self, dy: Tensor, wanted: Wanted, *saved: Any) -> Gradients:
        return [dy.to(self.source)]

    def onnx(self, graph: Graph, *inputs: Any) -> Any:
        return inputs[0]
