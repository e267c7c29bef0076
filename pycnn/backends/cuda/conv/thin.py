"""Plans for kernels/cuda/conv/thin_dgrad.cu."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from pycnn.backends.cuda.conv import cost
from pycnn.backends.cuda.conv.candidate import Candidate, make_candidate
from pycnn.backends.cuda.conv.geometry import ConvGeometry
from pycnn.backends.cuda.conv.reduction_tree import ReductionTrees
from pycnn.backends.cuda.conv.tiles import Tile, adapted, arithmetics
from pycnn.backends.plan import ceil_div
from pycnn.problems import Axis

_MAX_CHANNELS = 4
# Rows hold taps, and columns the pixels of dy.
_TILES = (Tile(32, 256, 32, 1, 8, 1, 3), Tile(64, 256, 32, 1, 8, 1, 3))
# Of dx in a region, whose sums stay in registers.
_MAX_SIDE = 48


class Region(NamedTuple):
    rows: int
    cols: int
    reader_rows: int
    reader_cols: int


def candidates(geometry: ConvGeometry) -> Iterator[Candidate]:
    """For an input gradient of few channels, several taps and no activation."""
    shape = geometry.shape
    if geometry.kind != "dgrad" or geometry.fused.activation or shape.groups > 1:
        return
    if geometry.transposed or geometry.fused.dropout:
        return
    if shape.c > _MAX_CHANNELS or shape.window.taps == 1 or geometry.sum_bytes > 4:
        return
    for tile in _TILES:
        region = _region(geometry, tile.cols)
        fits = shape.window.cols.taps * shape.c <= tile.rows
        if region and fits and tile.rows < max(2 * shape.window.taps * shape.c, 64):
            tile = tile._replace(mma_products=arithmetics(geometry)[0])
            yield _candidate(geometry, adapted(tile, geometry, shape.k), region)


def _candidate(geometry: ConvGeometry, tile: Tile, region: Region) -> Candidate:
    shape, staged = geometry.shape, tile.rows * tile.cols * geometry.sum_bytes
    stage_bytes = (tile.rows + tile.cols) * tile.k * geometry.problem.dtype.itemsize
    shared, blocks = max(tile.stages * stage_bytes, staged), shape.n * _count(geometry, region)
    rounds = ceil_div(shape.window.rows.taps, tile.rows // (shape.window.cols.taps * shape.c))
    steps = ceil_div(shape.k, tile.k)
    busy = (4 * steps * stage_bytes + 3 * staged) / cost.SHARED_BYTES_PER_CYCLE
    resident = geometry.arch.resident_blocks(tile.threads, 3 * tile.rows + 32, shared)
    work = cost.Work(blocks, rounds, resident, busy, busy + steps * cost.LOAD_LATENCY, 0)
    launch = geometry.launch(
        "thin_dgrad:conv_thin_dgrad",
        (*geometry.constants(), tile, region),
        (geometry.arguments(ReductionTrees(), ReductionTrees(), range(geometry.pixels)),),
        (blocks,),
        tile.threads,
        shared,
    )
    cycles = work.cycles(ReductionTrees(), geometry)
    return make_candidate(
        geometry, f"thin {tile}", [launch], ReductionTrees(), ReductionTrees(), cycles
    )


def _count(geometry: ConvGeometry, region: Region) -> int:
    return prod(map(ceil_div, geometry.shape.window.image, region))


def _region(geometry: ConvGeometry, readers: int) -> Region | None:
    """The one of which an image needs fewest, and then the widest; if any has so few readers."""
    rows, cols = geometry.shape.window
    regions = (
        Region(_covered(rows, readers // across), _covered(cols, across), readers // across, across)
        for across in range(1, min(readers, cols.out) + 1)
    )
    possible = (region for region in regions if min(region) > 0)
    return min(possible, key=lambda region: (_count(geometry, region), -region.cols), default=None)


def _covered(axis: Axis, readers: int) -> int:
    """How many adjacent inputs, wherever they start, are read by at most so many outputs."""
    length = axis.size if readers >= axis.out else readers * axis.stride - axis.span + 1
    return min(length, axis.size, _MAX_SIDE)
