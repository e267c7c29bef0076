"""A snapshot of Python state, and a quick test that the state is still the same."""

from collections.abc import Callable, Collection, Mapping
from ctypes import string_at
from gc import get_referents
from itertools import chain
from operator import attrgetter, call, contains, getitem
from typing import Any

import numpy as np

from pycnn.core import Tensor
from pycnn.core.storage import Storage

TENSOR_STATE = attrgetter("root", "layout", "shape", "_requires_grad", "_hooks", "_node")
_VALUE_TYPES = int | float | complex | str | bytes | range | np.number | np.bool_ | np.dtype
_HEADER_BYTES, _POINTER_BYTES = tuple.__basicsize__, tuple.__itemsize__
_END = (object(),)  # so that an item cannot pass unseen from one holder to the next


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


def _addresses(things: list[Any]) -> bytes:
    """The ids of all the things, as a tuple holds them. It is many times quicker than `is`."""
    held = tuple(things)
    return string_at(id(held) + _HEADER_BYTES, len(held) * _POINTER_BYTES)


class Guard:
    """Each kind of place has flat lists, so that `holds` runs almost wholly in C."""

    def __init__(self) -> None:
        self.conditions: list[Callable[[], bool]] = []
        self.storages: dict[Storage, set[int]] = {}  # with the ids of the watched tensors on each
        self.has_arrays = False
        self._holders: list[Any] = []
        self._collections: list[Collection[Any]] = []
        self._sized: list[Collection[Any]] = []
        self._spaces: list[Mapping[str, Any]] = []
        self._keys: list[str] = []
        self._absent: tuple[list[Any], list[str]] = [], []
        self._owners: list[Any] = []
        self._names: list[str] = []
        self._trained: list[Tensor] = []

    def watch_size(self, collection: Collection[Any]) -> None:
        self._sized.append(collection)

    def watch_items(self, collection: Collection[Any]) -> None:
        self.watch_size(collection)
        if len(collection):
            self._collections.append(collection)

    def watch_contents(self, holder: Any, contents: Collection[Any]) -> None:
        """As `watch_items(contents)`, but quicker if the garbage collector can list them."""
        if set(map(id, contents)).issubset(map(id, get_referents(holder))):
            self._holders += (_END, holder, _END) if len(contents) else (holder,)
        else:
            self.watch_items(contents)

    def watch_referents(self, holder: Any) -> None:
        self._holders.append(holder)

    def watch_entry(self, space: Mapping[str, Any], key: str) -> None:
        spaces, keys = (self._spaces, self._keys) if key in space else self._absent
        spaces.append(space)
        keys.append(key)

    def watch_attribute(self, owner: object, name: str) -> None:
        """Of an attribute that is read without running any Python, such as a slot."""
        self._owners.append(owner)
        self._names.append(name)

    def watch_tensor(self, tensor: Tensor) -> None:
        self.storages.setdefault(tensor.root, set()).add(id(tensor))
        if tensor._requires_grad or tensor._grad is not None or tensor.layout:
            self._trained.append(tensor)  # its gradient, or its dense copy, may come and go
        else:
            self.watch_referents(tensor)

    def watch_array(self, array: np.ndarray[Any, Any]) -> None:
        def contents() -> Any:
            return array.shape, array.dtype, array.tobytes()

        known, self.has_arrays = contents(), True
        self.conditions.append(lambda: contents() == known)

    def seal(self) -> None:
        """Takes the snapshot. It keeps the values alive, so that no address is used again."""
        self._values, self._sizes = self._current(), list(map(len, self._sized))
        self._addresses = _addresses(self._values)

    def _current(self) -> list[Any]:
        values = get_referents(*self._holders, *map(TENSOR_STATE, self._trained))
        values += chain.from_iterable(self._collections)
        values += map(getitem, self._spaces, self._keys)
        values += map(getattr, self._owners, self._names)
        return values

    def holds(self) -> bool:
        if list(map(len, self._sized)) != self._sizes or any(map(contains, *self._absent)):
            return False
        try:
            values = self._current()
        except (KeyError, AttributeError, ValueError, RuntimeError):  # deleted, or being changed
            return False
        if (addresses := _addresses(values)) != self._addresses:
            # A value may just have been worked out afresh.
            if len(values) != len(self._values) or not all(map(_alike, values, self._values)):
                return False
            self._values, self._addresses = values, addresses
        return all(map(call, self.conditions))
