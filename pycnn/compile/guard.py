"""A snapshot of Python state, and a quick test that the state is still the same."""

from collections.abc import Callable, Collection, Mapping
from itertools import chain
from operator import attrgetter, call, contains, getitem, is_
from typing import Any

import numpy as np

from pycnn.core import Tensor
from pycnn.core.storage import Storage

TENSOR_STATE = attrgetter("root", "layout", "shape", "_requires_grad", "_hooks", "_node")
_VALUE_TYPES = int | float | complex | str | bytes | range | np.number | np.bool_ | np.dtype


class Doubt(Exception):
    """Why a call cannot be repeated without running its Python. It never reaches the user."""


def value_of(thing: Any) -> Any:
    """For a number or the like, what is equal only if no program can tell the two apart."""
    kind = type(thing)
    if kind.__module__.partition(".")[0] in ("builtins", "numpy") and issubclass(
        kind, _VALUE_TYPES
    ):
        return kind, thing if kind in (int, str) else repr(thing)
    return None


def _alike(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if type(a) is type(b) is tuple:
        return len(a) == len(b) and all(map(_alike, a, b))
    return (value := value_of(a)) is not None and value == value_of(b)


class Guard:
    """Each kind of place has flat lists, so that `holds` runs almost wholly in C."""

    def __init__(self) -> None:
        self.conditions: list[Callable[[], bool]] = []
        self.storages: dict[Storage, set[int]] = {}  # with the ids of the watched tensors on each
        self.has_arrays = False
        self._empty: list[Collection[Any]] = []
        self._sized: list[Collection[Any]] = []
        self._sizes: list[int] = []
        self._collections: list[Collection[Any]] = []
        self._items: list[Any] = []
        self._entries: tuple[list[Any], list[Any], list[Any]] = [], [], []
        self._absent: tuple[list[Any], list[str]] = [], []
        self._attributes: tuple[list[Any], list[str], list[Any]] = [], [], []
        self._tensors: list[Tensor] = []
        self._tensor_states: list[Any] = []

    def watch_size(self, collection: Collection[Any]) -> None:
        self._sized.append(collection)
        self._sizes.append(len(collection))

    def watch_items(self, collection: Collection[Any]) -> None:
        if not len(collection):
            self._empty.append(collection)
        else:
            self.watch_size(collection)
            self._collections.append(collection)
            self._items.extend(collection)

    def watch_entry(self, space: Mapping[Any, Any], key: Any) -> None:
        columns = self._entries if key in space else self._absent
        for column, cell in zip(columns, (space, key, space.get(key)), strict=False):
            column.append(cell)

    def watch_attribute(self, owner: object, name: str) -> None:
        """Of an attribute that is read without running any Python, such as a slot."""
        for column, cell in zip(self._attributes, (owner, name, getattr(owner, name)), strict=True):
            column.append(cell)

    def watch_tensor(self, tensor: Tensor) -> None:
        self._tensors.append(tensor)
        self._tensor_states.append(TENSOR_STATE(tensor))
        self.storages.setdefault(tensor.root, set()).add(id(tensor))

    def watch_array(self, array: np.ndarray[Any, Any]) -> None:
        def contents() -> Any:
            return array.shape, array.dtype, array.tobytes()

        known, self.has_arrays = contents(), True
        self.conditions.append(lambda: contents() == known)

    def holds(self) -> bool:
        if any(self._empty) or list(map(len, self._sized)) != self._sizes:
            return False
        if any(map(contains, *self._absent)):
            return False
        if list(map(TENSOR_STATE, self._tensors)) != self._tensor_states:
            return False
        # A value may have been worked out afresh, which the slower comparison allows.
        return (self._match(is_) or self._match(_alike)) and all(map(call, self.conditions))

    def _match(self, same: Callable[[Any, Any], bool]) -> bool:
        (spaces, keys, entries), (owners, names, attributes) = self._entries, self._attributes
        try:
            return (
                all(map(same, chain.from_iterable(self._collections), self._items))
                and all(map(same, map(getitem, spaces, keys), entries))
                and all(map(same, map(getattr, owners, names), attributes))
            )
        except (KeyError, AttributeError, ValueError, RuntimeError):  # deleted, or being changed
            return False
