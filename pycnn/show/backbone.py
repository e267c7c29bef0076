"""The convolutional part of a model, as a chain of named layers."""

import copy
from collections.abc import Iterator
from typing import NamedTuple

from pycnn import Tensor, nn

ACTIVATIONS = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.GELU, nn.Tanh, nn.Sigmoid)
_HEAD = (nn.Flatten, nn.Linear, nn.AdaptiveAvgPool2d)


class Tap(NamedTuple):
    """A layer's output."""

    name: str
    layer: nn.Module
    output: Tensor

    @property
    def title(self) -> str:
        _, channels, height, width = self.output.shape
        name = f"layer {self.name}" if self.name.isdigit() else self.name
        return f"{name} ({type(self.layer).__name__}): {channels} maps of {height}x{width}"


class Backbone:
    """A frozen copy, so that drawing leaves the model and its gradients as they were."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Sequential):
            raise TypeError(f"Pictures need an nn.Sequential model, not a {type(model).__name__}.")
        self.model = copy.deepcopy(model).eval().requires_grad_(False)

    def taps(self, x: Tensor, last: str | None = None) -> list[Tap]:
        """Each layer's output, up to the layer named `last`."""
        layers = dict(_chain(self.model))
        if last is not None and last not in layers:
            known = ", ".join(f"{name} ({type(each).__name__})" for name, each in layers.items())
            raise ValueError(f"There is no layer {last!r}. Choose from {known}.")
        taps = []
        for name, layer in layers.items():
            x = layer(x)
            taps.append(Tap(name, layer, x))
            if name == last:
                break
        return taps

    def chosen(self, x: Tensor, layer: str | None) -> list[Tap]:
        """The layer named; or else, at each image size, the last activation or block."""
        taps = self.taps(x, layer)
        if layer is not None:
            return taps[-1:]
        telling = [
            tap for tap in taps if isinstance(tap.layer, ACTIVATIONS) or list(tap.layer.children())
        ]
        return list({tap.output.shape[2:]: tap for tap in telling or taps}.values())


def _chain(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, layer in model.named_children():
        if isinstance(layer, _HEAD):
            return
        if isinstance(layer, nn.Sequential):
            yield from _chain(layer, f"{prefix}{name}.")
        else:
            yield prefix + name, layer
