"""The tiles of the implicit GEMM: which suit a pass, what they need and what a step costs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import ceil, prod
from typing import NamedTuple

from pycnn.backends.cuda.arch import WARP
from pycnn.backends.cuda.conv import cost
from pycnn.backends.cuda.conv.geometry import Box, ConvGeometry
from pycnn.backends.plan import ceil_div, power_of_two
from pycnn.dtypes import HALVES, float32


class Tile(NamedTuple):
    rows: int
    cols: int
    k: int
    warps_down: int
    warps_across: int
    slices: int
    stages: int
    mma_products: int = 1  # of each pair of fragments: 3 keeps float32 precise, and 0 means FMA
    resident: int = 1

    @property
    def threads(self) -> int:
        return self.warps_down * self.warps_across * self.slices * WARP

    @property
    def warp_shape(self) -> tuple[int, int, int]:
        return (
            self.rows // self.warps_down,
            self.cols // self.warps_across,
            self.k // self.slices,
        )

    def __str__(self) -> str:
        unit = {0: "fma", 1: "mma", 3: "3xtf32"}[self.mma_products]
        return f"{unit} {self.rows}x{self.cols}x{self.k} {self.threads // WARP} warps"


# Each K is for 16-bit operands on tensor cores. The epilogue needs a thread for each column.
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
EPILOGUE_REGISTERS, _SPARE_REGISTERS = 40, 24
# Longer unrolled steps take long to compile and gain nothing.
_MAX_FMAS_PER_STEP = 1024
# A step that skips padding costs a little more, and its pixels lie far apart.
_MAX_SHARE_NOT_SKIPPED = 0.9


class OperandLoader(NamedTuple):
    """How a tile of one operand reaches shared memory."""

    chunks: float  # of 16 bytes, for each thread and step
    vectors: int  # separate loads in a chunk
    pooled: bool
    rereads: int  # how often a block reads each element, all but once from L1
    asynchronous: bool
    decoding: int  # instructions that find a chunk's line afresh in each step

    @property
    def instructions(self) -> float:
        return self.chunks * (self.vectors * (10 + 20 * self.pooled) + self.decoding)

    @property
    def held(self) -> float:
        """Registers for the chunks on their way."""
        each = max(4, self.vectors) + self.pooled * (self.vectors + 2)
        return 0 if self.asynchronous else max(self.chunks, 1) * each

    @property
    def places(self) -> float:
        """Registers for their lines and spots."""
        return 3 * (max(self.chunks, 1) + self.vectors - 1)


@dataclass(frozen=True)
class Tiling:
    """A pass cut into tiles. `unrolled` says that im2col has written its patches out."""

    geometry: ConvGeometry
    tile: Tile
    unrolled: bool

    def counts(self, pixels: int) -> tuple[int, int]:
        """The tiles that cover so many pixels, and the steps of each."""
        rows, cols, k = map(ceil_div, extents(self.geometry, pixels), self.tile)
        return rows * cols * self.geometry.parts, k

    @cached_property
    def loaders(self) -> tuple[OperandLoader, OperandLoader]:
        geometry, tile = self.geometry, self.tile
        shape, pack = geometry.shape, 16 // geometry.problem.dtype.itemsize

        def loader(
            extent: int, channels: int, pooled: bool = False, rereads: int = 1, decoding: int = 0
        ) -> OperandLoader:
            vectors = pack // geometry.vector_width(channels)
            asynchronous = geometry.arch.capability >= 80 and vectors == 1 and not pooled
            chunks = extent * tile.k / pack / tile.threads
            return OperandLoader(chunks, vectors, pooled, rereads, asynchronous, decoding)

        def patches(extent: int) -> OperandLoader:
            if self.unrolled:
                return loader(extent, pack)
            pooled = geometry.kind == "dgrad" and geometry.fused.pool
            decoding = 20 * (geometry.kind == "wgrad" and not shape.pointwise)
            return loader(extent, geometry.source_channels, pooled, geometry.axes[1].taps, decoding)

        if geometry.kind == "wgrad":
            pooled = geometry.fused.pool
            return loader(tile.rows, shape.group_k, pooled, 4 if pooled else 1), patches(tile.cols)
        line = geometry.window if geometry.kind == "forward" else shape.group_c
        return patches(tile.rows), loader(tile.cols, line)

    @property
    def stage_bytes(self) -> int:
        tile = self.tile
        return (tile.rows + tile.cols) * tile.k * self.geometry.problem.dtype.itemsize

    @property
    def shared(self) -> int:
        tile = self.tile
        staged = tile.rows * tile.cols * tile.slices
        ending = self.geometry.epilogue_bytes(staged, tile.cols, tile.threads)
        return max(tile.stages * self.stage_bytes, ending)

    @property
    def registers(self) -> int:
        """An estimate: the sums, two k-fragments, the loaders, and some for indices."""
        rows, cols, _ = self.tile.warp_shape
        fragment = (rows + cols) // 4 if self.tile.mma_products else rows // 2 + cols // 4
        sums = rows * cols // WARP
        words = (sums + 2 * fragment) * self.geometry.sum_bytes // 4
        if self.tile.mma_products == 3:
            # The corrections, the low parts, and products in flight. A pool would spill the widest.
            words += sums + fragment + 8 * (1 + self.geometry.fused.pool)
        held = sum(loader.held for loader in self.loaders)
        if self.geometry.kind != "wgrad" and self.geometry.window <= self.tile.k:
            busiest = max(words, held)  # a single step loads, and only then multiplies
        else:
            busiest = words + held + sum(loader.places for loader in self.loaders)
        epilogue = EPILOGUE_REGISTERS * (1 + self.geometry.fused.statistics)
        ending = epilogue * self.geometry.sum_bytes // 4
        return max(int(busiest), ending) + _SPARE_REGISTERS

    @property
    def resident(self) -> int:
        return self.geometry.arch.resident_blocks(self.tile.threads, self.registers, self.shared)

    @property
    def fits(self) -> bool:
        return self.geometry.arch.admits(self.tile.threads, self.registers, self.shared)

    def work(self, pixels: int) -> cost.Work:
        geometry, tile, loaders = self.geometry, self.tile, self.loaders
        itemsize, warps = geometry.problem.dtype.itemsize, tile.threads // WARP
        rows, cols, k = tile.warp_shape
        fragment_bytes = (rows + cols) * k * itemsize
        rates = geometry.arch.rates
        if tile.mma_products:
            turing = geometry.arch.capability < 80  # whose instruction takes half the K
            rate = rates.mma * 2 / itemsize / tile.mma_products
            arithmetic = rows * cols * k * itemsize / (2048 if turing else 4096)
            if tile.mma_products == 3:  # which splits each factor, and adds each product
                arithmetic = 7 * arithmetic + 5 * (rows + cols) * k / WARP
            reads = fragment_bytes / (512 if itemsize == 2 else 128)
        else:
            rate = rates.float64 if geometry.sum_bytes == 8 else rates.float32
            arithmetic = rows * cols * k / WARP
            reads = (rows / 4 + cols / 8) * k / 2
        # Of one warp in one step: the above, its copies, and the loop's own.
        instructions = arithmetic + reads + sum(loader.instructions for loader in loaders) + 20
        from_l2 = sum(loader.chunks / loader.rereads for loader in loaders) * tile.threads * 16
        busy = max(
            tile.rows * tile.cols * tile.k / rate,
            warps * instructions / cost.WARPS_ISSUED_PER_CYCLE,
            (warps * fragment_bytes + 2 * self.stage_bytes) / cost.SHARED_BYTES_PER_CYCLE,
            from_l2 / cost.L2_BYTES_PER_CYCLE,
        )
        if all(loader.asynchronous for loader in loaders):
            latency = max(busy + instructions, cost.LOAD_LATENCY / (tile.stages - 1))
        else:
            latency = busy + cost.ISSUE_INTERVAL * instructions + cost.LOAD_LATENCY
        tile_bytes = tile.rows * tile.cols * geometry.sum_bytes
        tiles, steps = self.counts(pixels)
        steps = geometry.mean_steps(steps)
        if geometry.box.images > 1:
            steps = ceil(steps * geometry.share_inside)
        work = cost.Work(tiles, steps, self.resident, busy, latency, tile_bytes)
        return work._replace(step_mma_terms=k * (tile.mma_products == 1))


def extents(geometry: ConvGeometry, pixels: int) -> tuple[int, int, int]:
    """The rows, columns and K of each part's matrix product."""
    if geometry.kind == "wgrad":
        return geometry.result_channels, geometry.window, pixels
    return pixels, geometry.result_channels, geometry.window


def tilings(geometry: ConvGeometry, unrolled: bool) -> Iterator[Tiling]:
    """The tiles that fit the card and are not mostly empty, each adapted to the pass."""
    rows, cols = (
        max(2 * extent - 1, _MIN_EXTENT) for extent in extents(geometry, geometry.pixels)[:2]
    )
    for tile, mma_products in product(TILES, arithmetics(geometry)):
        if tile.rows > rows or tile.cols > cols:
            continue
        # The K of wgrad grows with the batch, on which kernels do not depend.
        terms = None if geometry.kind == "wgrad" else geometry.window
        tile = adapted(tile._replace(mma_products=mma_products), geometry, terms)
        for stages in range(tile.stages, 1, -1):
            tiling = Tiling(geometry, tile._replace(stages=stages), unrolled)
            # Further stages help only copies that run on by themselves.
            if tiling.fits and (
                stages == 2 or any(loader.asynchronous for loader in tiling.loaders)
            ):
                tiling = replace(tiling, tile=tiling.tile._replace(resident=tiling.resident))
                yield tiling
                if not unrolled and (skipping := _skipping(geometry, tile)):
                    yield replace(tiling, geometry=skipping)
                break


def _skipping(geometry: ConvGeometry, tile: Tile) -> ConvGeometry | None:
    """With boxes of one position in many images, if skipping the taps in their padding pays."""
    wgrad = geometry.kind == "wgrad"
    images, within_tap = (tile.k, tile.cols) if wgrad else (tile.rows, tile.k)
    if prod(geometry.box) > 1 or geometry.source_channels % within_tap:
        return None
    if wgrad and geometry.fused.bias:  # whose gradient needs every pixel
        return None
    if geometry.problem.algorithm == "exact":  # splits would cut equal windows at different taps
        return None
    boxed = geometry.boxed(Box(images))
    pays = boxed.pixels * geometry.share_inside < _MAX_SHARE_NOT_SKIPPED * geometry.pixels
    return boxed if pays else None


def arithmetics(geometry: ConvGeometry) -> tuple[int, ...]:
    """The values of `Tile.mma_products` that suit the pass and the card."""
    problem, arch = geometry.problem, geometry.arch
    if problem.precision in arch.tensor_core_types:
        # Where it cannot be split, such a window is too long for tensor cores.
        return (1, 0) if geometry.kind != "wgrad" and geometry.window > cost.MAX_TERMS else (1,)
    triple = problem.dtype == float32 and "tf32" in arch.tensor_core_types
    gains = arch.rates.mma / 6 > arch.rates.float32
    return (0, 3) if triple and gains and problem.algorithm != "exact" else (0,)


def adapted(tile: Tile, geometry: ConvGeometry, terms: int | None) -> Tile:
    """With the K that suits the arithmetic, and no longer than a sum of so many terms."""
    dtype = geometry.problem.dtype
    k, least = tile.k, 32 // dtype.itemsize
    if not (tile.mma_products and dtype in HALVES):
        k //= 2
    if not tile.mma_products:
        k = min(k, _MAX_FMAS_PER_STEP * tile.threads // (tile.rows * tile.cols))
    stages = tile.stages
    if terms:
        k = min(k, power_of_two(terms))
        stages = min(stages, ceil_div(terms, k) + 1)
    k = max(k, least)
    return tile._replace(k=k, slices=min(tile.slices, k // least), stages=stages)
