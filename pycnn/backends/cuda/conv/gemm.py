"""Plans that multiply matrices: `implicit` gathers its patches as it goes, `im2col` beforehand."""

from collections.abc import Iterator

from pycnn.backends.cuda.arch import MIB
from pycnn.backends.cuda.conv.fold import Forest
from pycnn.backends.cuda.conv.sweep import Offer, Sweep, offer
from pycnn.backends.cuda.conv.tiles import Tiling, tilings
from pycnn.backends.cuda.launch import Launch
from pycnn.backends.plan import ALIGNMENT, Pointer, ceil_div, round_up
from pycnn.problems import Operand

# Enough to keep any card busy between launches.
_MOST_COLUMN_BYTES = 256 * MIB
_IM2COL_THREADS = 256


def implicit(sweep: Sweep) -> Iterator[Offer]:
    for tiling in tilings(sweep, unrolled=False):
        work = tiling.work(sweep.pixels)
        splits, statistics = work.best_splits(sweep.arch), _statistics(tiling)
        launch = _multiply(tiling, splits, range(sweep.pixels), None)
        cycles = work.cycles(splits, sweep.arch)
        yield offer(f"implicit {tiling.tile}", [launch], splits, statistics, cycles)


def im2col(sweep: Sweep) -> Iterator[Offer]:
    """Takes the pixels in chunks whose patches fit in the workspace."""
    dtype, arch = sweep.problem.dtype, sweep.arch
    pitch = round_up(sweep.window, 16 // dtype.itemsize)
    for tiling in tilings(sweep, unrolled=True):
        statistics = _statistics(tiling)
        # The splits may take the other half.
        room = min(_MOST_COLUMN_BYTES, arch.max_workspace // 2 - statistics.nbytes - 3 * ALIGNMENT)
        unit = tiling.tile.depth if sweep.kind == "wgrad" else tiling.tile.rows
        chunk = max(room // (sweep.parts * pitch * dtype.itemsize * unit), 1) * unit
        chunks = [range(sweep.pixels)[at : at + chunk] for at in range(0, sweep.pixels or 1, chunk)]
        columns = Operand("columns", (sweep.parts, len(chunks[0]), pitch), dtype)
        work = tiling.work(len(chunks[0]))
        splits = work.best_splits(arch)
        launches = []
        for pixels in chunks:
            launches += [
                _unroll(sweep, pixels, columns),
                _multiply(tiling, splits, pixels, columns),
            ]
        cycles = len(chunks) * work.cycles(splits, arch)
        yield offer(f"im2col {tiling.tile}", launches, splits, statistics, cycles, (columns,))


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
    tiles, _ = tiling.counts(len(pixels))
    return sweep.launch(
        "implicit:conv_gemm",
        (*sweep.constants(columns.size if columns else 0), tile, splits.fan_in, tiling.unrolled),
        (sweep.arguments(splits, _statistics(tiling), pixels), columns and Pointer(columns.name)),
        (tiles, splits.leaves),
        tile.threads,
        tiling.shared,
    )
