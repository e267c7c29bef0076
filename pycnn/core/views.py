"""A view's elements for kernels, which want them dense: a copy that is written back if changed."""

from __future__ import annotations

from functools import lru_cache
from math import prod
from typing import TYPE_CHECKING

from pycnn.backends.plan import ALIGNMENT
from pycnn.core.context import context
from pycnn.core.layout import Layout, Strided
from pycnn.core.storage import CACHED, Storage, allocate, run
from pycnn.dtypes import DType
from pycnn.problems import Map, View

if TYPE_CHECKING:
    from pycnn.core.tensor import Tensor

REPEATS = (
    "It is expanded or unfolded, so several of its elements are one in memory. Change a clone()."
)


class WriteBack:
    """Ties a dense copy to the view whose elements it holds, as of one version of the root."""

    __slots__ = ("copied", "dtype", "layout", "root", "version")

    def __init__(self, root: Storage, layout: Layout, dtype: DType, copied: bool) -> None:
        self.root, self.layout, self.dtype, self.version = root, layout, dtype, root.version
        self.copied = copied  # or else it is a range of the root's own memory

    def __call__(self, changed: Storage) -> None:
        if self.copied:
            copy_in(changed, self.root, self.layout, self.dtype)
        else:
            self.root.written()
        self.version = self.root.version


def dense(view: Tensor, layout: Layout) -> Storage:
    """The view's elements, laid out like a plain tensor's."""
    root = view.root
    if layout.is_dense:
        return root
    if (recorder := context.recorder) is not None:
        key = root, root.version, layout
        if key not in recorder.dense_copies:
            recorder.dense_copies[key] = _made_dense(root, layout, view.dtype)
        return recorder.dense_copies[key]
    kept = view._dense
    if not (kept and kept.write_back and kept.write_back.version == root.version) or root.sharers:
        kept = view._dense = _made_dense(root, layout, view.dtype)
    return kept


def _made_dense(root: Storage, layout: Layout, dtype: DType) -> Storage:
    start = layout.strided.offset * dtype.itemsize if layout.strided else 0
    nbytes = prod(layout.own.shape) * dtype.itemsize
    aligned = root.device.type == "cpu" or start % ALIGNMENT == 0
    # A recorder knows only whole storages.
    copied = not (layout.is_range and nbytes and aligned and context.recorder is None)
    if copied:
        storage = copy_out(root, layout, dtype)
    else:
        storage = Storage(root.device, root.pinned()[start : start + nbytes])
    storage.read_only = REPEATS if layout.repeats else root.read_only
    storage.write_back = WriteBack(root, layout, dtype, copied)
    return storage


def copy_out(root: Storage, layout: Layout, dtype: DType) -> Storage:
    """A new plain tensor's storage, with the elements of a view."""
    if layout.stored is None:
        whole, part = _in_two_steps(layout)
        return copy_out(copy_out(root, whole, dtype), part, dtype)
    return run(_copying(layout, dtype, True), root.device, root)[0]


def copy_in(source: Storage, root: Storage, layout: Layout, dtype: DType) -> None:
    """Writes a plain tensor's storage to the elements of a view."""
    if layout.stored is None:
        whole, part = _in_two_steps(layout)
        if prod(layout.own.shape) < layout.size:
            flat = copy_out(root, whole, dtype)
        else:
            flat = allocate(root.device, layout.size * dtype.itemsize)
        copy_in(source, flat, part, dtype)
        copy_in(flat, root, whole, dtype)
    else:
        run(_copying(layout, dtype, False), root.device, source, root)


@lru_cache(CACHED)
def _in_two_steps(layout: Layout) -> tuple[Layout, Layout]:
    """All of the root in PyTorch's order, and the view of that, for which its strides are real."""
    flat = Strided.contiguous((layout.size,))
    return Layout(flat, layout.root), Layout(layout.own, flat)


@lru_cache(CACHED)
def _copying(layout: Layout, dtype: DType, out: bool) -> Map:
    assert layout.stored
    (shape, strides, offset), plain = layout.stored
    ends = View(dtype, layout.size, strides, offset), View(dtype, prod(shape), plain)
    source, target = ends if out else reversed(ends)
    return Map.strided("copy", shape, [source], target)
