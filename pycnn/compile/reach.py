"""All the Python state that the code of an observed call could have read or changed.

Code gets at state through its globals, closures and arguments, and from there through items and the
attributes that it names. The walk follows every such path, whichever frame holds which object. It
gives up at anything that it does not understand, so that no guard ever has a blind spot.
"""

from __future__ import annotations

import sys
import types
from abc import get_cache_token
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, partial
from pathlib import PurePath
from typing import Any

import numpy as np

from pycnn.backends import Device
from pycnn.compile import purity
from pycnn.compile.guard import Doubt, Guard
from pycnn.compile.names import REFLECTIVE, names, nested
from pycnn.compile.observer import Observer, origin
from pycnn.core import Tensor
from pycnn.core.storage import Storage
from pycnn.nn import Module, functional
from pycnn.nn.members import TABLES
from pycnn.optim.fused import FusedOptimizer
from pycnn.optim.lr_scheduler import LRScheduler
from pycnn.problems import Problem

# Beyond these, checking the guard would cost about as much as a trace.
_MAX_OBJECTS = 50_000
_MAX_ARRAY_BYTES = 2**16
# The optimisers' public methods that show nothing of their settings.
_DISCREET = {"step", "zero_grad", "scale", "unscale_", "update", "is_enabled"}
_HOOKS = "_forward_hooks", "_forward_pre_hooks"
_CACHED_FUNCTION = type(lru_cache(len))


class Reach:
    """Fills a guard, or raises Doubt."""

    def __init__(self, observer: Observer, roots: Iterable[Any]) -> None:
        if not observer.is_complete:
            raise Doubt("a profiler or a debugger is in the way")
        self.guard, self.observer = Guard(), observer
        self.seen: dict[int, Any] = {}  # holds what it has seen, so that no id is used again
        self._queue = [Tensor, *roots]
        self._uncalled: list[Any] = []
        self._explained: set[int] = set()
        self._ran = {id(code) for code, _ in observer.user.values()}

        used = [names(code) for code, _ in observer.user.values()]
        self._attributes = {name for each in used for name in each.attributes}
        self._is_reflective = any("anything" in each.reflects_on for each in used)
        # Classes and modules that were looked into by string can lead anywhere.
        for kind in observer.reflected:
            self._is_reflective |= issubclass(kind, type | super | types.ModuleType | Tensor)
        self._reflected = {base for kind in observer.reflected for base in kind.__mro__}
        # Whether C code may call a function that it is given.
        self._calls_unseen = "sort" in self._attributes
        self._library_names = {name for code in observer.library for name in code.co_names}
        if suspect := next(filter(purity.leads_outside, self._attributes), None):
            raise Doubt(f"it uses the attribute {suspect}")
        self._shows_settings = any(
            module.startswith("pycnn.optim") and _is_public(code) and code.co_name not in _DISCREET
            for code, module in observer.library.items()
        )
        self._start()
        self._walk()
        if self._calls_unseen:
            self._queue += self._uncalled
            self._walk()
        for code, _ in observer.user.values():
            if id(code) not in self._explained:
                raise Doubt(f"it is not clear how it came to run {code.co_qualname}")
        self.guard.seal()

    def sees_settings(self, optimiser: Any) -> bool:
        """Whether user code could read or change an optimiser's options."""
        return self._shows_settings or any(id(each) in self.seen for each in optimiser.param_groups)

    def _start(self) -> None:
        if "abc" in self.observer.library.values():
            token = get_cache_token()  # it changes when a class is registered with an ABC
            self.guard.conditions.append(lambda: get_cache_token() == token)
        for code, space in self.observer.user.values():
            for name in names(code).globals:
                self._variable(space, name)
                if name not in space:
                    builtins = space.get("__builtins__", {})
                    self._variable(getattr(builtins, "__dict__", builtins), name)
            for name in names(code).imports:
                if name not in sys.modules:
                    raise Doubt(f"it imports {name}")
                self._variable(sys.modules, name)
                self._variable(sys.modules, name.partition(".")[0])
        # Layers look their functions up at each call, so a patch of one takes effect.
        for name in self._library_names.intersection(vars(functional)):
            if isinstance(getattr(functional, name), types.FunctionType):
                self._variable(vars(functional), name)

    def _walk(self) -> None:
        while self._queue:
            thing = self._queue.pop()
            if _is_c_function(thing) and thing.__name__ in REFLECTIVE and not self._is_reflective:
                raise Doubt(f"it can call {thing.__name__} by another name")
            if type(thing) not in purity.INERT and id(thing) not in self.seen:
                self.seen[id(thing)] = thing
                try:
                    self._visit(thing)
                except Doubt:
                    raise
                except Exception as error:  # looking at an object can run its own code
                    raise Doubt(f"an object that it can reach raised {error!r}") from error
            if len(self.seen) + len(self._queue) > _MAX_OBJECTS:
                raise Doubt("it can reach too many objects to watch")

    def _variable(self, space: Mapping[str, Any], name: str) -> None:
        self.guard.watch_entry(space, name)
        value: Any = space.get(name)
        if _is_c_function(value) and name == value.__name__ and name in REFLECTIVE:
            return  # `names` has seen how it is used
        # A print, say, does no harm in a branch that was not taken.
        is_idle = _is_c_function(value) and id(value) not in self.observer.builtins
        (self._uncalled if is_idle else self._queue).append(value)

    def _is_named(self, kind: type, name: object) -> bool:
        return self._is_reflective or name in self._attributes or kind in self._reflected

    def _visit(self, thing: Any) -> None:
        kind = type(thing)
        # A path never changes, and its methods that use the disk are code that nothing explains.
        if issubclass(kind, Device | Problem | Storage) or (
            issubclass(kind, PurePath) and not kind.__dictoffset__
        ):
            return
        disguised = any("__class__" in vars(base) for base in kind.__mro__[:-1])
        if disguised or type(kind.__getattribute__) is types.FunctionType:
            raise Doubt(f"it can reach an object of type {kind.__name__}")
        if kind.__module__ == "pycnn.compile.function":  # inside another, it is its function
            self._queue.append(thing.__wrapped__)
            return
        if issubclass(kind, Tensor):
            self._tensor(thing)
            if origin(kind.__module__) == "library" and not getattr(thing, "__dict__", None):
                if kind.__dictoffset__:
                    self.guard.watch_keys(vars(thing))
                return
        natives = [base for base in kind.__mro__ if purity.is_native(base)]
        for base in natives:
            self._calls_unseen |= base is partial
            if base in _VISITORS:
                _VISITORS[base](self, thing)
            elif not purity.is_inert(base):
                raise Doubt(f"it can reach an object of type {kind.__name__}")
        if kind not in natives:
            self._queue.append(kind)
        if not issubclass(kind, type | types.ModuleType | types.MethodType):
            self._instance(thing)

    # Objects with attributes

    def _instance(self, thing: Any) -> None:
        kind = type(thing)
        is_ours = any(origin(base.__module__) == "library" for base in kind.__mro__)
        if issubclass(kind, Module):
            self.guard.watch_contents(thing)  # its class and its dict
        elif not purity.is_native(kind):
            self.guard.watch_attribute(thing, "__class__")
        if not issubclass(kind, Tensor):
            self._slots(thing, is_ours)
        is_library_function = kind is types.FunctionType and origin(thing.__module__) == "library"
        if not kind.__dictoffset__ or is_library_function or kind is _CACHED_FUNCTION:
            return
        space = object.__getattribute__(thing, "__dict__")
        if issubclass(kind, Module):
            # Layers read their own attributes in too many ways to list.
            self.guard.watch_contents(space)
            for name, value in space.items():
                is_used = name in self._library_names or self._is_named(kind, name)
                if is_used and name in _HOOKS and not self._is_named(kind, name):
                    self._dict(value)  # most are empty, and need no more watching than this
                elif is_used or name in TABLES or isinstance(value, Tensor):
                    self._queue.append(value)
            return
        if kind is not types.FunctionType or space:
            self.guard.watch_attribute(thing, "__dict__")
        self.guard.watch_keys(space)
        for name in space:
            if self._is_named(kind, name) or (is_ours and self._library_reads(thing, name)):
                self._variable(space, name)

    def _library_reads(self, owner: Any, name: str) -> bool:
        if self._shows_settings:
            return True
        if isinstance(owner, LRScheduler):
            return False
        if isinstance(owner, FusedOptimizer) and name == "param_groups":
            self._watch_groups(owner)
            return False
        return name in self._library_names and name != "_sent"

    def _watch_groups(self, optimiser: FusedOptimizer) -> None:
        """Each replay sends the groups' numbers to the device, so they are free to change."""
        self.guard.watch_entry(vars(optimiser), "param_groups")
        self.guard.watch_contents(optimiser.param_groups)
        for group in optimiser.param_groups:
            self._variable(group, "params")

    def _slots(self, thing: Any, is_ours: bool) -> None:
        for base in (kind := type(thing)).__mro__:
            for name, member in vars(base).items() if "__slots__" in vars(base) else ():
                wanted = self._is_named(kind, name) or (is_ours and name in self._library_names)
                if wanted and type(member) is types.MemberDescriptorType:
                    self._fields(thing, name)

    def _fields(self, owner: Any, *fields: str) -> None:
        for name in fields:
            try:
                self._queue.append(object.__getattribute__(owner, name))
            except (AttributeError, ValueError):
                raise Doubt("it can reach a variable that has no value yet") from None
            self.guard.watch_attribute(owner, name)

    def _class(self, kind: type) -> None:
        if purity.is_native(kind):
            self._native(kind)
            return
        space, is_ours = vars(kind), origin(kind.__module__) == "library"
        self._queue += kind.__bases__
        if is_ours:
            self.guard.watch_keys(space)
            for name, member in space.items():
                code = member.__code__ if type(member) is types.FunctionType else None
                is_value = _is_data(name) and not hasattr(member, "__get__")
                is_read = is_value and (self._is_named(kind, name) or name in self._library_names)
                if is_read or name in self._attributes or id(code) in self._ran:
                    self._variable(space, name)
                elif code in self.observer.library:
                    self.guard.watch_entry(space, name)
            return
        self.guard.watch_attribute(kind, "__mro__")
        self._name(kind)
        self.guard.watch_keys(space)
        for name, member in space.items():
            is_hook = name.startswith("__") and callable(getattr(member, "__func__", member))
            if is_hook or (
                _is_data(name) and (self._is_named(kind, name) or name in self._library_names)
            ):
                self.guard.watch_entry(space, name)
                self._queue.append(member)

    def _name(self, thing: type | types.FunctionType) -> None:
        if "__name__" in self._attributes:
            self.guard.watch_attribute(thing, "__name__")

    def _module(self, module: types.ModuleType) -> None:
        space = vars(module)
        if self._is_reflective and origin(module.__name__) == "dependency":
            raise Doubt(f"it may look anything up in {module.__name__}")
        is_ours = module.__name__.partition(".")[0] == "pycnn"
        is_open = is_ours and self._is_reflective
        (self.guard.watch_contents if is_open else self.guard.watch_keys)(space)
        for name in space:
            if (
                name in self._attributes
                or name == "__getattr__"
                or (self._is_reflective and _is_data(name) and not is_ours)
            ):
                self._variable(space, name)

    def _function(self, function: types.FunctionType) -> None:
        code = function.__code__
        self._name(function)
        if id(code) in self._ran:
            self._explained.update(map(id, nested(code)))
            self._fields(function, "__defaults__", "__kwdefaults__")
            self.guard.watch_attribute(function, "__code__")
        elif code.co_qualname.startswith("namedtuple."):
            return  # all named tuples share this code, which reads nothing but their items
        elif code in self.observer.borrowed:
            raise Doubt(f"it hands {code.co_qualname} to pycnn")
        elif code not in self.observer.library:
            return
        for cell in function.__closure__ or ():
            self._fields(cell, "cell_contents")

    def _c_function(self, function: Any) -> None:
        if not _is_c_function(function):
            self._queue.append(function.__self__)
        else:
            self._native(function)

    def _native(self, called: Any) -> None:
        if not purity.is_pure(called):
            raise Doubt(f"it can call {called.__name__}")
        self._calls_unseen |= not purity.calls_nothing(called)

    def _cached_function(self, function: Any) -> None:
        if origin(function.__module__) != "library":
            raise Doubt(f"it can call {function.__name__}, which keeps a cache")

    # Containers

    def _tensor(self, tensor: Tensor) -> None:
        if tensor.grad_fn is not None:
            raise Doubt("it can reach a tensor that has a history, other than an argument")
        self.guard.watch_tensor(tensor)
        self._queue += tensor._hooks, tensor._view and tensor._view.base

    def _array(self, array: np.ndarray[Any, Any]) -> None:
        if (
            array.nbytes > _MAX_ARRAY_BYTES
            or array.dtype.hasobject
            or self._is_named(np.ndarray, "base")
        ):
            raise Doubt("it can reach a NumPy array that is too large to watch")
        self.guard.watch_array(array)

    def _collection(self, collection: Any) -> None:
        if any(type(getattr(type(collection), name)) is types.FunctionType for name in _ITERATION):
            raise Doubt(f"it can reach an object of type {type(collection).__name__}")
        if len(collection) > _MAX_OBJECTS:
            raise Doubt("it can reach too many objects to watch")
        if not isinstance(collection, tuple | frozenset):
            self.guard.watch_contents(collection)
        self._queue += collection

    def _dict(self, mapping: dict[Any, Any]) -> None:
        self._collection(mapping)
        self._queue += dict.values(mapping)

    def _namespace(self, namespace: types.SimpleNamespace) -> None:
        """Its repr and its comparisons read every attribute."""
        self._queue.append(vars(namespace))


def _holding(*fields: str) -> Callable[[Reach, Any], None]:
    return lambda reach, thing: reach._queue.extend(getattr(thing, name) for name in fields)


def _is_c_function(thing: Any) -> bool:
    """As opposed to a method of an object."""
    return type(thing) is types.BuiltinFunctionType and isinstance(
        thing.__self__, types.ModuleType | types.NoneType
    )


def _is_public(code: types.CodeType) -> bool:
    is_method = "." in code.co_qualname and "<" not in code.co_qualname
    return is_method and (code.co_name == "__repr__" or code.co_name[0] != "_")


def _is_data(name: str) -> bool:
    """As opposed to the interpreter's own records in a class or a module."""
    return not name.startswith(("__", "_abc_"))


_ITERATION = "__iter__", "__len__"
_VISITORS: dict[type, Callable[[Reach, Any], None]] = {
    **dict.fromkeys((list, tuple, set, frozenset, deque), Reach._collection),
    **dict.fromkeys((staticmethod, classmethod), _holding("__func__")),
    dict: Reach._dict,
    OrderedDict: _holding(),
    defaultdict: lambda reach, mapping: reach._fields(mapping, "default_factory"),
    slice: _holding("start", "stop", "step"),
    property: _holding("fget", "fset", "fdel"),
    partial: _holding("func", "args", "keywords"),
    type: Reach._class,
    np.ndarray: Reach._array,
    types.SimpleNamespace: Reach._namespace,
    types.ModuleType: Reach._module,
    types.FunctionType: Reach._function,
    types.MethodType: _holding("__func__", "__self__"),
    types.BuiltinFunctionType: Reach._c_function,
    _CACHED_FUNCTION: Reach._cached_function,
}
