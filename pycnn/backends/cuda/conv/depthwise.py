"""Plans for kernels/cuda/conv/depthwise.cu."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from pycnn.backends.cuda.conv import cost
from pycnn.backends.cuda.conv.candidate import Candidate, make_candidate
from pycnn.backends.cuda.conv.geometry import Box, ConvGeometry
from pycnn.backends.cuda.conv.reduction_tree import ReductionTrees
from pycnn.backends.plan import ceil_div, power_of_two

_STRIP = 4
_THREADS = 256
# Eight vectors of channels are a cache line, if they are whole.
_VECTORS = 8
# A thread keeps a row of taps, and the pixels under it, in registers.
_MAX_TAPS, _MAX_SPAN = 7, 24


class DepthwiseTile(NamedTuple):
    pixels: int
    channels: int
    vector_width: int
    slices: int
    columns: int
    threads: int


def candidates(geometry: ConvGeometry) -> Iterator[Candidate]:
    """One plan if each filter has a channel to itself and is small, else none."""
    shape, across = geometry.shape, geometry.axes[1]
    span = (_STRIP - 1) * across.stride + (across.taps - 1) * across.dilation + 1
    if not 1 < shape.groups == shape.c == shape.k:
        return
    if max(shape.window.kernel) > _MAX_TAPS or span > _MAX_SPAN:
        return
    geometry = replace(geometry, shape=shape._replace(groups=1))
    yield _wgrad(geometry) if geometry.kind == "wgrad" else _image(geometry)


def _image(geometry: ConvGeometry) -> Candidate:
    geometry = geometry.boxed(geometry.box._replace(cols=_STRIP))
    vector_width = geometry.vector_width(geometry.shape.c)
    channels = _channels(geometry, vector_width)
    pixels = _THREADS * vector_width // channels * _STRIP
    tile = DepthwiseTile(pixels, channels, vector_width, 1, channels, _THREADS)
    tiles = (
        ceil_div(geometry.pixels, pixels) * ceil_div(geometry.shape.c, channels) * geometry.parts
    )
    statistics = geometry.statistics(pixels, channels)
    shared = geometry.epilogue_bytes(
        (pixels + geometry.shape.window.taps) * channels, channels, _THREADS
    )
    args = (geometry.arguments(ReductionTrees(), statistics, range(geometry.pixels)),)
    constants = (*geometry.constants(), tile)
    launch = geometry.launch(
        "depthwise:conv_depthwise", constants, args, (tiles,), _THREADS, shared
    )
    return make_candidate(
        geometry, f"depthwise {pixels}x{channels}", [launch], ReductionTrees(), statistics
    )


def _wgrad(geometry: ConvGeometry) -> Candidate:
    geometry = geometry.boxed(Box(cols=_STRIP))
    window = geometry.shape.window
    # At most 4 wide, as there is a sum for each tap as well.
    vector_width = min(geometry.vector_width(geometry.shape.c), 4)
    channels = _channels(geometry, vector_width)
    slices = _THREADS * vector_width // (channels * window.rows.taps)
    columns = max(power_of_two(window.taps + 1), 8)  # with one for the bias
    tile = DepthwiseTile(_STRIP, channels, vector_width, slices, columns, _THREADS)
    tile_bytes = channels * columns * geometry.sum_bytes
    tiles, steps = ceil_div(geometry.shape.c, channels), ceil_div(geometry.pixels, _STRIP * slices)
    resident = geometry.arch.resident_blocks(_THREADS, 128, slices * tile_bytes)
    busy = 2 * _STRIP * (window.cols.taps * vector_width + 20)
    work = cost.Work(tiles, steps, resident, busy, busy + cost.LOAD_LATENCY, tile_bytes)
    splits = work.best_splits(geometry, two_pass=False)
    launch = geometry.launch(
        "depthwise:conv_depthwise_wgrad",
        (*geometry.constants(), tile, splits.fan_in),
        (geometry.arguments(splits, ReductionTrees(), range(geometry.pixels)),),
        (tiles, splits.leaves),
        _THREADS,
        slices * tile_bytes,
    )
    return make_candidate(geometry, f"depthwise {channels}", [launch], splits, ReductionTrees())


def _channels(geometry: ConvGeometry, vector_width: int) -> int:
    """A block's channels: at least 32, so that short vectors still fill sectors."""
    channels = max(_VECTORS * vector_width, 32)
    return 32 if -geometry.shape.c % channels >= 32 else channels
