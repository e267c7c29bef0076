"""The base class of layers and models."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable
from textwrap import indent
from typing import Any, NamedTuple, Self

from pycnn.core import Tensor
from pycnn.core.context import no_grad
from pycnn.core.creation import Where, empty
from pycnn.core.recorder import interrupt_recording
from pycnn.dtypes import bfloat16, float16, float32, float64
from pycnn.nn.backward_hooks import BackwardHooks
from pycnn.nn.hooks import RemovableHandle
from pycnn.nn.state import Hook, Stateful


def _no_forward(self: Module, *args: Any, **options: Any) -> Any:
    raise NotImplementedError(f"{type(self).__name__} cannot be called: it has no forward.")


class Module(Stateful):
    """Parameters and submodules that are assigned to its attributes become its members."""

    forward: Callable[..., Any] = _no_forward

    def __init__(self) -> None:
        super().__init__()
        self.training = True
        self._forward_pre_hooks: OrderedDict[Any, Hook] = OrderedDict()
        self._forward_hooks: OrderedDict[Any, Hook] = OrderedDict()
        self._backward_pre_hooks: OrderedDict[Any, Hook] = OrderedDict()
        self._backward_hooks: OrderedDict[Any, Hook] = OrderedDict()

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        if (
            self._forward_pre_hooks
            or self._forward_hooks
            or self._backward_pre_hooks
            or self._backward_hooks
        ):
            return _call_with_hooks(self, args, options)
        return self.forward(*args, **options)

    def register_forward_pre_hook(
        self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Calls `hook(module, args)` before each forward; it may return other arguments."""
        entry = _WithKwargs(hook) if with_kwargs else hook
        return RemovableHandle(self._forward_pre_hooks, entry, prepend)

    def register_forward_hook(
        self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Calls `hook(module, args, result)` after each forward; it may return another result."""
        entry = _WithKwargs(hook) if with_kwargs else hook
        return RemovableHandle(self._forward_hooks, entry, prepend)

    def register_full_backward_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Calls `hook(module, grad_output)`; it may return other gradients of the results."""
        return RemovableHandle(self._backward_pre_hooks, hook, prepend)

    def register_full_backward_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Calls `hook(module, grad_input, grad_output)`; it may return another `grad_input`."""
        return RemovableHandle(self._backward_hooks, hook, prepend)

    def train(self, mode: bool = True) -> Self:
        if not isinstance(mode, bool):
            raise ValueError(f"train: the mode is True or False, not {mode!r}.")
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

    def _get_name(self) -> str:
        return type(self).__name__

    def extra_repr(self) -> str:
        return ""

    def __repr__(self) -> str:
        lines = self.extra_repr().splitlines()
        lines += [f"({name}): {child!r}" for name, child in self._modules.items()]
        inside = "\n".join(lines)
        if self._modules or len(lines) > 1:
            inside = f"\n{indent(inside, '  ')}\n"
        return f"{self._get_name()}({inside})"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Puts `fn(tensor)` in the place of each tensor. Every move and conversion comes here."""
        for child in self.children() if recurse else ():
            child._apply(fn)
        for parameter in self._parameters.values():
            with no_grad():
                if parameter is not None and (moved := fn(parameter)) is not parameter:
                    interrupt_recording("moving a module")
                    grad, parameter.data = parameter.grad, moved
                    parameter.grad = None if grad is None else fn(grad)
        for name, buffer in self._buffers.items():
            if buffer is not None:
                self._buffers[name] = fn(buffer)
        return self

    def to(self, *targets: Any, memory_format: str | None = None, **options: Any) -> Self:
        """Moves the module, or converts its floating-point tensors, in place.

        `memory_format` is a hint, which changes nothing: filters are stored as kernels want them.
        """

        def moved(own: Tensor) -> Tensor:
            if not own.is_floating_point():
                return own.to(empty(0, device=own.device).to(*targets, **options).device)
            if not (result := own.to(*targets, **options)).is_floating_point():
                raise TypeError(f"A module converts to floating-point types, not {result.dtype}.")
            return result

        return self._apply(moved)

    def cpu(self) -> Self:
        return self._apply(Tensor.cpu)

    def cuda(self, device: int | Where = None) -> Self:
        return self._apply(lambda own: own.cuda(device))

    def half(self) -> Self:
        return self._apply(_converting(float16))

    def bfloat16(self) -> Self:
        return self._apply(_converting(bfloat16))

    def float(self) -> Self:
        return self._apply(_converting(float32))

    def double(self) -> Self:
        return self._apply(_converting(float64))


def _converting(dtype: Any) -> Callable[[Tensor], Tensor]:
    return lambda own: own.to(dtype) if own.is_floating_point() else own


class _WithKwargs(NamedTuple):
    """A hook that is given the call's keyword arguments too."""

    hook: Hook


def _call_with_hooks(module: Module, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    for hook in list(module._forward_pre_hooks.values()):
        if isinstance(hook, _WithKwargs):
            args, options = hook.hook(module, args, options) or (args, options)
        elif (changed := hook(module, args)) is not None:
            args = changed if isinstance(changed, tuple) else (changed,)
    backward = None
    if module._backward_pre_hooks or module._backward_hooks:
        backward = BackwardHooks(module)
        args = backward.arguments(args)
    result = module.forward(*args, **options)
    for hook in list(module._forward_hooks.values()):
        if isinstance(hook, _WithKwargs):
            changed = hook.hook(module, args, options, result)
        else:
            changed = hook(module, args, result)
        result = result if changed is None else changed
    return result if backward is None else backward.result(result)


def clear_gradients(parameters: Iterable[Tensor], set_to_none: bool) -> None:
    for parameter in parameters:
        if set_to_none:
            parameter.grad = None
        elif (grad := parameter.grad) is not None:
            if grad.requires_grad:  # left by backward(create_graph=True)
                grad = parameter.grad = grad.detach()
            grad.zero_()
