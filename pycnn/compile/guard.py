"""The Python state that a recording depends on, and a quick test that it is still the same."""

import inspect
import random
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from operator import attrgetter, call, is_
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from pycnn.compile.names import chains
from pycnn.compile.trees import is_plain
from pycnn.core import Tensor
from pycnn.nn.module import Module

_TENSOR_STATE = attrgetter("root", "layout", "_requires_grad")
_CONTENTS = attrgetter("cell_contents")
# Code that either tells the recorder itself what it depends on, or knows nothing of tensors.
_OWN_LAYERS = {"autograd", "backends", "compile", "core", "nn", "optim", "problems"}
_LIBRARIES = {"numpy", *sys.stdlib_module_names}
_HOST_GENERATORS = random.Random, np.random.Generator, np.random.RandomState


class Guard:
    def __init__(self, is_local: Callable[[Tensor], bool]) -> None:
        self._is_local = is_local  # whether a tensor is one that the recording itself made
        self.conditions: list[Callable[[], bool]] = []
        self._seen: dict[Any, Any] = {}  # holds what it has seen, so that no id is used again
        self._tensors: list[Tensor] = []
        self._tensor_states: list[Any] = []
        # Three kinds of place, and in `_values` what each kind held.
        self._views: list[Iterable[Any]] = []
        self._spaces: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._cells: list[CellType] = []
        self._values: tuple[list[Any], ...] = [], [], []

    def holds(self) -> bool:
        """Whether the function would do now just what it did when it was recorded."""
        if list(map(_TENSOR_STATE, self._tensors)) != self._tensor_states:
            return False
        now = (
            list(chain.from_iterable(self._views)),
            list(map(dict.get, self._spaces, self._names)),
            list(map(_CONTENTS, self._cells)),
        )
        for current, known in zip(now, self._values, strict=True):
            if len(current) != len(known):
                return False
            if not all(map(is_, current, known)) and not all(map(_equal, current, known)):
                return False
        return all(map(call, self.conditions))

    def seal(self) -> None:
        """Ends the watching, and lets go of what was only passed on the way."""
        del self._seen, self._is_local

    def _is_new(self, thing: Any, *manner: Any) -> bool:
        key = id(thing), *manner
        new = key not in self._seen
        self._seen[key] = thing
        return new

    def watch(self, thing: Any) -> None:
        """A tensor's storage and need of a gradient, a container's items, or all of a module."""
        if isinstance(thing, Module):
            self.explore(thing)
        elif isinstance(thing, Tensor) and not self._is_local(thing) and self._is_new(thing):
            self._tensors.append(thing)
            self._tensor_states.append(_TENSOR_STATE(thing))
        elif isinstance(thing, list | dict | set) and self._is_new(thing):
            self._views.append(thing.values() if isinstance(thing, dict) else thing)
            self._values[0].extend(self._views[-1])

    def explore(self, thing: Any, *args: Any, **options: Any) -> None:
        """Watches all that can be seen to be reached from a value, or from calling it so."""
        if isinstance(getattr(thing, "__self__", thing), _HOST_GENERATORS):
            self.conditions.append(lambda: False)  # its next numbers will differ
        elif isinstance(thing, MethodType):
            self.explore(thing.__func__, thing.__self__, *args, **options)
        elif isinstance(thing, partial):
            self.explore(thing.func, *thing.args, *args, **thing.keywords | options)
        elif is_plain(thing) or not self._is_new(thing, "explored", *map(id, args)):
            return
        elif isinstance(thing, Module):
            self.explore(vars(thing))
            self.explore(getattr(thing, "forward", None), *args, **options)
        elif isinstance(thing, Tensor):
            self.watch(thing)
        elif isinstance(thing, list | tuple | dict | set):
            self.watch(thing)
            for item in list(thing.values() if isinstance(thing, dict) else thing):
                self.explore(item)
        elif callable(thing) and not isinstance(thing, type):
            self.explore(inspect.getattr_static(thing, "__wrapped__", None), *args, **options)
            if isinstance(thing, FunctionType):
                self._explore_code(thing, args, options)
            elif isinstance(method := type(thing).__call__, FunctionType):
                self.explore(method, thing, *args, **options)

    def _explore_code(self, function: FunctionType, args: Any, options: dict[str, Any]) -> None:
        code = function.__code__
        if not _is_users(function.__globals__.get("__name__", "")):
            return
        positional = code.co_varnames[: code.co_argcount]
        defaults = zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False)
        given = dict(defaults) | (function.__kwdefaults__ or {})
        given |= dict(zip(positional, args, strict=False)) | options
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for is_global, root, attributes in chains(code):
            if is_global:
                value = self._look_up(function.__globals__, root)
            else:
                value = self._open(cells[root]) if root in cells else given.get(root)
            for name in attributes:
                if isinstance(value, Module) or not callable(value):
                    self.explore(value)
                value = self._attribute(value, name)
            self.explore(value)
            self._watch_attributes(value)

    def _watch_attributes(self, thing: Any) -> None:
        """An object that the code passes on as a whole may have any of its attributes read."""
        if isinstance(thing, SimpleNamespace | Namespace) or _is_users(type(thing).__module__):
            self.watch(space := getattr(thing, "__dict__", {}))
            for value in list(space.values()):
                if isinstance(value, Tensor | Module):
                    self.explore(value)

    def _look_up(self, space: dict[str, Any], name: str) -> Any:
        if self._is_new(space, name):
            self._spaces.append(space)
            self._names.append(name)
            self._values[1].append(space.get(name))
        return space.get(name)

    def _open(self, cell: CellType) -> Any:
        try:
            value = cell.cell_contents
        except ValueError:  # not yet assigned
            return None
        if self._is_new(cell):
            self._cells.append(cell)
            self._values[2].append(value)
        return value

    def _attribute(self, owner: Any, name: str) -> Any:
        """Watches an attribute and gives its value, without running any of the owner's code."""
        if owner is None or isinstance(owner, Tensor):
            return None
        if isinstance(space := getattr(owner, "__dict__", None), dict):
            self._look_up(space, name)
            if name in space or isinstance(owner, ModuleType):
                return space.get(name)
        found = inspect.getattr_static(owner, name, None)
        if isinstance(found, property):
            self.explore(found.fget, owner)
            return None
        if isinstance(found, FunctionType) and not isinstance(owner, type):
            return MethodType(found, owner)
        if inspect.isroutine(found):
            return found
        value = getattr(owner, name, None)  # a slot, a tuple's field or a class's attribute
        self.conditions.append(lambda: _equal(getattr(owner, name, None), value))
        return value


def _is_users(module: str) -> bool:
    package, layer, *_ = (*module.split("."), "")
    return package not in _LIBRARIES and not (package == "pycnn" and layer in _OWN_LAYERS)


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple) and a is not b:
        return len(a) == len(b) and all(map(_equal, a, b))
    return a is b or (type(a) is type(b) and is_plain(a) and a == b)
