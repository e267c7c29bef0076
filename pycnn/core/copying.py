"""A tensor on another device, in another type, in a pickle or in a deep copy."""

from __future__ import annotations

from copy import deepcopy
from typing import TYPE_CHECKING, Any

import numpy as np

from pycnn import core
from pycnn.backends import get_device
from pycnn.core import creation, host
from pycnn.core.context import context
from pycnn.core.elementwise import cast
from pycnn.core.primitives.views import Transfer, strides_of
from pycnn.dtypes import Array

if TYPE_CHECKING:
    from pycnn.core.tensor import Tensor


def to(
    input: Tensor,
    *targets: Any,
    device: Any = None,
    dtype: Any = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: str = "preserve_format",
) -> Tensor:
    """On another device, of another dtype, or both; a tensor stands for its own two.

    `non_blocking` is a permission, as in PyTorch: a copy from pageable memory never uses it.
    """
    if memory_format != "preserve_format":
        moved = to(input, *targets, device=device, dtype=dtype, copy=copy)
        return moved.contiguous(memory_format)
    for target in targets:
        if isinstance(target, core.Tensor):
            device, dtype = target.device, target.dtype
        elif isinstance(target, np.dtype | type):
            dtype = target
        elif isinstance(target, int):
            raise TypeError(f"to: expected a device, a dtype or a tensor, not {target}.")
        elif target is not None:
            device = target
    result = input if dtype is None else cast(input, creation.as_dtype(dtype))
    if device is not None:
        if (device := get_device(device)) is not input.device:
            return Transfer(input.device, device)(result)
        # PyTorch's from_numpy(array).to(gpu) is a copy, and so can be changed.
        copy = copy or (device.type != "cpu" and bool(input.root.read_only))
    return result.clone() if copy and result is input else result


def as_type(input: Tensor, dtype: Any, non_blocking: bool = False) -> Tensor:
    return to(input, dtype=dtype)


def pin_memory(input: Tensor) -> Tensor:
    """A copy, as in PyTorch, but in ordinary memory."""
    return input.clone()


def cpu(input: Tensor) -> Tensor:
    return to(input, "cpu")


def cuda(input: Tensor, device: Any = None, non_blocking: bool = False) -> Tensor:
    if device is None:
        return to(input, input.device if input.is_cuda else "cuda")
    return to(input, f"cuda:{device}" if isinstance(device, int) else device)


def shallow_copy(x: Tensor) -> Tensor:
    """Another leaf on the same memory."""
    twin = _new(type(x), x, x.requires_grad)
    if context.tracer is not None:
        context.tracer.replace(twin, x)
    if hasattr(x, "__dict__"):
        vars(twin).update(vars(x))
    return twin


def deep_copy(x: Tensor, memo: dict[int, Any]) -> Any:
    """As in PyTorch, tensors that share memory have copies that do, unless they are parameters."""
    if context.tracer is not None:
        context.tracer.read(x)
    if isinstance(x, core.Parameter):
        data = x.detach().clone()
    else:
        if id(x.root) not in memo:
            memo[id(x.root)] = x.root.clone(strides_of(x).size * x.dtype.itemsize)
            memo.setdefault(id(memo), []).append(x.root)  # keeps the id from being used again
        data = core.Tensor(memo[id(x.root)], x.shape, x.dtype, x.layout)
    twin = memo[id(x)] = _new(type(x), data, x.requires_grad)
    if x.grad is not None and not isinstance(x, core.Parameter):
        twin.grad = x.grad.detach().clone()
    if hasattr(x, "__dict__"):
        vars(twin).update(deepcopy(vars(x), memo))
    return twin


def pickled(x: Tensor) -> tuple[Any, ...]:
    """Of a view, only its own elements are kept."""
    arguments = type(x), host.read(x), x.device.name, x.requires_grad
    return unpickled, arguments, getattr(x, "__dict__", None) or None


def unpickled(kind: type[Tensor], values: Array, device: str, requires_grad: bool) -> Tensor:
    return _new(kind, creation.tensor(values, device=device), requires_grad)


def _new(kind: type[Tensor], data: Tensor, requires_grad: bool) -> Tensor:
    """Without the `__init__` of a subclass, whose arguments are unknown."""
    x = object.__new__(kind)
    core.Tensor.__init__(x, data.root, data.shape, data.dtype, data.layout)
    return x.requires_grad_(requires_grad)
