"""What a net has learnt: its first filters, its feature maps, and what excites them."""

from collections.abc import Iterator
from math import ceil, sqrt

import numpy as np
from matplotlib.figure import Figure

from pycnn import Tensor, nn
from pycnn.dtypes import Array
from pycnn.show.backbone import Backbone, Tap
from pycnn.show.deconvnet import Deconvnet
from pycnn.show.grids import Section, Tile, around_grey, grid, stretched

_COLUMNS = 8
_MAX_MAPS = 64
# A projection is cropped to where it exceeds this share of its peak.
_VISIBLE = 0.05
# The percentile at which it saturates, or a few sharp peaks would leave the rest grey.
_CONTRAST = 99.5


def filters(model: nn.Module) -> Figure:
    """The first convolution's filters, each scaled on its own, with zero as mid-grey."""
    first = next((each for each in model.modules() if isinstance(each, nn.Conv2d)), None)
    if first is None:
        raise ValueError("The model has no convolution, so it has no filters to draw.")
    weights = first.weight.detach().float().numpy()
    count, _, height, width = weights.shape
    tiles = [Tile(around_grey(each), str(index)) for index, each in enumerate(weights)]
    heading = f"First layer: {count} filters of {height}x{width}; mid-grey is zero"
    return grid([Section(heading, tiles)], min(count, max(_COLUMNS, ceil(sqrt(1.5 * count)))))


def features(model: nn.Module, x: Tensor, layer: str | None = None) -> Figure:
    """The liveliest feature maps for one input (1, C, H, W): of one layer, or of each stage."""
    sections = [_input_section(x)]
    for tap in Backbone(model).chosen(x, layer):
        maps = tap.output.detach().float().numpy()[0]
        liveliest = np.argsort(-maps.std((1, 2)), kind="stable")[: _MAX_MAPS if layer else _COLUMNS]
        tiles = [Tile(stretched(maps[[each]]), f"map {each}", "viridis") for each in liveliest]
        shown = f", the liveliest {len(tiles)}" if len(tiles) < len(maps) else ""
        sections.append(Section(tap.title + shown, tiles))
    return grid(sections, _COLUMNS)


def deconv(
    model: nn.Module, x: Tensor, layer: str | None = None, guided: bool | None = None
) -> Figure:
    """Projections of the strongest activations, each beside its patch of the input."""
    image, net = stretched(_only_image(x)), Deconvnet(model, guided)
    sections = [
        _input_section(x, f"input, for {'guided' if net.is_guided(x) else 'deconvnet'} projections")
    ]
    for tap in Backbone(model).chosen(x, layer):
        tiles = []
        for at in _strongest(tap, (4 if layer else 1) * _COLUMNS // 2):
            projection = net.project(x, tap.name, at)
            crop = _visible(projection)
            tiles.append(Tile(around_grey(projection[crop], _CONTRAST), f"map {at[0]}"))
            tiles.append(Tile(image[crop], "its patch"))
        sections.append(Section(tap.title, tiles))
    return grid(sections, _COLUMNS)


def _only_image(x: Tensor) -> Array:
    if x.ndim != 4 or len(x) != 1:
        raise ValueError(f"A picture is of one input, (1, C, H, W), not {x.shape}.")
    return x.detach().float().numpy()[0]


def _input_section(x: Tensor, heading: str = "input") -> Section:
    return Section(heading, [Tile(stretched(_only_image(x)))])


def _strongest(tap: Tap, count: int) -> Iterator[tuple[int, int, int]]:
    """The peaks of the maps that peak highest, away from the false edge that padding makes."""
    maps = tap.output.detach().float().numpy()[0]
    top, left = ((side + 3) // 10 for side in maps.shape[1:])
    inner = maps[:, top : maps.shape[1] - top, left : maps.shape[2] - left]
    for channel in np.argsort(-inner.max((1, 2)), kind="stable")[:count].tolist():
        row, column = divmod(int(inner[channel].argmax()), inner.shape[2])
        yield channel, top + row, left + column


def _visible(projection: Array) -> tuple[slice, ...]:
    """A square around all that can be seen of a projection."""
    strength = np.abs(projection).max(0)
    places = np.nonzero(strength >= _VISIBLE * strength.max())
    side = max(np.ptp(each) for each in places) + 1
    starts = (
        max(0, min((each.min() + each.max() + 1 - side) // 2, size - side))
        for each, size in zip(places, strength.shape, strict=True)
    )
    return slice(None), *(slice(start, start + side) for start in starts)
