"""The tiles of the wgmma kernels: their boxes of pixels, their stages, and what they cost."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product
from math import ceil, gcd, prod, sqrt
from typing import NamedTuple

from pycnn.backends.cuda.conv import cost
from pycnn.backends.cuda.conv.geometry import Box, ConvAxis, ConvGeometry
from pycnn.backends.cuda.conv.reduction_tree import ReductionTrees
from pycnn.backends.cuda.tensor_map import MAX_BOX_BYTES
from pycnn.backends.plan import ceil_div, round_up

PANEL = 64
WARPGROUP = 128
_LINE_BYTES, _HEADER_BYTES = 2 * PANEL, 1024
_MAX_COLS = _MAX_BOX_SIDE = 256
# One stage is multiplied while two are on their way.
_MIN_STAGES, _MAX_STAGES = 3, 8
_MAX_FAN_IN = 36  # a thread holds three registers for each child
_RATE = 2048  # multiply-adds per cycle of an SM
# The pixels of a box. For wgrad they are a step's terms, and else a tile's columns.
_WGRAD_PIXELS, _IMAGE_PIXELS = range(48, 129, 16), range(64, _MAX_COLS + 1, 8)
# Cycles: of a step's barriers, and of a task's indices and its products' last wait.
_STEP_LATENCY, _TASK_LATENCY = 16, 400


class WgmmaTile(NamedTuple):
    rows: int
    cols: int
    halo: bool  # one box of the source serves all the taps down the window
    resident: bool  # the weights are loaded once a block
    a_stages: int
    b_stages: int
    staged_bytes: int
    fan_in: int


@dataclass(frozen=True)
class Tiling:
    geometry: ConvGeometry
    rows: int
    cols: int
    halo: bool
    resident: bool = False

    def __str__(self) -> str:
        traits = {"ping-pong": self.rows == PANEL, "halo": self.halo, "resident": self.resident}
        words = (f"wgmma {self.rows}x{self.cols}", *filter(traits.get, traits))
        return f"{' '.join(words)} boxes {self.geometry.box}"

    @property
    def halo_rows(self) -> int:
        down = self.geometry.axes[0]
        return self.halo * (down.taps - 1) * down.dilation

    @cached_property
    def tile(self) -> WgmmaTile:
        """With as many stages as fit, the two rings reaching equally far ahead."""
        a_bytes, b_bytes = self._stage_bytes
        staged = 0
        if self.geometry.kind != "wgrad":
            tallies = self.geometry.epilogue_bytes(0, PANEL, WARPGROUP)
            staged = max(self.cols * _LINE_BYTES, round_up(tallies, _HEADER_BYTES))
        room = self.geometry.arch.shared_per_block - _HEADER_BYTES - 2 * staged
        if self.resident:
            a_stages = _window_panels(self.geometry)
            b_stages = min((room - a_stages * a_bytes) // b_bytes, _MAX_STAGES)
        else:
            # A box with a halo lasts for several steps, so two of them can be enough.
            b_stages = min(room // (b_bytes + min(self._reuse, 2) * a_bytes), _MAX_STAGES)
            a_stages = min((room - b_stages * b_bytes) // a_bytes, _MAX_STAGES)
        form = self.rows, self.cols, self.halo, self.resident
        return WgmmaTile(*form, a_stages, b_stages, staged, self.statistics.fan_in)

    @property
    def fits(self) -> bool:
        tile = self.tile
        return tile.b_stages >= (2 if self._reuse > 2 else _MIN_STAGES)

    @property
    def shared(self) -> int:
        (a_bytes, b_bytes), tile = self._stage_bytes, self.tile
        rings = tile.a_stages * a_bytes + tile.b_stages * b_bytes
        return _HEADER_BYTES + rings + 2 * tile.staged_bytes

    @property
    def slices(self) -> int:
        """How many tiles lie across the result's channels."""
        return self.geometry.shape.groups * ceil_div(self.geometry.result_channels, self.rows)

    @cached_property
    def tiles(self) -> int:
        geometry = self.geometry
        if geometry.kind == "wgrad":
            return self.slices * ceil_div(_window_panels(geometry) * PANEL, self.cols)
        return self.slices * geometry.phases * geometry.pixels // self.cols

    def blocks(self, splits: int = 1) -> int:
        """Some must keep to their channels, and the phases of a box must run together."""
        sms, phases = self.geometry.arch.sms, self.geometry.phases
        if self.resident or self.geometry.fused.statistics or phases > 1:
            sms = max(sms // (self.slices * phases), 1) * self.slices * phases
        return min(self.tiles * splits, sms)

    @cached_property
    def statistics(self) -> ReductionTrees:
        """Each warpgroup that has a task merges once, in a tree of one level or two."""
        if not self.geometry.fused.statistics:
            return ReductionTrees()
        turns = 2 if self.rows == PANEL else 1
        leaves = min(self.tiles, turns * self.blocks()) // self.slices
        fan_in = leaves if leaves <= _MAX_FAN_IN else ceil(sqrt(leaves))
        return self.geometry.statistics(self.cols, PANEL, leaves)._replace(fan_in=fan_in)

    @cached_property
    def work(self) -> cost.Work:
        geometry, wgrad = self.geometry, self.geometry.kind == "wgrad"
        pixels, (a_bytes, b_bytes) = prod(geometry.box), self._stage_bytes
        terms = pixels if wgrad else min(round_up(geometry.source_channels, 16), PANEL)
        written = (not self.resident) * a_bytes + b_bytes / self._reuse
        read = self.rows // PANEL * (PANEL + self.cols) * terms * 2
        filled = geometry.source_channels / round_up(geometry.source_channels, PANEL)
        refill = 2 * cost.LOAD_LATENCY + b_bytes / cost.L2_BYTES_PER_CYCLE
        busy = _STEP_LATENCY + cost.overlapped(
            self.rows * self.cols * terms / _RATE,
            (written + read) / cost.SHARED_BYTES_PER_CYCLE,
            filled * written / cost.L2_BYTES_PER_CYCLE,
            refill / ((self.tile.b_stages - 1) * self._reuse),
        )
        steps = (
            geometry.pixels // pixels if wgrad else geometry.mean_steps(_window_panels(geometry))
        )
        tile_bytes = self.rows * self.cols * geometry.sum_bytes
        return cost.Work(self.tiles, steps, 1, busy, busy, tile_bytes, True, terms)

    @cached_property
    def splits(self) -> ReductionTrees:
        wgrad = self.geometry.kind == "wgrad"
        return self.work.best_splits(self.geometry, tree=False) if wgrad else ReductionTrees()

    @cached_property
    def cycles(self) -> float:
        if self.geometry.kind == "wgrad":
            return self.work.cycles(self.splits, self.geometry)
        longest = self.work.steps * self.work.step_busy
        mean, storing = longest * self._share_multiplied, self._storing
        later = max(mean, (mean + storing) / 2) if self.rows == PANEL else mean + storing
        tasks = ceil_div(self.tiles, self.blocks()) * ceil_div(
            self.blocks(), self.geometry.arch.sms
        )
        merging = len(self.statistics.levels) * cost.LEVEL_LATENCY
        return 2 * cost.BLOCK_LATENCY + longest + storing + (tasks - 1) * later + merging

    @property
    def _reuse(self) -> int:
        """The steps that one stage of B lasts for."""
        return self.geometry.axes[0].taps if self.halo and self.geometry.kind != "wgrad" else 1

    @cached_property
    def _stage_bytes(self) -> tuple[int, int]:
        box = self.geometry.box
        source = box.images * (box.rows + self.halo_rows) * box.cols * _LINE_BYTES
        if self.geometry.kind != "wgrad":
            return self.rows * _LINE_BYTES, source
        return self.rows * prod(box) * 2, source * (1 if self.halo else self.cols // PANEL)

    @property
    def _share_multiplied(self) -> float:
        """A box one pixel wide or high skips the taps that lie in the padding."""
        box = self.geometry.box
        skips = (box.rows == 1 and not self.halo) + (box.cols == 1)
        return 1 if self.resident else self.geometry.share_inside ** (skips / 2)

    @property
    def _storing(self) -> float:
        """Cycles from a warpgroup's last product to its next task's first."""
        geometry, fused = self.geometry, self.geometry.fused
        by_threads = fused.pool or geometry.phases > 1
        pixel = 1.5 + 4 * fused.statistics + 8 * bool(fused.activation) + 5 * by_threads
        return _TASK_LATENCY + self.cols * pixel


def _window_panels(geometry: ConvGeometry) -> int:
    return prod(axis.taps for axis in geometry.axes) * ceil_div(geometry.source_channels, PANEL)


def tilings(geometry: ConvGeometry) -> Iterator[list[Tiling]]:
    """For each form of the kernel, the sizes that fit."""
    down, wgrad = geometry.axes[0], geometry.kind == "wgrad"
    can_halo = down.taps > 1 and down.stride == down.phases == 1
    can_stay = not wgrad and geometry.phases == 1
    heights = (PANEL, 2 * PANEL)[: 1 + (geometry.result_channels > PANEL)]
    for rows, halo, resident in product(heights, {False, can_halo}, {False, can_stay}):
        boxes = _boxes(geometry.shape.n, geometry.axes, geometry.box, wgrad, halo)
        found = (
            Tiling(geometry.boxed(box), rows, cols, halo, resident)
            for box in boxes
            for cols in (_wgrad_widths(geometry, halo) if wgrad else (prod(box),))
        )
        yield [each for each in found if each.fits]


def _wgrad_widths(geometry: ConvGeometry, halo: bool) -> list[int]:
    """Those of fewest and of no empty columns; with a halo, a panel for each tap down."""
    panels, most = _window_panels(geometry), _MAX_COLS // PANEL
    if halo:
        return [geometry.axes[0].taps * PANEL] * (geometry.axes[0].taps <= most)
    return sorted({ceil_div(panels, ceil_div(panels, each)) * PANEL for each in (2, 3, most)})


def box_steps(axes: tuple[ConvAxis, ...], box: Box) -> list[int]:
    """How far apart TMA finds a box's rows, and its columns, in the source."""
    return [axis.stride if side > 1 else 1 for axis, side in zip(axes, box[1:], strict=True)]


@lru_cache(256)
def _boxes(n: int, axes: tuple[ConvAxis, ...], unit: Box, wgrad: bool, halo: bool) -> list[Box]:
    """For each number of pixels, the box that overhangs least, and then that loads least."""
    down, across = axes
    margin = halo * (down.taps - 1) * down.dilation
    sizes, best = _WGRAD_PIXELS if wgrad else _IMAGE_PIXELS, dict[int, tuple[tuple, Box]]()
    for rows, cols in product(_sides(down, unit.rows, wgrad), _sides(across, unit.cols, wgrad)):
        if halo and not margin < rows <= _MAX_BOX_SIDE - margin:
            continue
        area = rows * cols
        spanned = prod(box_steps(axes, Box(1, rows, cols))) * (rows + margin) * cols * _LINE_BYTES
        most = min(sizes[-1] // area, MAX_BOX_BYTES // spanned)
        step = max(sizes.step // gcd(area, sizes.step), 8 // gcd(cols, 8) if halo else 1)
        in_image = ceil_div(down.positions, rows) * ceil_div(across.positions, cols)
        for images in range(round_up(ceil_div(sizes[0], area), step), most + 1, step):
            # A box of one position skips its padding, and long rows are long runs in memory.
            skips = (area == 1) * (down.positions <= 2 * down.taps)
            rating = in_image * ceil_div(n, images), margin / rows, -skips, -cols, -rows
            found = rating, Box(images, rows, cols)
            best[images * area] = min(best.get(images * area, found), found)
    return [box for _, box in best.values()]


def _sides(axis: ConvAxis, unit: int, exact: bool) -> list[int]:
    """Those that cut the axis evenly and, unless they must divide it, the powers of two."""
    sides = range(unit, _MAX_BOX_SIDE // axis.stride + 1, unit)
    if exact:
        return [side for side in sides if axis.positions % side == 0]
    size = max(axis.positions, 1)
    even = {round_up(ceil_div(size, ceil_div(size, side)), unit) for side in sides}
    return sorted(even | {side for side in sides if side.bit_count() == 1 and side < 2 * size})
