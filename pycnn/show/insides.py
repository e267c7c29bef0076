"""What a net has learnt: its first filters, its feature maps, and what excites them."""

from collections.abc import Iterator
from math import ceil, sqrt
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import pycnn
from pycnn import Tensor, nn
from pycnn.dtypes import Array
from pycnn.show.grids import Section, Tile, around_grey, grid, stretched
from pycnn.show.trunk import ACTIVATIONS, Tap, Trunk

_COLUMNS = 8
_MOST_MAPS = 64
# A projection is cropped to where it exceeds this share of its peak.
_VISIBLE = 0.05


def filters(model: nn.Module) -> Figure:
    """The first convolution's filters, each scaled on its own, with zero as mid-grey."""
    first = next((each for each in model.modules() if isinstance(each, nn.Conv2d)), None)
    if first is None:
        raise ValueError("The model has no convolution, so it has no filters to draw.")
    weights = first.weight.numpy()
    count, _, height, width = weights.shape
    tiles = [Tile(around_grey(each), str(index)) for index, each in enumerate(weights)]
    heading = f"First layer: {count} filters of {height}x{width}; mid-grey is zero"
    return grid([Section(heading, tiles)], min(count, max(_COLUMNS, ceil(sqrt(1.5 * count)))))


def features(model: nn.Module, x: Tensor, layer: str | None = None) -> Figure:
    """The liveliest feature maps for one input (1, C, H, W): of one layer, or of each stage."""
    sections = [_input_section(x)]
    for tap in Trunk(model).chosen(x, layer):
        maps = tap.output.numpy()[0]
        liveliest = np.argsort(-maps.std((1, 2)), kind="stable")[
            : _MOST_MAPS if layer else _COLUMNS
        ]
        tiles = [Tile(stretched(maps[[each]]), f"map {each}", "viridis") for each in liveliest]
        shown = f", the liveliest {len(tiles)}" if len(tiles) < len(maps) else ""
        sections.append(Section(tap.title + shown, tiles))
    return grid(sections, _COLUMNS)


def deconv(model: nn.Module, x: Tensor, layer: str | None = None) -> Figure:
    """Zeiler and Fergus's projections of the strongest activations, each beside its input patch."""
    trunk, image = Trunk(model), stretched(_only_image(x))
    chosen = trunk.chosen(x, layer)
    sections = [_input_section(x)]
    _make_deconvnet(trunk.model)
    for tap in chosen:
        tiles = []
        for at in _strongest(tap, (4 if layer else 1) * _COLUMNS // 2):
            projection = _project(trunk, x, tap.name, at)
            crop = _visible(projection)
            tiles += [
                Tile(around_grey(projection[crop]), f"map {at[0]}"),
                Tile(image[crop], "its patch"),
            ]
        sections.append(Section(tap.title, tiles))
    return grid(sections, _COLUMNS)


def projection(model: nn.Module, x: Tensor, layer: str, at: tuple[int, int, int]) -> Array:
    """One activation, at (map, row, column) of a layer, carried back to pixels (C, H, W)."""
    trunk = Trunk(model)
    _make_deconvnet(trunk.model)
    return _project(trunk, x, layer, at)


def _only_image(x: Tensor) -> Array:
    if x.ndim != 4 or len(x) != 1:
        raise ValueError(f"A picture is of one input, (1, C, H, W), not {x.shape}.")
    return x.numpy()[0]


def _input_section(x: Tensor) -> Section:
    return Section("input", [Tile(stretched(_only_image(x)))])


def _strongest(tap: Tap, count: int) -> Iterator[tuple[int, int, int]]:
    """The peak of each of the maps that peak highest."""
    maps = tap.output.numpy()[0]
    for channel in np.argsort(-maps.max((1, 2)), kind="stable")[:count].tolist():
        yield channel, *divmod(int(maps[channel].argmax()), maps.shape[2])


def _project(trunk: Trunk, x: Tensor, layer: str, at: tuple[int, int, int]) -> Array:
    x = x.detach().requires_grad_()
    output = trunk.taps(x, layer)[-1].output
    alone = np.zeros(output.shape, output.dtype)
    alone[0, *at] = output.numpy()[0, *at]
    output.backward(pycnn.tensor(alone, device=x.device))
    assert x.grad is not None
    return x.grad.numpy()[0]


def _visible(projection: Array) -> tuple[slice, ...]:
    strength = np.abs(projection).max(0)
    places = np.nonzero(strength >= _VISIBLE * strength.max())
    return slice(None), *(slice(each.min(), each.max() + 1) for each in places)


class _Reversed(pycnn.Function):
    """A layer whose way back only rectifies, if it is an activation, or else does nothing."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: nn.Module) -> Tensor:
        ctx.rectifies = isinstance(layer, ACTIVATIONS)
        return layer(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return dy.relu() if ctx.rectifies else dy, None


class _Reversing(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        return _Reversed.apply(x, self.layer)


def _make_deconvnet(model: nn.Module) -> None:
    """Autograd already unpools by the argmax masks and transposes the filters, as a deconvnet does.

    A deconvnet differs in rectifying what comes back, and in skipping contrast normalisation.
    """
    for name, layer in list(model.named_children()):
        if isinstance(layer, (*ACTIVATIONS, nn.LocalResponseNorm)):
            setattr(model, name, _Reversing(layer))
        else:
            _make_deconvnet(layer)
