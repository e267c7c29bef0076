"""Small images side by side, under headings."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pycnn.backends.plan import ceil_div
from pycnn.dtypes import Array

_WIDTH_INCHES = 11
_HEADING_INCHES, _CAPTION_INCHES = 0.35, 0.22


class Tile(NamedTuple):
    """(C, H, W) values from 0 to 1. Three channels are RGB; any others are averaged."""

    pixels: Array
    caption: str = ""
    colours: str = "gray"


class Section(NamedTuple):
    heading: str
    tiles: Sequence[Tile]


def around_grey(values: Array, percentile: float = 100) -> Array:
    """Signed values with zero as mid-grey. Those beyond a percentile of magnitude saturate."""
    return 0.5 + 0.5 * values / (np.percentile(np.abs(values), percentile) or 1)


def stretched(values: Array) -> Array:
    return (values - values.min()) / (np.ptp(values) or 1)


def grid(sections: Sequence[Section], columns: int) -> Figure:
    side = min(_WIDTH_INCHES / columns, 1.5)
    rows = [ceil_div(len(section.tiles), columns) for section in sections]
    heights = [_HEADING_INCHES + count * (side + _CAPTION_INCHES) for count in rows]
    width, height = max(columns * side, 5), sum(heights) + 0.1
    figure, top = Figure(figsize=(width, height)), height
    for section, section_height in zip(sections, heights, strict=True):
        figure.text(0.05 * side / width, (top - 0.25) / height, section.heading, parse_math=False)
        for index, tile in enumerate(section.tiles):
            row, column = divmod(index, columns)
            bottom = top - _HEADING_INCHES - row * (side + _CAPTION_INCHES) - 0.92 * side
            box = (
                (column + 0.04) * side / width,
                bottom / height,
                0.92 * side / width,
                0.92 * side / height,
            )
            _draw(figure.add_axes(box), tile)
        top -= section_height
    return figure


def _draw(axes: Axes, tile: Tile) -> None:
    pixels = np.clip(tile.pixels, 0, 1)
    shown = pixels.transpose(1, 2, 0) if len(pixels) == 3 else pixels.mean(0)
    axes.imshow(shown, cmap=tile.colours, vmin=0, vmax=1, interpolation="nearest")
    axes.set_axis_off()
    axes.text(0.5, -0.03, tile.caption, transform=axes.transAxes, ha="center", va="top", size=8)
