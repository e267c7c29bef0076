"""How a convolution is cut into panels of filters and bands of pixels, and shared among threads."""

from typing import NamedTuple, Self

from pycnn.backends.cpu.target import Target
from pycnn.backends.plan import ceil_div, round_up
from pycnn.problems import Window


class Panels(NamedTuple):
    groups: int
    filters: int
    channels: int
    width: int
    group_lanes: int = 0  # the filters of each of the groups that share a panel

    @classmethod
    def of(cls, target: Target, groups: int, filters: int, channels: int) -> Self:
        """Panels of equal width, as few as the registers allow."""
        vectors = ceil_div(filters, target.lanes)
        width = ceil_div(vectors, ceil_div(vectors, target.panel_vectors)) * target.lanes
        return cls(groups, filters, channels, width)

    @property
    def number(self) -> int:
        return self.groups * ceil_div(self.filters, self.width)

    def tap_size(self, depth: int = 1) -> int:
        """The packed weights of one tap, with that many channels in a lane."""
        return self.number * round_up(self.channels, depth) * self.width


class Division(NamedTuple):
    images: int
    rows: int
    filter_splits: int


class Grid(NamedTuple):
    """Threads as a grid, which splits the pixels one way and the filters the other."""

    pixel_splits: int
    filter_splits: int

    @property
    def threads(self) -> int:
        return self.pixel_splits * self.filter_splits


def best_grid(
    threads: int, units: int, panels: int, panel_overhead: float, unit_overhead: float
) -> Grid:
    """The grid whose busiest thread is done first, taking one unit with one panel as the time.

    A thread also pays once for each of its panels (to fetch weights or to sum a partial gradient)
    and once for each of its units (to stage it).
    """

    def time(grid: Grid) -> float:
        my_units, my_panels = (
            ceil_div(units, grid.pixel_splits),
            ceil_div(panels, grid.filter_splits),
        )
        return my_units * my_panels + my_panels * panel_overhead + my_units * unit_overhead

    filter_splits = range(1, min(threads, panels) + 1)
    return min((Grid(min(units, threads // count), count) for count in filter_splits), key=time)


def divide(
    threads: int,
    images: int,
    window: Window,
    panels: int,
    pixels: int,
    *,
    multiple: int = 1,
    panel_pixels: float = 8,
    staging: float = 0.1,
) -> tuple[Division, Grid]:
    """Bands of about `pixels` outputs, whose rows are a `multiple`, and a grid to share them.

    A panel costs a thread as much as `panel_pixels` outputs do, and staging a band costs that
    share of one panel's work on it.
    """
    height, width = window.out
    lines = ceil_div(height, multiple)
    grid = best_grid(threads, images * lines, panels, panel_pixels / (width * multiple), staging)
    wanted = max(1, pixels // (width * multiple))
    bands = ceil_div(lines, wanted)
    if images < 4 * grid.pixel_splits:  # too few to even out, so each image is shared exactly
        bands = round_up(bands, grid.pixel_splits)
    rows = min(height, ceil_div(lines, bands) * multiple)
    together = 1
    if rows == height:
        mine = ceil_div(images, grid.pixel_splits)
        together = ceil_div(mine, ceil_div(mine, max(1, wanted // lines)))
    splits = min(grid.pixel_splits, images * ceil_div(height, rows))
    return Division(together, rows, grid.filter_splits), grid._replace(pixel_splits=splits)
