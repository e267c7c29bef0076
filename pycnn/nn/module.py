"""The base class of layers and models."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from textwrap import indent
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from pycnn.core import Parameter, Tensor
from pycnn.core.context import context, no_grad
from pycnn.core.creation import tensor
from pycnn.core.recorder import refuse_recording
from pycnn.dtypes import bfloat16, float16, float32, float64

Hook = Callable[["Module", tuple[Any, ...], Any], Any]


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class HookHandle:
    def __init__(self, hooks: dict[HookHandle, Hook]) -> None:
        self._hooks = hooks

    def remove(self) -> None:
        self._hooks.pop(self, None)


class Module:
    """Parameters, buffers and submodules are ordinary attributes, found by their types."""

    # The attributes that repr shows.
    _shown: tuple[str, ...] = ()

    def __init__(self) -> None:
        self.training = True
        self._buffers: dict[str, bool] = {}  # whether each belongs in the state_dict
        self._hooks: dict[HookHandle, Hook] = {}

    if TYPE_CHECKING:
        forward: Callable[..., Any]

        def __getattr__(self, name: str) -> Any: ...

    def __setattr__(self, name: str, value: Any) -> None:
        plain = isinstance(value, Tensor) and not isinstance(value, Parameter)
        if plain and isinstance(vars(self).get(name), Parameter):
            raise TypeError(
                f"{name} is a parameter, and a plain tensor in its place would not be trained. "
                f"Assign nn.Parameter(tensor), or set {name}.data."
            )
        super().__setattr__(name, value)

    def __call__(self, *args: Any, **options: Any) -> Any:
        if context.recorder is not None:
            context.recorder.watch(self)
        result = self.forward(*args, **options)
        if self._hooks:
            for hook in list(self._hooks.values()):
                changed = hook(self, args, result)
                result = result if changed is None else changed
        return result

    def register_forward_hook(self, hook: Hook) -> HookHandle:
        """Calls `hook(module, args, result)` after each forward; it may return another result."""
        handle = HookHandle(self._hooks)
        self._hooks[handle] = hook
        return handle

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Adds a tensor that moves and is saved with the module, but is not trained."""
        self._buffers[name] = persistent
        setattr(self, name, tensor)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        setattr(self, name, param)

    def add_module(self, name: str, module: Module) -> None:
        if not isinstance(module, Module):
            raise TypeError(f"Expected a Module for {name!r}, not {type(module).__name__}.")
        setattr(self, name, module)

    # What it holds

    def _members(self, kind: type) -> list[tuple[str, Any]]:
        return [(name, value) for name, value in vars(self).items() if isinstance(value, kind)]

    def _submodules(self) -> list[tuple[str, Module]]:
        """A compiled module stands for the module itself."""
        members = ((name, getattr(x, "__wrapped__", x)) for name, x in vars(self).items())
        return [member for member in members if isinstance(member[1], Module)]

    def _own_parameters(self) -> list[tuple[str, Parameter]]:
        return self._members(Parameter)

    def _own_buffers(self) -> list[tuple[str, Tensor]]:
        return [member for member in self._members(Tensor) if member[0] in self._buffers]

    def _walk(self, prefix: str) -> Iterator[tuple[str, Module]]:
        """Every path to a module, so a shared one comes more than once."""
        yield prefix, self
        for name, child in self._submodules():
            yield from child._walk(_joined(prefix, name))

    def _gather(self, own: Callable[[Module], Any], prefix: str, recurse: bool) -> Iterator[Any]:
        modules = self._walk(prefix) if recurse else [(prefix, self)]
        return _once(
            (_joined(path, name), x) for path, module in modules for name, x in own(module)
        )

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return _once(self._submodules())

    def named_modules(self, *, prefix: str = "") -> Iterator[tuple[str, Module]]:
        return _once(self._walk(prefix))

    def named_parameters(
        self, prefix: str = "", recurse: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        return self._gather(Module._own_parameters, prefix, recurse)

    def named_buffers(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
        return self._gather(Module._own_buffers, prefix, recurse)

    def children(self) -> Iterator[Module]:
        return (module for _, module in self.named_children())

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def get_submodule(self, target: str) -> Module:
        found = dict(self._walk("")).get(target)
        if found is None:
            raise AttributeError(f"{type(self).__name__} has no submodule {target!r}.")
        return found

    # State

    def state_dict(self) -> dict[str, Tensor]:
        """The parameters and buffers by name. They share storage with the module's own."""
        return {
            _joined(path, name): value.detach()
            for path, module in self._walk("")
            for name, value in module._own_parameters() + module._own_buffers()
            if module._buffers.get(name, True)
        }

    @no_grad()
    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Copies in tensors or arrays, from any device. Nothing changes unless all of them fit."""
        own = self.state_dict()
        # Published weights often leave out batch norm's count, which only `momentum=None` reads.
        absent = [name for name in own if name not in state_dict]
        missing = [name for name in absent if not name.endswith("num_batches_tracked")]
        unexpected = [name for name in state_dict if name not in own]
        faults = [f"missing {missing}"] * bool(strict and missing)
        faults += [f"unexpected {unexpected}"] * bool(strict and unexpected)
        given = {
            name: value if isinstance(value, Tensor) else tensor(value, device="cpu")
            for name, value in state_dict.items()
            if name in own
        }
        faults += [
            f"{name} has shape {value.shape}, not {own[name].shape}"
            for name, value in given.items()
            if value.shape != own[name].shape
        ]
        if faults:
            raise RuntimeError(
                f"The state does not fit {type(self).__name__}: {'; '.join(faults)}."
            )
        for name, value in given.items():
            own[name].copy_(value)
        return IncompatibleKeys(missing, unexpected)

    @no_grad()
    def to(self, *targets: Any, **options: Any) -> Self:
        """Moves the module, or converts its floating-point tensors, in place."""
        for own in (*self.parameters(), *self.buffers()):
            moved, grad = own.to(*targets, **options), own.grad
            if not own.is_floating_point():
                moved = own.to(moved.device)
            if moved is not own:
                refuse_recording("moving a module")
                own.data = moved
                own.grad = None if grad is None else grad.to(moved)
        return self

    def train(self, mode: bool = True) -> Self:
        if context.recorder is not None:
            context.recorder.watch(self)
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        clear_gradients(self.parameters(), set_to_none)

    def apply(self, fn: Callable[[Module], object]) -> Self:
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._shown)

    def __repr__(self) -> str:
        lines = [f"({name}): {child!r}\n" for name, child in self._submodules()]
        children = "\n" + indent("".join(lines), "  ") if lines else ""
        return f"{type(self).__name__}({self.extra_repr()}{children})"

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self) -> Self:
        return self.to("cuda")

    def half(self) -> Self:
        return self.to(float16)

    def bfloat16(self) -> Self:
        return self.to(bfloat16)

    def float(self) -> Self:
        return self.to(float32)

    def double(self) -> Self:
        return self.to(float64)


def clear_gradients(parameters: Any, set_to_none: bool) -> None:
    for parameter in parameters:
        if set_to_none:
            parameter.grad = None
        elif (grad := parameter.grad) is not None:
            grad.zero_()


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _once(members: Any) -> Iterator[Any]:
    seen = set()
    for name, value in members:
        if id(value) not in seen:
            seen.add(id(value))
            yield name, value
