"""A rough model of a kernel's time, in cycles of one SM. It ranks plans and picks their splits.

Its constants are round figures for recent data-centre cards, not measurements: on a GPU the tuner
has the last word.
"""

from collections.abc import Iterator
from math import prod
from operator import itemgetter
from typing import NamedTuple

from pycnn.backends.cuda.arch import MAX_GRID, WARP, Arch
from pycnn.backends.cuda.conv.geometry import ConvGeometry
from pycnn.backends.cuda.conv.reduction_tree import MAX_FAN_IN, TWO_PASS, ReductionTrees
from pycnn.backends.cuda.launch import TICKET_COUNTERS
from pycnn.backends.plan import ceil_div

LOAD_LATENCY = 500  # of a read from L2
L2_BYTES_PER_CYCLE = 40
SHARED_BYTES_PER_CYCLE = 128
WARPS_ISSUED_PER_CYCLE = 4
ISSUE_INTERVAL = 2  # between one warp's instructions, where most are integer ones
# A block starts with its index arithmetic and a first load, and ends with its stores.
BLOCK_LATENCY = 3 * LOAD_LATENCY
# A level of a reduction tree is a store, a fence, a ticket and a load, one after the other.
LEVEL_LATENCY = 4 * LOAD_LATENCY
_LAUNCH_LATENCY = 10 * LOAD_LATENCY
# To round a sum, and add its gap from a pivot and the gap's square.
TALLY_INSTRUCTIONS = 5
# Waiting and working never overlap perfectly.
_EXPOSED = 0.2
# By how much the model may be wrong between two kinds of kernel, or two ways to add splits.
DOUBT = 1.25
# Of one accumulator. Tensor cores lose up to 1.4e-8 a term, which then stays in float16's bound.
MAX_TERMS = 2**18


def streaming(nbytes: float, arch: Arch) -> float:
    """A further kernel that only moves so many bytes."""
    return _LAUNCH_LATENCY + nbytes / arch.dram_bytes_per_cycle


def floor(geometry: ConvGeometry) -> float:
    """What it takes DRAM to move each operand once; a stride may leave some of x unread."""
    problem = geometry.problem
    read = prod(min(axis.out * axis.taps / axis.size, 1) for axis in problem.shape.window)
    unread = 0 if geometry.kind == "dgrad" else (1 - read) * problem.operand("x").nbytes
    return (problem.traffic - unread) / geometry.arch.dram_bytes_per_cycle


def overlapped(*cycles: float) -> float:
    """Of units that work side by side: the busiest, and a little more where others come close."""
    return sum(each**8 for each in cycles) ** (1 / 8)


def over_floor(cycles: float, geometry: ConvGeometry) -> float:
    """The longer of the SMs' work and DRAM's, and somewhat more where they are alike."""
    return (cycles**3 + floor(geometry) ** 3) ** (1 / 3)


class Work(NamedTuple):
    """A kernel whose `tiles` each sum over `steps`, which may be split among blocks."""

    tiles: int
    steps: int
    resident: int  # blocks to an SM
    step_busy: float  # cycles for which a step fills the SM's busiest unit
    step_latency: float  # cycles that a step takes with the SM to itself
    tile_bytes: int  # of a tile's sums
    persistent: bool = False  # a block loads its next tile while it stores the last
    step_mma_terms: int = 0  # that a step adds to a tensor core's accumulator

    def mma_terms(self, splits: ReductionTrees) -> int:
        return ceil_div(self.steps, splits.leaves) * self.step_mma_terms

    def cycles(self, splits: ReductionTrees, geometry: ConvGeometry) -> float:
        arch, steps = geometry.arch, ceil_div(self.steps, splits.leaves)
        blocks = ceil_div(self.tiles * splits.leaves, arch.sms)
        moving = self.tile_bytes / L2_BYTES_PER_CYCLE
        tallying, merging, last_merges = self._statistics(geometry)
        busy = blocks * (steps * self.step_busy + moving + tallying)
        if self.persistent:
            total = 2 * BLOCK_LATENCY + busy  # it also sets up barriers and fetches tensor maps
        else:
            latency = BLOCK_LATENCY + steps * self.step_latency + moving + tallying + merging
            waiting = ceil_div(blocks, self.resident) * latency
            total = max(busy, waiting) + _EXPOSED * min(busy, waiting)
        total += last_merges
        if splits.fan_in == TWO_PASS:
            return total + streaming(splits.nbytes, arch) + geometry.fused.bias * _LAUNCH_LATENCY
        level = LEVEL_LATENCY + (min(splits.fan_in, splits.leaves) + 1) * moving
        return total + len(splits.levels) * level

    def best_splits(
        self, geometry: ConvGeometry, tree: bool = True, two_pass: bool = True
    ) -> ReductionTrees:
        return self.likely_splits(geometry, tree, two_pass)[0]

    def likely_splits(
        self, geometry: ConvGeometry, tree: bool = True, two_pass: bool = True
    ) -> list[ReductionTrees]:
        """The fastest of those that keep sums accurate, or else of the most accurate.

        After it come the best of the other ways, if they are close: unsplit, a tree, or two passes.
        Splits leave half of the workspace and of the tickets to other uses.
        """
        fan_ins = (4, 8, MAX_FAN_IN) * tree + (TWO_PASS,) * (two_pass and geometry.kind == "wgrad")
        rated = [
            (max(self.mma_terms(splits), MAX_TERMS), self.cycles(splits, geometry), splits)
            for splits in self._splits(geometry.arch, fan_ins)
            if 2 * splits.nbytes <= geometry.arch.max_workspace
            and 2 * splits.tickets <= TICKET_COUNTERS.size
        ]
        rated.sort(key=itemgetter(0, 1))
        ways: dict[int, ReductionTrees] = {}
        for terms, cycles, splits in rated:
            if terms == rated[0][0] and cycles <= DOUBT * rated[0][1]:
                ways.setdefault(min(splits.fan_in, 2), splits)
        return list(ways.values())

    def _statistics(self, geometry: ConvGeometry) -> tuple[float, float, float]:
        """Cycles to tally a tile, to hand a block's tally on, and for the tree's upper levels."""
        if not geometry.fused.statistics:
            return 0, 0, 0
        sums = self.tile_bytes / geometry.sum_bytes
        leaves = min(self.tiles, geometry.arch.sms) if self.persistent else self.tiles
        levels = len(ReductionTrees.shallow(1, leaves, 0).levels)
        tallying = TALLY_INSTRUCTIONS * sums / (WARP * WARPS_ISSUED_PER_CYCLE)
        return tallying, LEVEL_LATENCY, max(levels - 1, 0) * LEVEL_LATENCY

    def _splits(self, arch: Arch, fan_ins: tuple[int, ...]) -> Iterator[ReductionTrees]:
        """Those that fill the SMs evenly or a tree's levels, and the fewest that are accurate."""
        yield ReductionTrees()
        even = {blocks * arch.sms // max(self.tiles, 1) for blocks in (1, 2, 3, 4, 6, 8)}
        fewest = ceil_div(self.steps, MAX_TERMS // max(self.step_mma_terms, 1))
        for leaves in sorted(even | {2, 3, 4, 8, 16, 64, 256, fewest}):
            if 1 < leaves <= min(self.steps, MAX_GRID[1]):
                for fan_in in fan_ins:
                    yield ReductionTrees(self.tiles, leaves, self.tile_bytes, fan_in)
