"""A parameter that is worked out by other modules whenever it is read."""

from functools import cache
from typing import Any, TypeVar

from pycnn.core import Parameter, Tensor
from pycnn.core.context import no_grad
from pycnn.nn.containers import ModuleDict, ModuleList
from pycnn.nn.module import Module

M = TypeVar("M", bound=Module)


class ParametrizationList(ModuleList):
    """Holds what is trained: `original`, or `original0` and so on if there are several."""

    def __init__(self, first: Module, original: Parameter) -> None:
        super().__init__([first])
        with no_grad():
            parts = getattr(first, "right_inverse", lambda x: x)(original)
        if isinstance(parts, Tensor):
            original.data, self.original = parts, original
        else:
            for at, part in enumerate(parts):
                setattr(self, f"original{at}", Parameter(part, original.requires_grad))

    def forward(self) -> Tensor:
        values = tuple(self._parameters.values())
        for module in self:
            values = (module(*values),)
        return values[0]


@cache
def _computing(plain: type, names: frozenset[str]) -> type:
    """The class of such a module once these attributes of it are parametrised."""

    def computed(name: str) -> property:
        return property(lambda module: module.parametrizations[name]())

    members: dict[str, Any] = {name: computed(name) for name in names}
    members["__reduce_ex__"] = lambda module, protocol: (_blank, (plain, names), vars(module))
    return type(f"Parametrized{plain.__name__}", (plain,), members) if names else plain


def _blank(plain: type, names: frozenset[str]) -> Any:
    return object.__new__(_computing(plain, names))


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    names = module._modules.get("parametrizations", ())
    return bool(names) if tensor_name is None else tensor_name in names


def register_parametrization(module: M, tensor_name: str, parametrization: Module) -> M:
    """From now on the attribute is `parametrization(what it was)`."""
    parametrization.train(module.training)
    if is_parametrized(module, tensor_name):
        module.parametrizations[tensor_name].append(parametrization)
        return module
    chain = ParametrizationList(parametrization, module.get_parameter(tensor_name))
    plain = type(module).__bases__[0] if is_parametrized(module) else type(module)
    if not is_parametrized(module):
        module.parametrizations = ModuleDict()
    delattr(module, tensor_name)
    module.parametrizations[tensor_name] = chain
    module.__class__ = _computing(plain, frozenset(module.parametrizations))
    return module


def remove_parametrizations(module: M, tensor_name: str, leave_parametrized: bool = True) -> M:
    """Makes it a parameter again: of its present value, or else of the one that was trained."""
    if not is_parametrized(module, tensor_name):
        raise ValueError(f"The {tensor_name!r} of {type(module).__name__} is not parametrized.")
    chain = module.parametrizations[tensor_name]
    parameter = chain._parameters.get("original")
    if leave_parametrized:
        value = chain()
        parameter = Parameter(value, value.requires_grad) if parameter is None else parameter
        parameter.data = value
    elif parameter is None:
        raise ValueError(f"{tensor_name!r} is made of several parameters, so none can be left.")
    del module.parametrizations[tensor_name]
    module.__class__ = _computing(type(module).__bases__[0], frozenset(module.parametrizations))
    if not module.parametrizations:
        del module.parametrizations
    module.register_parameter(tensor_name, parameter)
    return module
