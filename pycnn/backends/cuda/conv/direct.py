"""Plans for kernels/cuda/conv/direct.cu."""

from collections.abc import Iterator
from math import gcd, prod
from typing import NamedTuple

from pycnn.backends.cuda.arch import SHARED_WITHOUT_OPT_IN
from pycnn.backends.cuda.conv import cost
from pycnn.backends.cuda.conv.fold import Forest
from pycnn.backends.cuda.conv.offer import Offer, offer
from pycnn.backends.cuda.conv.sweep import Box, Sweep, Walk, power_of_two
from pycnn.backends.plan import ceil_div

_FILTER_RUN = 4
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
    def brick(self) -> tuple[int, int, int]:
        return self.tap_rows, self.tap_cols, self.channels


def offers(sweep: Sweep) -> Iterator[Offer]:
    """One plan, with the largest brick whose halo fits in shared memory."""
    sweep = sweep.boxed(_box(sweep))
    tile = next(tile for tile in _tiles(sweep) if _shared(sweep, tile) <= SHARED_WITHOUT_OPT_IN)
    boxes, shared = sweep.pixels // _BOX_PIXELS, _shared(sweep, tile)
    filter_tiles = ceil_div(sweep.result_channels, tile.filters) * sweep.parts
    statistics = sweep.statistics(_BOX_PIXELS, tile.filters)
    constants = (*sweep.constants(), tile)
    if sweep.kind == "wgrad":
        window = (*(walk.taps for walk in sweep.walks), sweep.source_channels)
        tiles = filter_tiles * prod(map(ceil_div, window, tile.brick))
        busy = _BOX_PIXELS * tile.filters * prod(tile.brick) / 64
        resident = sweep.arch.resident_blocks(tile.threads, 128, shared)
        tile_bytes = tile.filters * tile.columns * sweep.sum_bytes
        work = cost.Work(tiles, boxes, resident, busy, busy + 4 * cost.LOAD_LATENCY, tile_bytes)
        splits = work.best_splits(sweep, apart=False)
        kernel, constants = "direct:conv_direct_wgrad", (*constants, splits.fan_in)
    else:
        kernel, tiles, splits = "direct:conv_direct", boxes * filter_tiles, Forest()
    args = (sweep.arguments(splits, statistics, range(sweep.pixels)),)
    launch = sweep.launch(kernel, constants, args, (tiles, splits.leaves), tile.threads, shared)
    yield offer(sweep, f"direct {sweep.box}x{tile.filters}", [launch], splits, statistics)


def _box(sweep: Sweep) -> Box:
    """A patch of one image, or several small images whole."""
    down, across = (power_of_two(walk.stops) for walk in sweep.walks)
    cols = min(across, 16)
    rows = min(down, _BOX_PIXELS // cols)
    return Box(_BOX_PIXELS // (rows * cols), rows, cols)


def _tiles(sweep: Sweep) -> Iterator[DirectTile]:
    """With ever smaller bricks. That of a single element fits whatever the stride and dilation."""
    rows, cols = (ceil_div(walk.taps, ceil_div(walk.taps, _MAX_TAPS)) for walk in sweep.walks)
    strip = min(sweep.box.cols, 4)
    filters = min(max(power_of_two(sweep.result_channels), 8), 8 * strip)
    runs = filters // _FILTER_RUN
    for tap_rows, tap_cols in ((rows, cols), (1, cols), (1, 1)):
        for most in (8, 4, 2, 1):
            channels = ceil_div(sweep.source_channels, ceil_div(sweep.source_channels, most))
            brick = tap_rows, tap_cols, channels
            if sweep.kind != "wgrad":
                yield DirectTile(filters, strip, *brick, 1, filters, runs * _BOX_PIXELS // strip)
            elif slices := min(_WGRAD_THREADS // (runs * tap_rows * channels), 16):
                columns = max(power_of_two(prod(brick) + sweep.fused.bias), 8)
                yield DirectTile(filters, strip, *brick, slices, columns, _WGRAD_THREADS)


def _reach(walk: Walk, stops: int, taps: int) -> int:
    unit = gcd(walk.stride * (stops > 1), walk.dilation * (taps > 1)) or 1
    return ((stops - 1) * walk.stride + (taps - 1) * walk.dilation) // unit + 1


def _shared(sweep: Sweep, tile: DirectTile) -> int:
    plane = sweep.box.images * prod(map(_reach, sweep.walks, sweep.box[1:], tile.brick)) | 1
    if sweep.kind == "wgrad":
        beside, staged = _BOX_PIXELS, tile.slices * tile.columns
    else:
        beside, staged = prod(tile.brick), _BOX_PIXELS
    return max(
        (plane * tile.channels + beside * tile.filters) * sweep.sum_bytes,
        sweep.epilogue_bytes(staged * tile.filters, tile.filters, tile.threads),
    )
