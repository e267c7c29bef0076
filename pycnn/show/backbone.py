"""The feature maps of any model, found by watching its layers as it runs."""

import copy
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

from pycnn import Tensor, nn
from pycnn.core.context import setting

_ACTIVATIONS = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid)


class Tap(NamedTuple):
    """A layer's output. A layer that runs again is named as in `relu:2`."""

    name: str
    layer: nn.Module
    output: Tensor

    @property
    def title(self) -> str:
        _, channels, height, width = self.output.shape
        name = f"layer {self.name}" if self.name[0].isdigit() else self.name
        return f"{name} ({type(self.layer).__name__}): {channels} maps of {height}x{width}"


class _Reached(Exception):
    """Ends a forward pass at the layer that was wanted."""


class _IdleTracer:
    """Under any tracer, compiled parts of a model run op by op, so their layers can be seen."""

    def add(self, *args: Any) -> None:
        pass

    overwrite = read = add


class Backbone:
    """A frozen copy, so that drawing leaves the model and its gradients as they were."""

    def __init__(self, model: nn.Module) -> None:
        self.model = copy.deepcopy(model).eval().requires_grad_(False)

    def run(self, x: Tensor, visit: Callable[[Tap], Tensor | None]) -> Any:
        """The model's result. `visit` sees each layer's maps, and may give others to go on with."""
        calls: Counter[str] = Counter()

        def hook(name: str, layer: nn.Module, args: Any, output: Any) -> Tensor | None:
            if not isinstance(output, Tensor) or output.ndim != 4:
                return None
            calls[name] += 1
            return visit(Tap(name if calls[name] == 1 else f"{name}:{calls[name]}", layer, output))

        with ExitStack() as hooks, setting("tracer", _IdleTracer()):
            for name, layer in self.model.named_modules():
                if name or not list(layer.children()):
                    handle = layer.register_forward_hook(partial(hook, name or "model"))
                    hooks.callback(handle.remove)
            return self.model(x.clone())  # which a layer may change in place

    def taps(self, x: Tensor, last: str | None = None) -> list[Tap]:
        """Each layer's maps, in the order that they are made, up to the layer named `last`."""
        taps: list[Tap] = []

        def keep(tap: Tap) -> None:
            taps.append(tap._replace(output=tap.output.clone()))
            if tap.name == last:
                raise _Reached

        try:
            with suppress(_Reached):
                self.run(x, keep)
        except (ValueError, RuntimeError):
            # A head fits images of one size alone, and no picture of the maps needs it.
            waiting = {each for each in self.model.modules() if isinstance(each, nn.Conv2d)}
            if not taps or waiting - {tap.layer for tap in taps}:
                raise
        if not taps:
            raise ValueError("No layer of the model gives feature maps, of shape (N, C, H, W).")
        if last not in (None, taps[-1].name):
            known = ", ".join(f"{tap.name} ({type(tap.layer).__name__})" for tap in taps)
            raise ValueError(f"There is no layer {last!r}. Choose from {known}.")
        return taps

    def chosen(self, x: Tensor, layer: str | None) -> list[Tap]:
        """The layer named; or else, at each size that a convolution gives, the last activation or
        block, and failing that the last layer."""
        taps = self.taps(x, layer)
        if layer is not None:
            return taps[-1:]
        taps = [tap for tap in taps if _size(tap) != (1, 1)] or taps
        convolved = {_size(tap) for tap in taps if isinstance(tap.layer, nn.Conv2d)}
        plain = [tap for tap in taps if _size(tap) in convolved or not convolved]
        names = {_size(tap): tap.name for tap in (*plain, *filter(_ends_a_stage, taps))}
        return [tap for tap in taps if tap.name in names.values()]


def _size(tap: Tap) -> tuple[int, ...]:
    return tuple(tap.output.shape[2:])


def _ends_a_stage(tap: Tap) -> bool:
    is_block = any(True for _ in tap.layer.children()) and not isinstance(tap.layer, nn.Sequential)
    return is_block or isinstance(tap.layer, _ACTIVATIONS)
