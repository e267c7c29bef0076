"""Modules that hold other modules."""

from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any, Self

from pycnn.nn.module import Module


class _Chain(Module):
    def __iter__(self) -> Iterator[Module]:
        return iter([value for value in vars(self).values() if isinstance(value, Module)])

    def __len__(self) -> int:
        return len(self._members(Module))

    def __setitem__(self, index: int, module: Module) -> None:
        self.add_module(self._members(Module)[index][0], module)

    def append(self, module: Module) -> Self:
        position = len(self)
        while str(position) in vars(self):  # a slice keeps the names that its layers had
            position += 1
        self.add_module(str(position), module)
        return self

    def extend(self, modules: Iterable[Module]) -> Self:
        for module in modules:
            self.append(module)
        return self


class Sequential(_Chain):
    """Applies modules in turn. A single dict argument gives them names."""

    def __init__(self, *modules: Any) -> None:
        super().__init__()
        named = len(modules) == 1 and isinstance(modules[0], dict)
        for name, module in modules[0].items() if named else enumerate(modules):
            self.add_module(str(name), module)

    def __getitem__(self, index: int | slice) -> Any:
        chosen: Any = self._members(Module)[index]
        return Sequential(dict(chosen)) if isinstance(index, slice) else chosen[1]

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class ModuleList(_Chain):
    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self.extend(modules or ())

    def __getitem__(self, index: int | slice) -> Any:
        chosen: Any = list(self)[index]
        return ModuleList(chosen) if isinstance(index, slice) else chosen


class ModuleDict(Module, MutableMapping[str, Module]):
    # A module is itself, whatever it holds.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, modules: Mapping[str, Module] | None = None) -> None:
        super().__init__()
        self.update(modules or {})

    def __getitem__(self, name: str) -> Module:
        return dict(self._members(Module))[name]

    def __setitem__(self, name: str, module: Module) -> None:
        if name not in self and hasattr(self, name):
            raise KeyError(f"{name!r} is an attribute of ModuleDict, so it cannot name a module.")
        self.add_module(name, module)

    def __delitem__(self, name: str) -> None:
        if name not in self:
            raise KeyError(name)
        delattr(self, name)

    def __iter__(self) -> Iterator[str]:
        return (name for name, _ in self._members(Module))

    def __len__(self) -> int:
        return len(self._members(Module))
