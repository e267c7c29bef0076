"""A snapshot of Python state, and a quick test that the state is still the same."""

from collections.abc import Callable, Mapping
from gc import get_referents
from operator import attrgetter, call
from types import MappingProxyType
from typing import Any

import numpy as np

from pycnn import _native
from pycnn.core import Tensor
from pycnn.core.storage import Storage

_TENSOR_SLOTS = "root", "layout", "shape", "_requires_grad", "_hooks", "_node"
TENSOR_STATE = attrgetter(*_TENSOR_SLOTS)
_VALUE_TYPES = int | float | complex | str | bytes | range | np.number | np.bool_ | np.dtype
_CONTENTS, _KEYS, _ENTRY, _ATTRIBUTE, _SLOT = range(5)  # Kind, in kernels/bindings/snapshot.cpp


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


def alike(a: Any, b: Any, by: Callable[[Any], Any] = value_of) -> bool:
    """A value may just have been worked out afresh."""
    if a is b:
        return True
    if type(a) is type(b) is tuple:
        return len(a) == len(b) and all(
            x is y or alike(x, y, by) for x, y in zip(a, b, strict=True)
        )
    return bool(value := by(a)) and value == by(b)


class Guard:
    """Places to watch, then a snapshot of them that the extension checks."""

    def __init__(self) -> None:
        self.conditions: list[Callable[[], bool]] = []
        self.storages: dict[Storage, set[int]] = {}  # with the ids of the watched tensors on each
        self.has_arrays = False
        self.alike: Callable[[Any, Any], bool] = alike
        self._places: list[tuple[int, Any, Any]] = []

    def watch_contents(self, holder: Any) -> None:
        """The keys and values of a dict; of anything else, all that it refers to."""
        self._places.append((_CONTENTS, holder, None))

    def watch_keys(self, space: Mapping[str, Any]) -> None:
        self._places.append((_KEYS, _dict_of(space), None))

    def watch_entry(self, space: Mapping[str, Any], key: str) -> None:
        self._places.append((_ENTRY, _dict_of(space), key))

    def watch_attribute(self, owner: object, name: str) -> None:
        """Of an attribute that is read without running any Python, such as a slot."""
        self._places.append((_ATTRIBUTE, owner, name))

    def watch_slots(self, owner: object, kind: type, *names: str) -> None:
        self._places += ((_SLOT, owner, vars(kind)[name]) for name in names)

    def watch_tensor(self, tensor: Tensor) -> None:
        self.storages.setdefault(tensor.root, set()).add(id(tensor))
        if tensor._requires_grad or tensor._grad is not None or tensor.layout:
            # Its gradient, or its dense copy, may come and go.
            self.watch_slots(tensor, Tensor, *_TENSOR_SLOTS)
        else:
            self.watch_contents(tensor)

    def watch_array(self, array: np.ndarray[Any, Any]) -> None:
        def contents() -> Any:
            return array.shape, array.dtype, array.tobytes()

        known, self.has_arrays = contents(), True
        self.conditions.append(lambda: contents() == known)

    def seal(self) -> None:
        """Takes the snapshot. It keeps the values alive, so that no address is used again."""
        self._values: list[Any] = []
        self._snapshot = _native.Snapshot(self._places, self._values)

    def holds(self) -> bool:
        return self._snapshot.holds(self.alike) and (
            not self.conditions or all(map(call, self.conditions))
        )


def _dict_of(space: Any) -> dict[str, Any]:
    """A class shows its dict through a proxy."""
    inner = get_referents(space)[0] if type(space) is MappingProxyType else space
    if not isinstance(inner, dict):
        raise Doubt(f"it looks names up in an object of type {type(inner).__name__}")
    return inner
