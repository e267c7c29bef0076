"""Plans that multiply matrices: `implicit` gathers its patches as it goes, `im2col` beforehand."""

from collections.abc import Iterator
from heapq import nsmallest
from operator import itemgetter

from pycnn.backends.cuda.arch import MIB
from pycnn.backends.cuda.conv.fold import Forest
from pycnn.backends.cuda.conv.offer import Offer, offer
from pycnn.backends.cuda.conv.sweep import Sweep
from pycnn.backends.cuda.conv.tiles import Tiling, tilings
from pycnn.backends.cuda.launch import Launch
from pycnn.backends.plan import ALIGNMENT, Pointer, ceil_div, round_up
from pycnn.problems import Operand

# Enough to keep any card busy between launches.
_MAX_COLUMN_BYTES = 256 * MIB
_IM2COL_THREADS = 256
# A plan may list thousands of launches, so only the likeliest are written out.
_IM2COL_PLANS = 4


def implicit(sweep: Sweep) -> Iterator[Offer]:
    for tiling in tilings(sweep, unrolled=False):
        work = tiling.work(sweep.pixels)
        splits, statistics = work.best_splits(sweep), _statistics(tiling)
        launch = _multiply(tiling, splits, range(sweep.pixels), None)
        cycles = work.cycles(splits, sweep)
        yield offer(sweep, f"implicit {tiling.tile}", [launch], splits, statistics, cycles)


def im2col(sweep: Sweep) -> Iterator[Offer]:
    """Takes the pixels in chunks whose patches fit in the workspace."""
    rated = []
    for tiling in tilings(sweep, unrolled=True):
        if chunk := _chunk(tiling):
            work = tiling.work(min(chunk, sweep.pixels))
            splits = work.best_splits(sweep)
            cycles = ceil_div(sweep.pixels, chunk) * work.cycles(splits, sweep)
            rated.append((cycles, tiling, chunk, splits))
    for cycles, tiling, chunk, splits in nsmallest(_IM2COL_PLANS, rated, key=itemgetter(0)):
        shape = sweep.parts, min(chunk, sweep.pixels), _pitch(sweep)
        columns = Operand("columns", shape, sweep.problem.dtype)
        launches = []
        for first in range(0, sweep.pixels or 1, chunk):  # an empty batch still has gradients
            pixels = range(sweep.pixels)[first : first + chunk]
            launches.append(_unroll(sweep, pixels, columns))
            launches.append(_multiply(tiling, splits, pixels, columns))
        name = f"im2col {tiling.tile}"
        yield offer(sweep, name, launches, splits, _statistics(tiling), cycles, (columns,))


def _pitch(sweep: Sweep) -> int:
    return round_up(sweep.window, 16 // sweep.problem.dtype.itemsize)


def _chunk(tiling: Tiling) -> int:
    """The most pixels, in whole tiles, whose patches fit in the half that splits leave."""
    sweep = tiling.sweep
    room = sweep.arch.max_workspace // 2 - _statistics(tiling).nbytes - 3 * ALIGNMENT
    unit = tiling.tile.depth if sweep.kind == "wgrad" else tiling.tile.rows
    unit_bytes = unit * sweep.parts * _pitch(sweep) * sweep.problem.dtype.itemsize
    return max(0, min(room // unit_bytes, ceil_div(_MAX_COLUMN_BYTES, unit_bytes))) * unit


def _statistics(tiling: Tiling) -> Forest:
    return tiling.sweep.statistics(tiling.tile.rows, tiling.tile.cols)


def _unroll(sweep: Sweep, pixels: range, columns: Operand) -> Launch:
    chunks = len(pixels) * columns.shape[-1] * columns.dtype.itemsize // 16
    return sweep.launch(
        "im2col:im2col",
        (*sweep.constants(columns.size), _IM2COL_THREADS),
        (sweep.arguments(Forest(), Forest(), pixels), Pointer(columns.name)),
        (ceil_div(chunks, _IM2COL_THREADS) * sweep.parts,),
        _IM2COL_THREADS,
    )


def _multiply(tiling: Tiling, splits: Forest, pixels: range, columns: Operand | None) -> Launch:
    sweep, tile = tiling.sweep, tiling.tile
    work = tiling.work(len(pixels))
    return sweep.launch(
        "implicit:conv_gemm",
        (
            *sweep.constants(splits.nbytes, columns.size if columns else 0),
            tile,
            splits.fan_in,
            tiling.unrolled,
        ),
        (sweep.arguments(splits, _statistics(tiling), pixels), columns and Pointer(columns.name)),
        (work.tiles, splits.leaves),
        tile.threads,
        tiling.shared,
        mma_terms=work.mma_terms(splits),
    )
