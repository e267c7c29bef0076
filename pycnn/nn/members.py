"""What a module holds: the tables of its parameters, buffers and submodules, and walks of them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pycnn.core import Parameter, Tensor
from pycnn.nn import assignment_order

if TYPE_CHECKING:
    from pycnn.nn.module import Module

TABLES = ("_parameters", "_buffers", "_modules")
_PYTORCH = {("torch", "Tensor"), ("torch.nn.modules.module", "Module")}


class Members:
    """The part of Module that keeps its members. PyTorch code reads and edits the tables too."""

    _parameters: dict[str, Any]
    _buffers: dict[str, Any]
    _modules: dict[str, Any]
    _non_persistent_buffers_set: set[str]
    _assignment_order: tuple[str, ...]

    def __init__(self) -> None:
        vars(self).update({table: {} for table in TABLES})
        vars(self).update(_non_persistent_buffers_set=set(), _assignment_order=())

    def __getattr__(self, name: str) -> Any:
        own = self.__dict__
        for table in TABLES:
            if name in own.get(table, ()):
                return own[table][name]
        hint = "" if "_modules" in own else ". Call super().__init__() first in its __init__."
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}{hint}")

    def __setattr__(self, name: str, value: Any) -> None:
        own = vars(self)
        if isinstance(value, Parameter):
            _vacate(self, name, but="_parameters")
            self.register_parameter(name, value)
        elif name in own.get("_parameters", ()):
            self.register_parameter(name, value)
        elif isinstance(value, Members) or name in own.get("_modules", ()):
            _vacate(self, name, but="_modules")
            _enter(self, "_modules", name, value)
        elif name in own.get("_buffers", ()):
            _enter(self, "_buffers", name, value)
        else:
            _refuse_pytorch(name, value)
            super().__setattr__(name, value)
            if name not in own.get("_assignment_order", [name]):
                own["_assignment_order"] += (name,)

    def __delattr__(self, name: str) -> None:
        if any(name in getattr(self, table) for table in TABLES):
            _vacate(self, name)
        else:
            super().__delattr__(name)
        vars(self)["_assignment_order"] = tuple(x for x in self._assignment_order if x != name)

    def __dir__(self) -> list[str]:
        members = (name for table in TABLES for name in getattr(self, table))
        return [name for name in {*super().__dir__(), *members} if not name[0].isdigit()]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        assignment_order.track(self)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        _enter(self, "_parameters", _checked(self, "_parameters", name), param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Adds a tensor that moves and is saved with the module, but is not trained."""
        _enter(self, "_buffers", _checked(self, "_buffers", name), tensor)
        if persistent:
            self._non_persistent_buffers_set.discard(name)
        else:
            self._non_persistent_buffers_set.add(name)

    def add_module(self, name: str, module: Module | None) -> None:
        _enter(self, "_modules", _checked(self, "_modules", name), module)

    def register_module(self, name: str, module: Module | None) -> None:
        self.add_module(name, module)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        seen = {id(None)}
        for name, child in self._modules.items():
            if id(child) not in seen:
                seen.add(id(child))
                yield name, child

    def named_modules(
        self, memo: set[Any] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Any]]:
        memo = set() if memo is None else memo
        if self in memo:
            return
        if remove_duplicate:
            memo.add(self)
        yield prefix, self
        for name, child in self._modules.items():
            if child is not None:
                yield from child.named_modules(memo, _joined(prefix, name), remove_duplicate)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        return _named_tensors(self, "_parameters", prefix, recurse, remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        return _named_tensors(self, "_buffers", prefix, recurse, remove_duplicate)

    def children(self) -> Iterator[Module]:
        return (module for _, module in self.named_children())

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def get_submodule(self, target: str) -> Module:
        found: Any = self
        for name in target.split(".") if target else ():
            if not isinstance(found := getattr(found, name, None), Members):
                raise AttributeError(f"{type(self).__name__} has no submodule {target!r}.")
        return found

    def get_parameter(self, target: str) -> Parameter:
        return _member_at(self, "_parameters", target)

    def get_buffer(self, target: str) -> Tensor:
        return _member_at(self, "_buffers", target)


class Shortcut:
    """Finds a layer's usual member sooner than `__getattr__`, which waits for a failed lookup."""

    def __init__(self, table: str) -> None:
        self._table = table

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, module: Members | None, owner: type) -> Any:
        try:
            return module.__dict__[self._table][self._name]
        except KeyError:
            raise AttributeError(self._name) from None


# Helpers are functions, not methods, so that no name in a user's subclass can hide one.


def _refuse_pytorch(name: str, value: object) -> None:
    if any((base.__module__, base.__name__) in _PYTORCH for base in type(value).__mro__):
        raise TypeError(
            f"{name} is PyTorch's {type(value).__name__}, which a pycnn module would not train, "
            "move or save. Use the layer from pycnn.nn, or convert a tensor with pycnn.tensor."
        )


def _checked(module: Members, table: str, name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"A member's name must be a string, not {name!r}.")
    if not name or "." in name:
        raise KeyError(f"A member's name cannot be empty or contain a dot, as {name!r} does.")
    if name not in getattr(module, table) and hasattr(module, name):
        raise KeyError(f"{name!r} is an attribute of {type(module).__name__} already.")
    return name


def _enter(module: Members, table: str, name: str, value: Any) -> None:
    _refuse_pytorch(name, value)
    if value is not None:
        given = type(value).__name__
        if table == "_parameters" and not isinstance(value, Parameter):
            raise TypeError(
                f"{name} is a parameter, and a {given} in its place would not be trained. "
                f"Assign nn.Parameter(tensor), or set {name}.data."
            )
        if table == "_buffers" and not isinstance(value, Tensor):
            raise TypeError(f"The buffer {name!r} must be a tensor or None, not {given}.")
        if table == "_modules" and not isinstance(value, Members):
            raise TypeError(f"Expected a Module for {name!r}, not {given}.")
    getattr(module, table)[name] = value
    if name in module._assignment_order:
        assignment_order.track(module)
    else:
        vars(module)["_assignment_order"] += (name,)


def _vacate(module: Members, name: str, but: str = "") -> None:
    module._non_persistent_buffers_set.discard(name)
    for table in (vars(module), *(getattr(module, each) for each in TABLES if each != but)):
        table.pop(name, None)


def _named_tensors(
    root: Members, table: str, prefix: str, recurse: bool, remove_duplicate: bool
) -> Iterator[tuple[str, Any]]:
    seen = {id(None)}
    walk = root.named_modules(prefix=prefix, remove_duplicate=remove_duplicate)
    for path, module in walk if recurse else [(prefix, root)]:
        for name, tensor in getattr(module, table).items():
            if id(tensor) not in seen:
                if remove_duplicate:
                    seen.add(id(tensor))
                yield _joined(path, name), tensor


def _member_at(root: Members, table: str, target: str) -> Any:
    path, _, name = target.rpartition(".")
    if name not in (members := getattr(root.get_submodule(path), table)):
        raise AttributeError(f"{type(root).__name__} has no {target!r} among its {table[1:]}.")
    return members[name]


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name
