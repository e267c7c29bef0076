"""Small images side by side, under headings."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from pycnn import Tensor
from pycnn.backends.plan import ceil_div
from pycnn.data.preprocessing import Preprocessing
from pycnn.dtypes import Array

_WIDTH_INCHES = 11
_HEADING_INCHES, _LINE_INCHES, _GAP_INCHES = 0.35, 0.14, 0.08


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


def as_pixels(x: Tensor, preprocessing: Preprocessing) -> Array:
    """A run's inputs (N, C, H, W) in their own colours. Data with no fixed white is stretched."""
    mean, std = (np.reshape(each, (-1, 1, 1)) for each in (preprocessing.mean, preprocessing.std))
    images = x.numpy() * std + mean
    return np.stack([each if abs(each - 0.5).max() < 0.6 else stretched(each) for each in images])


def resized(planes: Array, height: int, width: int) -> Array:
    return np.stack([np.array(Image.fromarray(each).resize((width, height))) for each in planes])


def shortened(name: str, length: int = 24) -> str:
    text = "".join(letter if letter.isprintable() else " " for letter in name)
    return text if len(text) <= length else f"{text[: length - 12]}…{text[-11:]}"


def grid(sections: Sequence[Section], columns: int, tile_inches: float = 1.5) -> Figure:
    side = min(_WIDTH_INCHES / columns, tile_inches)
    lines = max(
        (tile.caption.count("\n") + 1 for each in sections for tile in each.tiles), default=0
    )
    pitch = side + lines * _LINE_INCHES + _GAP_INCHES
    rows = [ceil_div(len(section.tiles), columns) for section in sections]
    heights = [_HEADING_INCHES + count * pitch for count in rows]
    width, height = max(columns * side, 5), sum(heights) + 0.1
    figure, top = Figure(figsize=(width, height)), height
    for section, section_height in zip(sections, heights, strict=True):
        figure.text(0.05 * side / width, (top - 0.25) / height, section.heading, parse_math=False)
        for index, tile in enumerate(section.tiles):
            row, column = divmod(index, columns)
            bottom = top - _HEADING_INCHES - row * pitch - 0.92 * side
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
    axes.imshow(shown, cmap=tile.colours, vmin=0, vmax=1, interpolation="antialiased")
    axes.set_axis_off()
    axes.annotate(
        tile.caption,
        (0.5, 0),
        (0, -3),
        "axes fraction",
        "offset points",
        ha="center",
        va="top",
        size=8,
        parse_math=False,
    )
