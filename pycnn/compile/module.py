"""A compiled module: the module itself in every way, but that calling it is compiled."""

from __future__ import annotations

from functools import cache
from typing import Any, cast

from pycnn.compile.function import Compiled
from pycnn.nn import Module

_REPORTS = ("doubt", "plan", "recordings", "traces")


class CompiledModule(Module):
    """It derives from the module's class too, and shares the module's attributes.

    So each override and each name in `state_dict` stays, and a change to either shows in both.
    """

    _compiled: Compiled

    def __new__(cls, *args: Any, **options: Any) -> Any:
        """Where a method makes another of its kind, as slicing does, that one is not compiled."""
        return cls.__bases__[1](*args, **options)

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        return self._compiled(*args, **options)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name in _REPORTS:
                return getattr(self._compiled, name)
            raise

    def __reduce_ex__(self, protocol: Any) -> Any:
        return compile_module, (self._compiled.__wrapped__,)


@cache
def _compiled_class(kind: Any) -> type:
    body = {"__slots__": ("_compiled",), "__module__": __name__}
    return type(kind)(kind.__name__, (CompiledModule, kind), body)


def compile_module(module: Module) -> Module:
    if isinstance(module, CompiledModule):
        return module
    twin: Module = object.__new__(_compiled_class(cast(Any, type(module))))
    object.__setattr__(twin, "__dict__", vars(module))
    object.__setattr__(twin, "_compiled", Compiled(module))
    return twin
