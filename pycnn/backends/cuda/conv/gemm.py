"""Plans that multiply matrices: `implicit` gathers its patches as it goes, `im2col` beforehand."""

from collections.abc import Iterator
from heapq import nsmallest
from operator import itemgetter

from pycnn.backends.cuda.arch import MIB
from pycnn.backends.cuda.conv import cost
from pycnn.backends.cuda.conv.candidate import Candidate, make_candidate
from pycnn.backends.cuda.conv.geometry import ConvGeometry
from pycnn.backends.cuda.conv.reduction_tree import ReductionTrees
from pycnn.backends.cuda.conv.tiles import Tiling, tilings
from pycnn.backends.cuda.launch import Launch
from pycnn.backends.plan import ALIGNMENT, Pointer, ceil_div, round_up
from pycnn.problems import Operand

# Enough to keep any card busy between launches.
_MAX_COLUMN_BYTES = 256 * MIB
_IM2COL_THREADS = 256
# A plan may list thousands of launches, so only the likeliest are written out.
_IM2COL_PLANS = 4


def implicit(geometry: ConvGeometry) -> Iterator[Candidate]:
    for tiling in tilings(geometry, unrolled=False):
        boxed = tiling.geometry
        work = tiling.work(boxed.pixels)
        name = f"implicit {tiling.tile}{' skipping' * (boxed.box.images > 1)}"
        for splits in work.likely_splits(boxed):
            chunks = [range(boxed.pixels)]
            if boxed.kind == "wgrad" and boxed.box.images == 1:
                # Each launch adds to the last one's dw, so sums stay short even with no workspace.
                chunks = _chunks(boxed, cost.MAX_TERMS * tiling.tile.slices * splits.leaves)
            launches = [_multiply(tiling, splits, pixels, None) for pixels in chunks]
            cycles = work.cycles(splits, boxed)
            yield make_candidate(boxed, name, launches, splits, _statistics(tiling), cycles)


def im2col(geometry: ConvGeometry) -> Iterator[Candidate]:
    """Takes the pixels in chunks whose patches fit in the workspace."""
    rated = []
    for tiling in tilings(geometry, unrolled=True):
        if chunk := _chunk_size(tiling):
            work = tiling.work(min(chunk, geometry.pixels))
            splits = work.best_splits(geometry)
            cycles = ceil_div(geometry.pixels, chunk) * work.cycles(splits, geometry)
            rated.append((cycles, tiling, chunk, splits))
    for cycles, tiling, chunk, splits in nsmallest(_IM2COL_PLANS, rated, key=itemgetter(0)):
        shape = geometry.parts, min(chunk, geometry.pixels), _pitch(geometry)
        columns = Operand("columns", shape, geometry.problem.dtype)
        launches = []
        for pixels in _chunks(geometry, chunk):
            launches.append(_unroll(geometry, pixels, columns))
            launches.append(_multiply(tiling, splits, pixels, columns))
        name = f"im2col {tiling.tile}"
        yield make_candidate(
            geometry, name, launches, splits, _statistics(tiling), cycles, (columns,)
        )


def _chunks(geometry: ConvGeometry, size: int) -> list[range]:
    """At least one, as an empty batch still has gradients."""
    pixels = range(geometry.pixels)
    return [pixels[first : first + size] for first in range(0, len(pixels) or 1, size)]


def _pitch(geometry: ConvGeometry) -> int:
    return round_up(geometry.window, 16 // geometry.problem.dtype.itemsize)


def _chunk_size(tiling: Tiling) -> int:
    """The most pixels, in whole tiles, whose patches fit in the half that splits leave."""
    geometry = tiling.geometry
    room = geometry.arch.max_workspace // 2 - _statistics(tiling).nbytes - 3 * ALIGNMENT
    unit = tiling.tile.k if geometry.kind == "wgrad" else tiling.tile.rows
    unit_bytes = unit * geometry.parts * _pitch(geometry) * geometry.problem.dtype.itemsize
    return max(0, min(room // unit_bytes, ceil_div(_MAX_COLUMN_BYTES, unit_bytes))) * unit


def _statistics(tiling: Tiling) -> ReductionTrees:
    return tiling.geometry.statistics(tiling.tile.rows, tiling.tile.cols)


def _unroll(geometry: ConvGeometry, pixels: range, columns: Operand) -> Launch:
    chunks = len(pixels) * columns.shape[-1] * columns.dtype.itemsize // 16
    return geometry.launch(
        "im2col:im2col",
        (*geometry.constants(columns.size), _IM2COL_THREADS),
        (geometry.arguments(ReductionTrees(), ReductionTrees(), pixels), Pointer(columns.name)),
        (ceil_div(chunks, _IM2COL_THREADS) * geometry.parts,),
        _IM2COL_THREADS,
    )


def _multiply(
    tiling: Tiling, splits: ReductionTrees, pixels: range, columns: Operand | None
) -> Launch:
    geometry, tile = tiling.geometry, tiling.tile
    work = tiling.work(len(pixels))
    return geometry.launch(
        "implicit:conv_gemm",
        (
            *geometry.constants(splits.nbytes, columns.size if columns else 0),
            tile,
            splits.fan_in,
            tiling.unrolled,
        ),
        (
            geometry.arguments(splits, _statistics(tiling), pixels),
            columns and Pointer(columns.name),
        ),
        (work.tiles, splits.leaves),
        tile.threads,
        tiling.shared,
        mma_terms=work.mma_terms(splits),
    )
