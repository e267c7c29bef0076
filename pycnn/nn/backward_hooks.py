"""Calling a module's hooks as gradients leave its results and reach its arguments."""

from collections.abc import Sequence
from typing import Any

from pycnn.autograd import Function
from pycnn.core import Tensor
from pycnn.core.creation import zeros
from pycnn.core.tape import tracks


class _Watch(Function):
    """Changes nothing, but passes the gradients through a function."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        ctx.change, *tensors = args
        return tuple(x.detach() for x in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return None, *ctx.change(gradients)


def _watched(values: Sequence[Any], change: Any) -> tuple[Any, ...]:
    """`change` maps the values' gradients, with None for what is no tensor, to others."""
    places = [at for at, x in enumerate(values) if isinstance(x, Tensor) and tracks(x)]

    def of_tracked(gradients: Sequence[Tensor]) -> list[Tensor]:
        found = dict(zip(places, gradients, strict=True))
        found |= {
            at: zeros(shape, dtype=dtype, device=device) for at, (shape, dtype, device) in constants
        }
        changed = change(tuple(found.get(at) for at in range(count)))
        return [changed[at] for at in places]

    count = len(values)
    constants = [
        (at, x.form) for at, x in enumerate(values) if isinstance(x, Tensor) and at not in places
    ]
    watched = dict(
        zip(places, _Watch.apply(of_tracked, *(values[at] for at in places)), strict=True)
    )
    return tuple(watched.get(at, value) for at, value in enumerate(values))


class BackwardHooks:
    """Those of one call of a module."""

    def __init__(self, module: Any) -> None:
        self._module, self._of_results = module, ()
        self._before = list(module._backward_pre_hooks.values())
        self._after = list(module._backward_hooks.values())

    def arguments(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        self._count, self._tracked = len(args), tracks(*args)
        return _watched(args, self._reach_arguments)

    def result(self, result: Any) -> Any:
        if not isinstance(result, tuple):
            return _watched([result], self._leave_results)[0]
        return getattr(result, "_make", tuple)(_watched(result, self._leave_results))

    def _leave_results(self, gradients: Any) -> Any:
        self._of_results = self._through(self._before, gradients)
        if not self._tracked:
            self._reach_arguments((None,) * self._count)
        return self._of_results

    def _reach_arguments(self, gradients: Any) -> Any:
        return self._through(self._after, gradients, self._of_results)

    def _through(self, hooks: list[Any], gradients: Any, *others: Any) -> Any:
        for hook in hooks:
            if (changed := hook(self._module, gradients, *others)) is not None:
                if len(changed) != len(gradients):
                    raise RuntimeError(
                        f"A hook gave {len(changed)} gradients for {len(gradients)}."
                    )
                gradients = changed
        return gradients
