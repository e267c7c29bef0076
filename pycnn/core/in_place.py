"""Changing a tensor in place. Under autograd that gives it, or a view's base, a new history."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pycnn import core
from pycnn.core import elementwise
from pycnn.core.context import context
from pycnn.core.mapping import Value
from pycnn.core.primitives import elementwise as ops
from pycnn.core.primitives.base import Applied
from pycnn.core.primitives.views import Region, WriteThrough
from pycnn.core.tape import Node, Source, source_of, tracks
from pycnn.dtypes import FLOATS

if TYPE_CHECKING:
    from pycnn.core.tensor import Tensor


def apply(op: ops.Op, x: Tensor, *others: Value) -> Tensor:
    """x = op(x, *others)."""
    args, view = (x, *others), x._view
    base = x if view is None or view.base.root is not x.root else view.base
    if context.tracer is not None:
        context.tracer.overwrite(op, args, x)
    if not tracks(base, *args) or x.dtype not in FLOATS:
        return _write(op, args, x)
    if base._requires_grad and base._node is None:
        raise RuntimeError(
            "A leaf that requires a gradient, or a view of one, cannot be changed in place while "
            "gradients are tracked. Do it under pycnn.no_grad()."
        )
    if base is not x and view and not view.tracked:
        raise RuntimeError(
            "This view was made under no_grad or by a Function, so it cannot be changed in place "
            "while gradients are tracked. Change a clone()."
        )
    sources = list(map(source_of, args))
    if base is not x and op is ops.overwrite:
        sources[0] = None  # the base's new node gives those zeros
    elif base is not x and _is_hooked(sources[0], base):
        sources[0] = Region.of(x).take(base)._node  # as in PyTorch, the view's own is bypassed
    wanted = [source is not None for source in sources]
    kept = list(args)
    for at in set(op.needs(wanted)) - {ops.Y}:
        if isinstance(arg := args[at], core.Tensor) and arg.root is x.root:
            kept[at] = arg.clone()
    _write(op, args, x)
    node = Applied(op, sources, kept, (x.alias(),))
    if base is not x:
        node = Applied(WriteThrough(x, base), [source_of(base), node], (base, x), (base,))
    base.set_history(node)
    return x


def _is_hooked(source: Source, base: Tensor) -> bool:
    """Whether a view's gradient is watched anywhere on its way to the base."""
    while isinstance(source, Node) and source is not base._node:
        if source._hooks:
            return True
        source = source.sources[0]
    return False


def _write(op: ops.Op, args: tuple[Value, ...], x: Tensor) -> Tensor:
    op.forward(*args, out=x)
    return counted(x)


def counted(x: Tensor) -> Tensor:
    """Follows each write. Autograd overlooks one that is made through `.data`."""
    if x._data_writes is not None:
        x._data_writes[0] += 1
        x.root.data_writes += 1
        x.root.releases += 1
    return x


def method(op: ops.Op) -> Callable[..., Tensor]:
    return lambda self, *others: apply(op, self, *others)


def composed(function: Any) -> Callable[..., Tensor]:
    """The in-place form of any function of a tensor."""

    def changed(self: Tensor, *args: Any, **options: Any) -> Tensor:
        values = [self, *args]
        if tracks(*values, *options.values()):  # its gradient may need what is overwritten
            values = [x.clone() if getattr(x, "root", None) is self.root else x for x in values]
        result = function(*values, **options)
        if result.is_floating_point() and not self.is_floating_point():
            raise TypeError(f"A {result.dtype} result cannot be stored in place as {self.dtype}.")
        return apply(ops.overwrite, self, result)

    return changed


def add_(self: Tensor, other: Value, *, alpha: float = 1) -> Tensor:
    return apply(ops.add, self, other if alpha == 1 else other * alpha)


def sub_(self: Tensor, other: Value, *, alpha: float = 1) -> Tensor:
    return apply(ops.sub, self, other if alpha == 1 else other * alpha)


def clamp_(self: Tensor, min: Value | None = None, max: Value | None = None) -> Tensor:
    if elementwise.is_range(self, min, max):
        return apply(ops.clamp, self, min, max)  # type: ignore[arg-type]
    return composed(elementwise.clamp)(self, min, max)


def copy_(self: Tensor, src: Value, non_blocking: bool = False) -> Tensor:
    if isinstance(src, core.Tensor) and src.device is not self.device:
        src = src.to(self.device)
    return apply(ops.overwrite, self, src)


def fill_(self: Tensor, value: Value) -> Tensor:
    if isinstance(value, core.Tensor) and value.ndim:
        raise ValueError(f"fill_: the value must be one number, not a tensor of {value.shape}.")
    return copy_(self, value)


def zero_(self: Tensor) -> Tensor:
    return apply(ops.overwrite, self, 0)
