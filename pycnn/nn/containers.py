"""Modules that hold other modules."""

from collections import OrderedDict
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Self

from pycnn.nn.module import Module


class _Chain(Module):
    def __iter__(self) -> Iterator[Module]:
        return iter(self._modules.values())

    def __len__(self) -> int:
        return len(self._modules)

    def __setitem__(self, index: int, module: Module) -> None:
        self.add_module(list(self._modules)[index], module)

    def __delitem__(self, index: int | slice) -> None:
        modules = list(self._modules.values())
        del modules[index]
        _renumber(self, modules)

    def __iadd__(self, modules: Iterable[Module]) -> Self:
        return self.extend(modules)

    def append(self, module: Module) -> Self:
        if (name := str(len(self))) in self._modules:
            raise KeyError(
                f"append would replace the layer named {name!r}: a slice keeps its layers' names. "
                "Number them afresh with nn.Sequential(*layers)."
            )
        self.add_module(name, module)
        return self

    def extend(self, modules: Iterable[Module]) -> Self:
        for module in list(modules):
            self.append(module)
        return self

    def insert(self, index: int, module: Module) -> Self:
        if list(self._modules) != list(map(str, range(len(self)))) or abs(index) > len(self):
            raise IndexError(f"There is no place {index} among layers {list(self._modules)}.")
        modules = list(self._modules.values())
        modules.insert(index, module)
        self.append(module)  # refuses what is not a module
        _renumber(self, modules)
        return self

    def pop(self, key: int | slice) -> Any:
        chosen = self[key]  # type: ignore[index]
        del self[key]
        return chosen


def _renumber(chain: _Chain, modules: list[Module]) -> None:
    chain._modules.clear()
    chain._modules.update((str(at), module) for at, module in enumerate(modules))


class Sequential(_Chain):
    """Applies modules in turn. A single dict argument gives them names."""

    def __init__(self, *modules: Any) -> None:
        super().__init__()
        named = len(modules) == 1 and isinstance(modules[0], dict)
        for name, module in modules[0].items() if named else enumerate(modules):
            self.add_module(str(name), module)

    def __getitem__(self, index: int | slice) -> Any:
        chosen: Any = list(self._modules.items())[index]
        return type(self)(OrderedDict(chosen)) if isinstance(index, slice) else chosen[1]

    def __add__(self, other: "Sequential") -> "Sequential":
        return Sequential(*self, *other)

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class ModuleList(_Chain):
    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        if modules is not None:
            self.extend(modules)

    def __getitem__(self, index: int | slice) -> Any:
        chosen: Any = list(self._modules.values())[index]
        return type(self)(chosen) if isinstance(index, slice) else chosen

    def __add__(self, other: Iterable[Module]) -> "ModuleList":
        return ModuleList([*self, *other])


class ModuleDict(Module):
    def __init__(self, modules: Mapping[str, Module] | Iterable[Any] | None = None) -> None:
        super().__init__()
        if modules is not None:
            self.update(modules)

    def __getitem__(self, key: str) -> Module:
        return self._modules[key]

    def __setitem__(self, key: str, module: Module) -> None:
        self.add_module(key, module)

    def __delitem__(self, key: str) -> None:
        del self._modules[key]

    def __contains__(self, key: str) -> bool:
        return key in self._modules

    def __iter__(self) -> Iterator[str]:
        return iter(self._modules)

    def __len__(self) -> int:
        return len(self._modules)

    def keys(self) -> KeysView[str]:
        return self._modules.keys()

    def values(self) -> ValuesView[Module]:
        return self._modules.values()

    def items(self) -> ItemsView[str, Module]:
        return self._modules.items()

    def pop(self, key: str) -> Module:
        return self._modules.pop(key)

    def clear(self) -> None:
        self._modules.clear()

    def update(self, modules: Mapping[str, Module] | Iterable[Any]) -> None:
        for key, module in dict(modules).items():
            self[key] = module
