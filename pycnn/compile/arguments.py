"""A call's arguments: what a replay depends on, and the memory that it copies in."""

from __future__ import annotations

from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from pycnn.backends import Memory
from pycnn.backends.plan import ALIGNMENT
from pycnn.compile.arena import copy
from pycnn.compile.guard import value_of
from pycnn.core import Tensor
from pycnn.core.layout import Strided
from pycnn.core.storage import Storage
from pycnn.dtypes import DType
from pycnn.problems import Map, View


class Same:
    """Equal only for the very same object, which it keeps alive."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value


def is_record(kind: type) -> bool:
    """Whether this is a named tuple, whose items are all that it has."""
    return issubclass(kind, tuple) and hasattr(kind, "_fields") and not kind.__dictoffset__


def _history(tensor: Tensor) -> Any:
    return tensor.requires_grad and (tensor.is_leaf, Same(tensor._hooks or None))


def signature(tree: Any, tensors: list[Tensor], others: list[Any]) -> Any:
    """All that a replay depends on. Collects the plain tensors, and the objects to watch."""
    kind = type(tree)
    if kind is Tensor:
        tensors.append(tree)
        history = (tree._requires_grad or tree._view is not None) and _history(tree)
        return tree.shape, tree.dtype, tree.device, history
    if kind is tuple or kind is list or is_record(kind):
        if kind is not tuple:
            others.append(kind)
        return kind, *[signature(item, tensors, others) for item in tree]
    if kind is dict:
        return dict, *[signature(item, tensors, others) for item in tree.items()]
    if (value := value_of(tree)) is None:
        others.append(tree)
    return value or Same(tree)


_GPU_ALIGNMENT = 16


class Span(NamedTuple):
    """The elements of a storage within which all the arguments on it lie."""

    root: Storage
    dtype: DType
    start: int = 0
    size: int | None = None  # None for all of them

    def in_place(self, spare: Memory) -> Memory:
        """For a replay to read: the span where it lies if it can, or else a copy in `spare`."""
        root, dtype, start, size = self
        first = start * dtype.itemsize
        if (
            root.sharers or first % _GPU_ALIGNMENT
        ):  # the call may write shared bytes by another name
            self.copy_to(spare)
            return spare
        return root.memory if size is None else root.memory[first : first + spare.nbytes]

    def copy_to(self, target: Memory) -> None:
        root, dtype, start, size = self
        source, first = root.memory, start * dtype.itemsize
        if size is None or first % ALIGNMENT == 0:
            part = source if size is None else source[first : first + target.nbytes]
            copy(root.device, part, target, dtype)
        else:
            whole = View(dtype, source.nbytes // dtype.itemsize, (1,), start)
            root.device.run(Map("copy", (size,), (whole,), View(dtype, size, (1,))), source, target)


_new_span = partial(tuple.__new__, Span)  # each replay makes some, and this runs no Python


def spans_of(tensors: list[Tensor]) -> tuple[list[Span], Any]:
    """One span for each storage, and how the tensors lie in them: None if each fills its own.

    So one program serves `data[i : i + 64]` for every i, and copies in only those rows.
    """
    plain = {}
    for tensor in tensors:
        if tensor.layout is None:
            plain[tensor.root] = _new_span((tensor.root, tensor.dtype, 0, None))
    if len(plain) == len(tensors):
        return list(plain.values()), None
    groups: dict[Storage, list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.root, []).append(tensor)
    by_root = {root: _span(root, group) for root, group in groups.items()}
    ids, roots, pattern = list(map(id, tensors)), list(by_root), []
    for tensor in tensors:
        span, layout = by_root[tensor.root], tensor.layout
        place: Any = layout
        if span.size is not None and layout and layout.strided:
            _, strides, offset = layout.strided
            place = span.size, layout.own.strides, strides, offset - span.start
        pattern.append((ids.index(id(tensor)), roots.index(tensor.root), place))
    return list(by_root.values()), pattern


def _span(root: Storage, tensors: list[Tensor]) -> Span:
    dtype, places = tensors[0].dtype, [each.layout and each.layout.strided for each in tensors]
    extents = [_extent(place) for place in places if place and prod(place.shape)]
    if len(extents) < len(tensors):
        return Span(root, dtype)
    start, end = min(first for first, _ in extents), max(last for _, last in extents)
    if (end - start) * dtype.itemsize == root.memory.nbytes:
        return Span(root, dtype)
    return Span(root, dtype, start, end - start)


def _extent(place: Strided) -> tuple[int, int]:
    reaches = [(size - 1) * stride for size, stride in zip(*place[:2], strict=True)]
    low, high = sum(min(each, 0) for each in reaches), sum(max(each, 0) for each in reaches)
    return place.offset + low, place.offset + high + 1


class Window:
    """A copy of a span, which a trace reads in its place.

    An argument gets one if it is part of a larger storage, or if NumPy could change it before the
    recorded work is done.
    """

    def __init__(self, span: Span) -> None:
        device, memory = span.root.device, span.root.memory
        nbytes = memory.nbytes if span.size is None else span.size * span.dtype.itemsize
        self.span, self.storage = span, Storage(device, device.allocate(nbytes))
        span.copy_to(self.storage.memory)

    def is_current(self) -> bool:
        root, dtype, start, _ = self.span
        if not root.is_shared or root.device.type != "cpu":
            return True
        live, copied = np.asarray(root.memory), np.asarray(self.storage.memory)
        return np.array_equal(live[start * dtype.itemsize :][: copied.size], copied)

    def moved(self, problem: Any, name: str) -> Any:
        """The problem, reading that operand from the window; None if it reaches beyond it."""
        _, dtype, start, size = self.span
        if size is None:
            return problem
        if not isinstance(problem, Map):
            return None
        args, at = list(problem.args), int(name[1:])
        view: Any = args[at]
        first, end = _extent(Strided(problem.shape, view.strides, view.offset))
        if first < start or end > start + size or view.dtype != dtype:
            return None
        args[at] = view._replace(size=size, offset=view.offset - start)
        return Map(problem.op, problem.shape, tuple(args), problem.result)


def containers_in(tree: Any) -> set[int]:
    """The ids of the lists and dicts among the arguments."""
    kind = type(tree)
    if kind not in (tuple, list, dict) and not is_record(kind):
        return set()
    inner = map(containers_in, tree.values() if kind is dict else tree)
    return {id(tree)}.union(*inner)


def tensors_in(tree: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    signature(tree, tensors, [])
    return tensors
