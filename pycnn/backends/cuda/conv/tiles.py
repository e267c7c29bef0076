"""The tiles of the implicit GEMM: which suit a pass, what they need and what a step costs."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from pycnn.backends.cuda.arch import REGISTERS_PER_SM, WARP
from pycnn.backends.cuda.conv import cost
from pycnn.backends.cuda.conv.sweep import Sweep, power_of_two
from pycnn.backends.plan import ceil_div
from pycnn.dtypes import HALVES


class Tile(NamedTuple):
    rows: int
    cols: int
    depth: int
    warps_down: int
    warps_across: int
    slices: int
    stages: int
    tensor_cores: bool = True
    resident: int = 1

    @property
    def threads(self) -> int:
        return self.warps_down * self.warps_across * self.slices * WARP

    @property
    def warp_shape(self) -> tuple[int, int, int]:
        return (
            self.rows // self.warps_down,
            self.cols // self.warps_across,
            self.depth // self.slices,
        )

    def __str__(self) -> str:
        unit = "mma" if self.tensor_cores else "fma"
        return f"{unit} {self.rows}x{self.cols}x{self.depth} {self.threads // WARP} warps"


# Depths are for 16-bit operands on tensor cores. The epilogue needs a thread for each column.
TILES = (
    # Large layers. Warps of 64 x 64 are the smallest that shared memory can keep fed.
    Tile(256, 128, 32, 4, 2, 1, 4),
    Tile(128, 128, 32, 2, 2, 1, 4),
    Tile(256, 64, 32, 4, 1, 1, 4),
    # Middling layers, and large ones by FMA or through registers.
    Tile(128, 128, 32, 4, 2, 1, 4),
    Tile(64, 256, 32, 1, 8, 1, 4),
    Tile(128, 64, 64, 4, 2, 1, 3),
    Tile(64, 128, 64, 2, 4, 1, 3),
    Tile(64, 64, 64, 2, 2, 2, 4),
    # Few filters or channels under many pixels.
    Tile(128, 64, 32, 2, 2, 1, 4),
    Tile(128, 32, 32, 4, 1, 1, 4),
    Tile(128, 16, 32, 4, 1, 1, 4),
    Tile(32, 128, 64, 1, 4, 2, 3),
    # Small layers, which wait for memory: many blocks, and few deep steps that the warps slice.
    Tile(64, 32, 128, 2, 1, 4, 3),
    Tile(32, 64, 128, 1, 2, 4, 3),
    Tile(32, 32, 128, 2, 1, 4, 4),
    Tile(64, 16, 128, 4, 1, 2, 4),
    Tile(16, 32, 256, 1, 1, 8, 3),
)

_MIN_EXTENT = 32
_MAX_REGISTERS, _EPILOGUE_REGISTERS, _SPARE_REGISTERS = 255, 40, 24
# Longer unrolled steps take long to compile and gain nothing.
_MAX_FMAS_PER_STEP = 1024
# Multiply-adds per cycle of an SM, for 16-bit operands on tensor cores and for float32 without.
_MMA_RATE, _TURING_MMA_RATE, _FMA_RATE = 1280, 512, 128


class Feed(NamedTuple):
    """How a tile of one operand reaches shared memory."""

    chunks: float  # of 16 bytes, for each thread and step
    runs: int  # separate loads in a chunk
    pooled: bool
    rereads: int  # how often a block reads each element, all but once from L1
    asynchronous: bool
    decoding: int  # instructions that find a chunk's line afresh in each step

    @property
    def instructions(self) -> float:
        return self.chunks * (self.runs * (10 + 20 * self.pooled) + self.decoding)

    @property
    def held(self) -> float:
        """Registers for the chunks on their way."""
        each = max(4, self.runs) + self.pooled * (self.runs + 2)
        return 0 if self.asynchronous else max(self.chunks, 1) * each

    @property
    def places(self) -> float:
        """Registers for their lines and spots."""
        return 3 * (max(self.chunks, 1) + self.runs - 1)


@dataclass(frozen=True)
class Tiling:
    """A pass cut into tiles. `unrolled` says that im2col has written its patches out."""

    sweep: Sweep
    tile: Tile
    unrolled: bool

    def counts(self, pixels: int) -> tuple[int, int]:
        """The tiles that cover so many pixels, and the steps of each."""
        rows, cols, depth = map(ceil_div, extents(self.sweep, pixels), self.tile)
        return rows * cols * self.sweep.parts, depth

    @cached_property
    def feeds(self) -> tuple[Feed, Feed]:
        sweep, tile = self.sweep, self.tile
        shape, pack = sweep.shape, 16 // sweep.problem.dtype.itemsize

        def feed(
            extent: int, channels: int, pooled: bool = False, rereads: int = 1, decoding: int = 0
        ) -> Feed:
            runs = pack // sweep.run(channels)
            asynchronous = sweep.arch.capability >= 80 and runs == 1 and not pooled
            chunks = extent * tile.depth / pack / tile.threads
            return Feed(chunks, runs, pooled, rereads, asynchronous, decoding)

        def patches(extent: int) -> Feed:
            if self.unrolled:
                return feed(extent, pack)
            pooled = sweep.kind == "dgrad" and sweep.fused.pool
            decoding = 20 * (sweep.kind == "wgrad" and not shape.pointwise)
            return feed(extent, sweep.source_channels, pooled, sweep.walks[1].taps, decoding)

        if sweep.kind == "wgrad":
            pooled = sweep.fused.pool
            return feed(tile.rows, shape.group_k, pooled, 4 if pooled else 1), patches(tile.cols)
        line = sweep.window if sweep.kind == "forward" else shape.group_c
        return patches(tile.rows), feed(tile.cols, line)

    @property
    def stage_bytes(self) -> int:
        tile = self.tile
        return (tile.rows + tile.cols) * tile.depth * self.sweep.problem.dtype.itemsize

    @property
    def shared(self) -> int:
        tile = self.tile
        staged = tile.rows * tile.cols * tile.slices
        ending = self.sweep.epilogue_bytes(staged, tile.cols, tile.threads)
        return max(tile.stages * self.stage_bytes, ending)

    @property
    def registers(self) -> int:
        """An estimate: the sums, two slabs, the loaders, and some for indices."""
        rows, cols, _ = self.tile.warp_shape
        slab = (rows + cols) // 4 if self.tile.tensor_cores else rows // 2 + cols // 4
        words = (rows * cols // WARP + 2 * slab) * self.sweep.sum_bytes // 4
        held = sum(feed.held for feed in self.feeds)
        if self.sweep.kind != "wgrad" and self.sweep.window <= self.tile.depth:
            busiest = max(words, held)  # a single step loads, and only then multiplies
        else:
            busiest = words + held + sum(feed.places for feed in self.feeds)
        ending = _EPILOGUE_REGISTERS * (1 + self.sweep.fused.statistics) * self.sweep.sum_bytes // 4
        return max(int(busiest), ending) + _SPARE_REGISTERS

    @property
    def resident(self) -> int:
        return self.sweep.arch.resident_blocks(self.tile.threads, self.registers, self.shared)

    @property
    def fits(self) -> bool:
        registers = min(_MAX_REGISTERS, REGISTERS_PER_SM // self.tile.threads)
        return self.registers <= registers and self.shared <= self.sweep.arch.shared_per_block

    def work(self, pixels: int) -> cost.Work:
        sweep, tile, feeds = self.sweep, self.tile, self.feeds
        itemsize, warps = sweep.problem.dtype.itemsize, tile.threads // WARP
        rows, cols, depth = tile.warp_shape
        fragment_bytes = (rows + cols) * depth * itemsize
        if tile.tensor_cores:
            turing = sweep.arch.capability < 80  # whose instruction is half as deep
            rate = _TURING_MMA_RATE if turing else _MMA_RATE * 2 / itemsize
            arithmetic = rows * cols * depth * itemsize / (2048 if turing else 4096)
            reads = fragment_bytes / (512 if itemsize == 2 else 128)
        else:
            rate, arithmetic = _FMA_RATE * 4 / sweep.sum_bytes, rows * cols * depth / WARP
            reads = (rows / 4 + cols / 8) * depth / 2
        # Of one warp in one step: the above, its copies, and the loop's own.
        instructions = arithmetic + reads + sum(feed.instructions for feed in feeds) + 20
        from_l2 = sum(feed.chunks / feed.rereads for feed in feeds) * tile.threads * 16
        busy = max(
            tile.rows * tile.cols * tile.depth / rate,
            warps * instructions / cost.WARPS_ISSUED_PER_CYCLE,
            (warps * fragment_bytes + 2 * self.stage_bytes) / cost.SHARED_BYTES_PER_CYCLE,
            from_l2 / cost.L2_BYTES_PER_CYCLE,
        )
        if all(feed.asynchronous for feed in feeds):
            latency = max(busy + instructions, cost.LOAD_LATENCY / (tile.stages - 1))
        else:
            latency = busy + cost.LOAD_LATENCY
        tile_bytes = tile.rows * tile.cols * sweep.sum_bytes
        tiles, steps = self.counts(pixels)
        work = cost.Work(tiles, sweep.mean_steps(steps), self.resident, busy, latency, tile_bytes)
        return work._replace(step_mma_terms=depth * tile.tensor_cores)


def extents(sweep: Sweep, pixels: int) -> tuple[int, int, int]:
    """The rows, columns and depth of each part's matrix product."""
    if sweep.kind == "wgrad":
        return sweep.result_channels, sweep.window, pixels
    return pixels, sweep.result_channels, sweep.window


def tilings(sweep: Sweep, unrolled: bool) -> Iterator[Tiling]:
    """The tiles that fit the card and are not mostly empty, each adapted to the pass."""
    rows, cols = (max(2 * extent - 1, _MIN_EXTENT) for extent in extents(sweep, sweep.pixels)[:2])
    for tile in TILES:
        if tile.rows > rows or tile.cols > cols:
            continue
        # The depth of wgrad grows with the batch, on which kernels do not depend.
        tile = adapted(tile, sweep, None if sweep.kind == "wgrad" else sweep.window)
        for stages in range(tile.stages, 1, -1):
            tiling = Tiling(sweep, tile._replace(stages=stages), unrolled)
            # Further stages help only copies that run on by themselves.
            if tiling.fits and (stages == 2 or any(feed.asynchronous for feed in tiling.feeds)):
                yield Tiling(sweep, tiling.tile._replace(resident=tiling.resident), unrolled)
                break


def adapted(tile: Tile, sweep: Sweep, terms: int | None) -> Tile:
    """With the depth that suits the arithmetic, and no deeper than a sum of so many terms."""
    problem = sweep.problem
    tensor_cores = problem.precision in sweep.arch.tensor_core_types
    depth, least = tile.depth, 32 // problem.dtype.itemsize
    if not (tensor_cores and problem.dtype in HALVES):
        depth //= 2
    if not tensor_cores:
        depth = min(depth, _MAX_FMAS_PER_STEP * tile.threads // (tile.rows * tile.cols))
    stages = tile.stages
    if terms:
        depth = min(depth, power_of_two(terms))
        stages = min(stages, ceil_div(terms, depth) + 1)
    depth = max(depth, least)
    slices = min(tile.slices, depth // least)
    return tile._replace(depth=depth, slices=slices, stages=stages, tensor_cores=tensor_cores)
