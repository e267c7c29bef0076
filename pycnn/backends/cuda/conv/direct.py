"""Plans for kernels/cuda/conv/direct.cu."""

from collections.abc import Iterator
from math import gcd, prod
from typing import NamedTuple

from pycnn.backends.cuda.arch import SHARED_WITHOUT_OPT_IN
from pycnn.backends.cuda.conv import cost
from pycnn.backends.cuda.conv.candidate import Candidate, make_candidate
from pycnn.backends.cuda.conv.geometry import Box, ConvAxis, ConvGeometry
from pycnn.backends.cuda.conv.reduction_tree import ReductionTrees
from pycnn.backends.plan import ceil_div, power_of_two

_FILTER_WIDTH = 4
_BOX_PIXELS = 128
_WGRAD_THREADS = 256
# A row of taps is unrolled, and wgrad keeps its sums in registers.
_MAX_TAPS = 8


class DirectTile(NamedTuple):
    filters: int
    strip: int
    tap_rows: int
    tap_cols: int
    channels: int
    slices: int
    columns: int
    threads: int

    @property
    def filter_tile(self) -> tuple[int, int, int]:
        return self.tap_rows, self.tap_cols, self.channels


def candidates(geometry: ConvGeometry) -> Iterator[Candidate]:
    """One plan, with the largest filter tile whose halo fits in shared memory."""
    geometry = geometry.boxed(_box(geometry))
    tile = next(
        tile for tile in _tiles(geometry) if _shared(geometry, tile) <= SHARED_WITHOUT_OPT_IN
    )
    boxes, shared = geometry.pixels // _BOX_PIXELS, _shared(geometry, tile)
    channel_tiles = ceil_div(geometry.result_channels, tile.filters) * geometry.parts
    statistics = geometry.statistics(_BOX_PIXELS, tile.filters)
    constants = (*geometry.constants(), tile)
    if geometry.kind == "wgrad":
        window = (*(axis.taps for axis in geometry.axes), geometry.source_channels)
        tiles = channel_tiles * prod(map(ceil_div, window, tile.filter_tile))
        busy = _BOX_PIXELS * tile.filters * prod(tile.filter_tile) / 64
        resident = geometry.arch.resident_blocks(tile.threads, 128, shared)
        tile_bytes = tile.filters * tile.columns * geometry.sum_bytes
        work = cost.Work(tiles, boxes, resident, busy, busy + 4 * cost.LOAD_LATENCY, tile_bytes)
        splits = work.best_splits(geometry, two_pass=False)
        kernel, constants = "direct:conv_direct_wgrad", (*constants, splits.fan_in)
    else:
        kernel, tiles, splits = "direct:conv_direct", boxes * channel_tiles, ReductionTrees()
    args = (geometry.arguments(splits, statistics, range(geometry.pixels)),)
    launch = geometry.launch(kernel, constants, args, (tiles, splits.leaves), tile.threads, shared)
    yield make_candidate(
        geometry, f"direct {geometry.box}x{tile.filters}", [launch], splits, statistics
    )


def _box(geometry: ConvGeometry) -> Box:
    """A patch of one image, or several small images whole."""
    down, across = (power_of_two(axis.positions) for axis in geometry.axes)
    cols = min(across, 16)
    rows = min(down, _BOX_PIXELS // cols)
    return Box(_BOX_PIXELS // (rows * cols), rows, cols)


def _tiles(geometry: ConvGeometry) -> Iterator[DirectTile]:
    """With ever smaller filter tiles. One of a single element always fits."""
    rows, cols = (ceil_div(axis.taps, ceil_div(axis.taps, _MAX_TAPS)) for axis in geometry.axes)
    strip = min(geometry.box.cols, 4)
    filters = min(max(power_of_two(geometry.result_channels), 8), 8 * strip)
    vectors = filters // _FILTER_WIDTH
    for tap_rows, tap_cols in ((rows, cols), (1, cols), (1, 1)):
        for most in (8, 4, 2, 1):
            channels = ceil_div(geometry.source_channels, ceil_div(geometry.source_channels, most))
            filter_tile = tap_rows, tap_cols, channels
            if geometry.kind != "wgrad":
                yield DirectTile(
                    filters, strip, *filter_tile, 1, filters, vectors * _BOX_PIXELS // strip
                )
            elif slices := min(_WGRAD_THREADS // (vectors * tap_rows * channels), 16):
                columns = max(power_of_two(prod(filter_tile) + geometry.fused.bias), 8)
                yield DirectTile(filters, strip, *filter_tile, slices, columns, _WGRAD_THREADS)


def _reach(axis: ConvAxis, positions: int, taps: int) -> int:
    unit = gcd(axis.stride * (positions > 1), axis.dilation * (taps > 1)) or 1
    return ((positions - 1) * axis.stride + (taps - 1) * axis.dilation) // unit + 1


def _shared(geometry: ConvGeometry, tile: DirectTile) -> int:
    plane = (
        geometry.box.images * prod(map(_reach, geometry.axes, geometry.box[1:], tile.filter_tile))
        | 1
    )
    if geometry.kind == "wgrad":
        beside, staged = _BOX_PIXELS, tile.slices * tile.columns
    else:
        beside, staged = prod(tile.filter_tile), _BOX_PIXELS
    return max(
        (plane * tile.channels + beside * tile.filters) * geometry.sum_bytes,
        geometry.epilogue_bytes(staged * tile.filters, tile.filters, tile.threads),
    )
