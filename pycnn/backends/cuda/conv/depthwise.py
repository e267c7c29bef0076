"""Plans for kernels/cuda/conv/depthwise.cu."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from pycnn.backends.cuda.conv import cost
from pycnn.backends.cuda.conv.fold import Forest
from pycnn.backends.cuda.conv.offer import Offer, offer
from pycnn.backends.cuda.conv.sweep import Box, Sweep
from pycnn.backends.plan import ceil_div

_STRIP = 4
_THREADS = 256
# Eight runs of channels are a cache line, if they are whole.
_RUNS = 8
# A thread keeps a row of taps, and the pixels under it, in registers.
_MAX_TAPS, _MAX_SPAN = 7, 24


class DepthwiseTile(NamedTuple):
    pixels: int
    channels: int
    run: int
    slices: int
    columns: int
    threads: int


def offers(sweep: Sweep) -> Iterator[Offer]:
    """One plan if each filter has a channel to itself and is small, else none."""
    shape, across = sweep.shape, sweep.walks[1]
    span = (_STRIP - 1) * across.stride + (across.taps - 1) * across.dilation + 1
    if not 1 < shape.groups == shape.c == shape.k:
        return
    if max(shape.window.kernel) > _MAX_TAPS or span > _MAX_SPAN:
        return
    sweep = replace(sweep, shape=shape._replace(groups=1))
    yield _wgrad(sweep) if sweep.kind == "wgrad" else _image(sweep)


def _image(sweep: Sweep) -> Offer:
    sweep = sweep.boxed(sweep.box._replace(cols=_STRIP))
    run = sweep.run(sweep.shape.c)
    channels = _channels(sweep, run)
    pixels = _THREADS * run // channels * _STRIP
    tile = DepthwiseTile(pixels, channels, run, 1, channels, _THREADS)
    tiles = ceil_div(sweep.pixels, pixels) * ceil_div(sweep.shape.c, channels) * sweep.parts
    statistics = sweep.statistics(pixels, channels)
    shared = sweep.epilogue_bytes((pixels + sweep.shape.window.taps) * channels, channels, _THREADS)
    args = (sweep.arguments(Forest(), statistics, range(sweep.pixels)),)
    constants = (*sweep.constants(), tile)
    launch = sweep.launch("depthwise:conv_depthwise", constants, args, (tiles,), _THREADS, shared)
    return offer(sweep, f"depthwise {pixels}x{channels}", [launch], Forest(), statistics)


def _wgrad(sweep: Sweep) -> Offer:
    sweep = sweep.boxed(Box(cols=_STRIP))
    window = sweep.shape.window
    run = min(sweep.run(sweep.shape.c), 4)  # for there is a sum for each tap as well
    channels = _channels(sweep, run)
    slices = _THREADS * run // (channels * window.rows.taps)
    columns = max(1 << window.taps.bit_length(), 8)  # with one for the bias
    tile = DepthwiseTile(_STRIP, channels, run, slices, columns, _THREADS)
    tile_bytes = channels * columns * sweep.sum_bytes
    tiles, steps = ceil_div(sweep.shape.c, channels), ceil_div(sweep.pixels, _STRIP * slices)
    resident = sweep.arch.resident_blocks(_THREADS, 128, slices * tile_bytes)
    busy = 2 * _STRIP * (window.cols.taps * run + 20)
    work = cost.Work(tiles, steps, resident, busy, busy + cost.LOAD_LATENCY, tile_bytes)
    splits = work.best_splits(sweep, apart=False)
    launch = sweep.launch(
        "depthwise:conv_depthwise_wgrad",
        (*sweep.constants(), tile, splits.fan_in),
        (sweep.arguments(splits, Forest(), range(sweep.pixels)),),
        (tiles, splits.leaves),
        _THREADS,
        slices * tile_bytes,
    )
    return offer(sweep, f"depthwise {channels}", [launch], splits, Forest())


def _channels(sweep: Sweep, run: int) -> int:
    """A block's channels: at least 32, so that short runs still fill sectors."""
    channels = max(_RUNS * run, 32)
    return 32 if -sweep.shape.c % channels >= 32 else channels
