"""The order of parameters in optimiser states of the first file format.

It went by when an attribute was first assigned anything, even None. PyTorch's order, which
`parameters()` has, goes by when the attribute was first given a parameter or a module.
"""

from collections.abc import Iterator
from typing import Any
from weakref import WeakValueDictionary

from pycnn.core import Tensor

# An optimiser holds only tensors, so the modules in which the orders may differ are kept here.
_tracked: WeakValueDictionary[int, Any] = WeakValueDictionary()


def track(module: Any) -> None:
    _tracked[id(module)] = module


def in_assignment_order(params: list[Tensor]) -> list[Tensor]:
    """The list as it was when `parameters()` went by assignment, if it is drawn from there."""
    places = {param: at for at, param in enumerate(params)}
    ordered = list(params)
    # An outer module's order includes that of its parts, so it is applied after them.
    for module in sorted(_tracked.values(), key=lambda each: len(list(each.named_modules()))):
        found = [places[param] for param in module.parameters() if param in places]
        if found == sorted(found):
            former = [param for param in dict.fromkeys(_walk(module, set())) if param in places]
            for at, param in zip(found, former, strict=False):
                ordered[at] = param
    return ordered


def _walk(module: Any, seen: set[int]) -> Iterator[Tensor]:
    seen.add(id(module))
    yield from _by_assignment(module, module._parameters)
    for child in _by_assignment(module, module._modules):
        if id(child) not in seen:
            yield from _walk(child, seen)


def _by_assignment(module: Any, table: dict[str, Any]) -> list[Any]:
    names = dict.fromkeys((*module._assignment_order, *table))
    return [table[name] for name in names if table.get(name) is not None]
