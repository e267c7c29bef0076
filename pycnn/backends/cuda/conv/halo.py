"""Plans for kernels/cuda/conv/halo.cu."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from heapq import nsmallest
from itertools import product
from math import gcd, prod
from operator import itemgetter
from typing import NamedTuple

from pycnn.backends.cuda.arch import WARP
from pycnn.backends.cuda.conv import cost
from pycnn.backends.cuda.conv.candidate import Candidate, make_candidate
from pycnn.backends.cuda.conv.geometry import Box, ConvGeometry
from pycnn.backends.cuda.conv.reduction_tree import ReductionTrees
from pycnn.backends.cuda.conv.tiles import EPILOGUE_REGISTERS, Tile
from pycnn.backends.plan import ceil_div, power_of_two, round_up
from pycnn.dtypes import HALVES

# Beyond this, a block has room for the weights of too few filters.
_MAX_CHANNELS = 64
_MAX_FILTERS = 64  # of a tile
_BOX_PIXELS, _WARPS = (64, 128, 256), (4, 8)
# Of the many tiles, only the likeliest are written out.
_PLANS = 8
_MAX_SUMS = 96  # of a thread
_SPARE_REGISTERS = 16
# As in the kernels: the elements of a chunk, and a thread's registers for chunks on their way.
_CHUNK, _BOX_COLS = 8, 8
_HALO_BUDGET, _OTHER_BUDGET = 72, 32
_MAX_UNROLLED = 20  # steps of 16 terms


class View(NamedTuple):
    """An operand in shared memory; mirrors planes.cuh."""

    rows: int
    row_cells: int
    chunks: int
    channels: int  # of a pixel in global memory
    pooled: bool
    budget: int  # of registers

    @property
    def cells(self) -> int:
        return self.rows * self.row_cells

    @property
    def nbytes(self) -> int:
        skew = self.chunks % 8 if self.chunks % 2 else 8 // gcd(self.chunks, 8)
        return 16 * round_up(self.chunks * (self.cells + (skew - self.cells) % 8), 8)

    @property
    def vectors(self) -> int:
        return _CHUNK // gcd(self.channels, _CHUNK)


class Copy(NamedTuple):
    """What it takes a block to fill a view."""

    instructions: float  # of each warp
    registers: int
    round_trips: int
    wavefronts: float  # through L1 and shared memory


@dataclass(frozen=True)
class HaloTiling:
    """A pass cut into boxes. In forward and dgrad, the tile's K is the whole padded window."""

    geometry: ConvGeometry  # with its box
    tile: Tile
    strips: bool

    @cached_property
    def views(self) -> tuple[View, View]:
        """The halo, and the weights or dy."""
        geometry, tile, shape = self.geometry, self.tile, self.geometry.shape
        halo = _halo(geometry, self.strips)
        if geometry.kind == "forward":
            other = tile.cols, 1, tile.k // _CHUNK, shape.c, False
        elif geometry.kind == "dgrad":
            other = tile.k, 1, tile.cols // _CHUNK, shape.c, False
        else:
            other = (
                tile.k // _BOX_COLS,
                _BOX_COLS,
                tile.rows // _CHUNK,
                shape.k,
                geometry.fused.pool,
            )
        return halo, View(*other, _OTHER_BUDGET)

    def copy(self, view: View) -> Copy:
        rounds = ceil_div(view.rows, self.tile.threads // (view.row_cells * view.chunks))
        loads = view.vectors * (1 + view.pooled)
        wavefronts = view.cells * view.chunks / WARP * (4 + max(4, 2 * loads))
        if self.geometry.arch.capability >= 80 and loads == 1:
            return Copy(12 * rounds, 0, 1, wavefronts)
        each = max(4, view.vectors) + view.pooled * (view.vectors + 2)
        batches = ceil_div(rounds, view.budget // each)
        instructions = rounds * (12 + 3 * loads + 14 * view.pooled)
        return Copy(instructions, ceil_div(rounds, batches) * each, batches, wavefronts)

    @property
    def staged_cols(self) -> int:
        return power_of_two(self.tile.cols)

    @cached_property
    def shared(self) -> int:
        tile, (halo, other) = self.tile, self.views
        operands = halo.nbytes + 16 * round_up(halo.cells, 8) + other.nbytes
        staged = tile.rows * self.staged_cols * tile.slices
        ending = self.geometry.epilogue_bytes(staged, tile.cols, tile.threads)
        return max(2 * operands, ending) if self.geometry.kind == "wgrad" else operands + ending

    @cached_property
    def registers(self) -> int:
        """An estimate. The next box's chunks are held while wgrad multiplies, or others store."""
        rows, cols, k = self.tile.warp_shape
        tally = 3 * _CHUNK * self.geometry.fused.statistics
        multiplying = rows * cols // WARP + (rows + cols) // 2 + tally
        halo, other = (self.copy(view).registers for view in self.views)
        spare = _SPARE_REGISTERS + 3 * (self.views[0].vectors - 1)
        spare += 24 * any(view.pooled for view in self.views)  # to place each round's window
        if self.geometry.kind == "wgrad":
            addresses = cols // 16 + 8  # of the fragments, and of the box
            return multiplying + halo + other + addresses + spare
        storing = EPILOGUE_REGISTERS * (1 + self.geometry.fused.statistics)
        addresses = min(k // 16, _MAX_UNROLLED) * (self.tile.slices > 1)  # one for each step
        return max(multiplying + 24, halo + max(storing, other)) + addresses + spare

    @property
    def fits(self) -> bool:
        threads = self.tile.threads
        copiable = all(view.row_cells * view.chunks <= threads for view in self.views)
        return copiable and self.geometry.arch.admits(threads, self.registers, self.shared)

    @property
    def resident(self) -> int:
        return self.geometry.arch.resident_blocks(self.tile.threads, self.registers, self.shared)

    @property
    def boxes(self) -> int:
        return self.geometry.pixels // prod(self.geometry.box)

    @property
    def tiles(self) -> int:
        """Of dw, or of the columns of y or dx."""
        geometry, tile = self.geometry, self.tile
        if geometry.kind == "wgrad":
            columns = _depth(geometry, self.strips) + geometry.fused.bias
            return ceil_div(geometry.shape.k, tile.rows) * ceil_div(columns, tile.cols)
        return ceil_div(geometry.result_channels, tile.cols)

    @property
    def box_takers(self) -> int:
        """In forward and dgrad, the blocks that share the boxes out for one tile of columns."""
        room = max(self.resident * self.geometry.arch.sms // self.tiles, 1)
        return self.boxes and ceil_div(self.boxes, ceil_div(self.boxes, room))

    def work(self) -> cost.Work:
        """A step is a box."""
        geometry, tile = self.geometry, self.tile
        wgrad, warps = geometry.kind == "wgrad", tile.threads // WARP
        rows, cols, k = tile.warp_shape
        copies = [self.copy(view) for view in self.views[: 1 + wgrad]]
        staged = 0 if wgrad else tile.rows * tile.cols * tile.slices
        storing = 6 + cost.TALLY_INSTRUCTIONS * geometry.fused.statistics
        reads = (rows + cols) * k / 256  # by ldmatrix, in four wavefronts each
        # Of one warp: its arithmetic, those reads, its share of the epilogue, indices and copies.
        instructions = rows * cols * k / 2048 + 2 * reads + staged / tile.threads * storing + 80
        instructions += sum(copy.instructions for copy in copies)
        busy = max(
            tile.rows * tile.cols * tile.k / geometry.arch.rates.mma,
            warps * instructions / cost.WARPS_ISSUED_PER_CYCLE,
            4 * warps * reads + staged / 12 + sum(copy.wavefronts for copy in copies),
            sum(view.nbytes for view in self.views[: 1 + wgrad]) / cost.L2_BYTES_PER_CYCLE,
        )
        waiting = cost.LOAD_LATENCY * (max(copy.round_trips for copy in copies) - 0.5)
        latency = busy + cost.ISSUE_INTERVAL * instructions + waiting
        if wgrad:
            tile_bytes = 4 * tile.rows * self.staged_cols
            return cost.Work(
                self.tiles, self.boxes, self.resident, busy, latency, tile_bytes, step_mma_terms=k
            )
        blocks = self.box_takers * self.tiles
        steps = ceil_div(self.boxes, self.box_takers or 1)
        return cost.Work(blocks, steps, self.resident, busy, latency, self.views[1].nbytes)


def candidates(geometry: ConvGeometry) -> Iterator[Candidate]:
    """For 16-bit layers of few channels, several taps and one group."""
    problem = geometry.problem
    if problem.dtype not in HALVES or problem.precision not in geometry.arch.tensor_core_types:
        return
    if geometry.parts > 1 or geometry.shape.window.taps == 1:
        return
    if geometry.source_channels > _MAX_CHANNELS:
        return
    rated = []
    for tiling in _tilings(geometry):
        if tiling.fits:
            work = tiling.work()
            ways = work.likely_splits(geometry) if geometry.kind == "wgrad" else [ReductionTrees()]
            rated += [(work.cycles(splits, geometry), tiling, splits) for splits in ways]
    for cycles, tiling, splits in nsmallest(_PLANS, rated, key=itemgetter(0)):
        yield _candidate(tiling, splits, cycles)


def _candidate(tiling: HaloTiling, splits: ReductionTrees, cycles: float) -> Candidate:
    geometry, tile = tiling.geometry, tiling.tile._replace(resident=tiling.resident)
    statistics = geometry.statistics(tile.rows, tile.cols, tiling.box_takers)
    constants = (*geometry.constants(splits.nbytes), tile, tiling.strips)
    if geometry.kind == "wgrad":
        kernel, grid = "conv_halo_wgrad", (tiling.tiles, splits.leaves)
        constants += tiling.staged_cols, splits.fan_in
        terms = tiling.work().mma_terms(splits)
    else:
        kernel, grid, terms = "conv_halo", (tiling.box_takers, tiling.tiles), tile.warp_shape[2]
    args = (geometry.arguments(splits, statistics, range(geometry.pixels)),)
    launch = geometry.launch(
        f"halo:{kernel}", constants, args, grid, tile.threads, tiling.shared, mma_terms=terms
    )
    name = f"halo {tile} of {tile.warp_shape[0]}x{tile.warp_shape[1]}"
    return make_candidate(geometry, name, [launch], splits, statistics, cycles)


def _halo(geometry: ConvGeometry, strips: bool) -> View:
    (rows, cols), box, channels = geometry.axes, geometry.box, geometry.source_channels
    return View(
        box.images * ((box.rows - 1) * rows.stride + (rows.taps - 1) * rows.dilation + 1),
        box.cols + (0 if strips else (cols.taps - 1) * cols.dilation),
        ceil_div(channels * (cols.taps if strips else 1), _CHUNK),
        channels,
        geometry.kind == "dgrad" and geometry.fused.pool,
        _HALO_BUDGET,
    )


def _depth(geometry: ConvGeometry, strips: bool) -> int:
    """The window's elements, with those that fill up its chunks."""
    rows, cols = geometry.axes
    return rows.taps * (1 if strips else cols.taps) * _halo(geometry, strips).chunks * _CHUNK


def _box(geometry: ConvGeometry, pixels: int) -> Box:
    """The one that takes the least multiplying and copying."""

    def rows_touched(box: Box) -> int:
        boxed = geometry.boxed(box)
        return boxed.pixels // pixels * (_halo(boxed, True).rows + 2 * box.images * box.rows)

    lines = pixels // _BOX_COLS
    heights = (2**i for i in range(1, lines.bit_length()))
    return min((Box(lines // rows, rows, _BOX_COLS) for rows in heights), key=rows_touched)


def _tilings(geometry: ConvGeometry) -> Iterator[HaloTiling]:
    cols = geometry.axes[1]
    # A strip is contiguous only in a plain image, under adjacent taps.
    can_strip = cols.dilation == 1 and not _halo(geometry, True).pooled
    strips = can_strip and (cols.stride > 1 or _depth(geometry, True) < _depth(geometry, False))
    if cols.stride > 1 and not strips:
        return
    depth = _depth(geometry, strips)
    widest = min(max(power_of_two(geometry.result_channels), 16), _MAX_FILTERS)
    for pixels in _BOX_PIXELS:
        boxed = geometry.boxed(_box(geometry, pixels))
        for channels, warps in product(sorted({widest, max(widest // 2, 16)}), _WARPS):
            if geometry.kind == "wgrad":
                tiles = _wgrad_tiles(channels, depth + geometry.fused.bias, pixels, warps)
            else:
                tiles = _image_tiles(pixels, channels, depth, warps)
            yield from (HaloTiling(boxed, tile, strips) for tile in tiles)


def _image_tiles(pixels: int, channels: int, depth: int, warps: int) -> Iterator[Tile]:
    """With warps of 32 pixels if there are enough; and for a deep window, slicing it instead."""
    down = min(warps, pixels // 32)
    across = min(warps // down, max(channels // 32, 1))
    slices = warps // (down * across)
    if pixels * channels > _MAX_SUMS * WARP * down * across:
        return
    if slices == 1 or depth >= 64 * slices:
        yield Tile(pixels, channels, round_up(depth, 16 * slices), down, across, slices, 1)
    elif pixels >= 16 * warps:
        yield Tile(pixels, channels, round_up(depth, 16), warps, 1, 1, 1)


def _wgrad_tiles(filters: int, columns: int, pixels: int, warps: int) -> Iterator[Tile]:
    """For the fewest tiles whose sums fit in registers, and twice as many, the best arrangement."""

    def arrangements(count: int) -> Iterator[Tile]:
        for down, across in product((1, 2), (1, 2, 4, 8)):
            cols = round_up(ceil_div(columns, count), 16 * across)
            tile = Tile(filters, cols, pixels, down, across, warps // (down * across), 2)
            fills_fragments = 0 < tile.slices <= pixels // 16 and filters >= 16 * down
            if fills_fragments and prod(tile.warp_shape[:2]) <= _MAX_SUMS * WARP:
                yield tile

    def effort(tile: Tile) -> float:
        """Of a warp: to multiply, to read its fragments, and to stage its sums."""
        rows, cols, k = tile.warp_shape
        return rows * cols * k / 5 + 4 * (rows + cols) * k + 2 * rows * cols

    fewest = ceil_div(filters * round_up(columns, 16), _MAX_SUMS * WARP * warps)
    best = (min(arrangements(count), key=effort, default=None) for count in (fewest, 2 * fewest))
    yield from dict.fromkeys(filter(None, best))
