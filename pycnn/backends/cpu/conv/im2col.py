"""Plans for convolution as im2col and a matrix product. A pointwise layer is just the product."""

from collections.abc import Iterator
from typing import NamedTuple

from pycnn.backends.cpu.conv.division import Panels, best_grid
from pycnn.backends.cpu.epilogue import EpilogueArgs, epilogue_of
from pycnn.backends.cpu.planner import conversion, plan_for
from pycnn.backends.cpu.structs import Layout, Strides
from pycnn.backends.cpu.target import Launch, Plan, Target
from pycnn.backends.plan import Pointer, ceil_div
from pycnn.problems import Conv, ConvDgrad, ConvShape, ConvWgrad, Operand, Window

# A chunk's windows are written and read again while they are in each thread's cache. Chunks grow
# beyond that to keep the launches few, but the workspace stays within one row of the cap.
_CHUNK_BYTES, _MAX_CHUNKS, WORKSPACE_CAP = 384 << 10, 256, 64 << 20
# Packing a slice of b takes as long as multiplying this many rows by it.
_PACKING_ROWS = 8
# A row that several threads share crosses between their caches, at this share of a panel's time.
_SHARED_ROW = 0.6
_WINDOWS = Pointer("windows")


class Matrices(NamedTuple):
    """One for each group."""

    start: Pointer
    group_stride: int
    strides: Strides

    @property
    def transposed(self) -> "Matrices":
        return self._replace(strides=Strides(self.strides.column, self.strides.row))


class Unfolding(NamedTuple):
    window: Window
    groups: int
    channels: int  # of one group


class _Chunk(NamedTuple):
    """Some rows of outputs, counted across images, as the rows of two matrices."""

    first_line: int
    lines: int
    pixels: int
    windows: Matrices
    outputs: Matrices


def fuses(problem: Conv | ConvDgrad | ConvWgrad) -> bool:
    """A pool needs whole windows in a tile; the rest needs one launch to write all the result."""
    if isinstance(problem, Conv):
        fused = problem.epilogue
        placed = fused.dropout or fused.statistics or len(problem.operands) > 3 + fused.bias
        return not fused.pool and (problem.shape.pointwise or not placed)
    activated = isinstance(problem, ConvDgrad) and problem.activation_grad
    return not problem.pooled and (problem.shape.pointwise or not activated)


def plan(problem: Conv | ConvDgrad | ConvWgrad, target: Target) -> Plan:
    shape = problem.shape
    gemm_k = shape.window.taps * shape.group_c
    w = Matrices(Pointer("w"), shape.group_k * gemm_k, Strides(gemm_k))
    chunks = list(_chunks(shape, target, "y" if isinstance(problem, Conv) else "dy"))
    launches: list[Launch] = []

    def gemm(
        a: Matrices,
        b: Matrices,
        c: Matrices,
        size: tuple[int, int, int],
        epilogue: EpilogueArgs | None = None,
        add: bool = False,
    ) -> None:
        """Without an epilogue, c takes the sums as they are."""
        rows, columns, length = size
        panels = Panels.of(target, shape.groups, columns, length)
        threads = target.threads_for((rows + _PACKING_ROWS) * panels.tap_size() / target.lanes)
        layout = Layout(c.group_stride, c.strides.row, 0)
        if isinstance(problem, Conv) and rows <= _PACKING_ROWS:
            launches.append(
                target.launch("dots", a, b, rows, panels, epilogue, layout, threads=threads)
            )
            return
        grid = best_grid(threads, rows, panels.number, _PACKING_ROWS, _SHARED_ROW)
        nothing = EpilogueArgs(c.start, columns * shape.groups)
        as_summed = epilogue is None or (epilogue == nothing and target.stored == target.real)
        outputs = (nothing._replace(y=None), c.start) if as_summed else (epilogue, None)
        args = (a, b, rows, panels, grid.filter_splits, *outputs, layout, add)
        launches.append(target.launch("gemm", *args, threads=grid.threads))

    def rearrange(kernel: str, source: Pointer, result: Pointer, chunk: _Chunk) -> None:
        if not shape.pointwise:
            args = (
                source,
                result,
                Unfolding(shape.window, shape.groups, shape.group_c),
                *chunk[:2],
            )
            threads = target.threads_for(chunk.pixels * chunk.windows.strides.row)
            launches.append(target.launch(kernel, *args, threads=threads))

    # Overlapping windows are added up before dx is rounded to 16 bits.
    sums, narrow = Operand("sums", shape.x, target.real), target.stored != target.real
    for chunk in chunks:
        first, _, pixels, windows, outputs = chunk
        if isinstance(problem, ConvDgrad):
            epilogue = epilogue_of(problem) if shape.pointwise else None
            gemm(outputs, w, windows, (pixels, gemm_k, shape.group_k), epilogue)
            rearrange("col2im", _WINDOWS, Pointer(sums.name if narrow else "dx"), chunk)
            continue
        rearrange("im2col", Pointer("x"), _WINDOWS, chunk)
        if isinstance(problem, Conv):
            epilogue = epilogue_of(problem)._replace(y=outputs.start)
            gemm(windows, w.transposed, outputs, (pixels, shape.group_k, gemm_k), epilogue)
        else:
            dw = w._replace(start=Pointer("dw"))
            gemm(outputs.transposed, windows, dw, (shape.group_k, gemm_k, pixels), add=first > 0)

    if shape.pointwise:
        return Plan("im2col", tuple(launches))
    dtype = target.real if isinstance(problem, ConvDgrad) else target.stored
    scratch = [Operand(_WINDOWS.name, (chunks[0].pixels, shape.groups, gemm_k), dtype)]
    if isinstance(problem, ConvDgrad) and narrow:
        rounding = conversion(sums, problem.operand("dx"))
        plan = plan_for(rounding.problem, target)
        launches += [launch.renamed(rounding.aliases) for launch in plan.launches]
        scratch.append(sums)
    return Plan("im2col", tuple(launches), tuple(scratch))


def _chunks(shape: ConvShape, target: Target, outputs: str) -> Iterator[_Chunk]:
    (height, width), gemm_k = shape.window.out, shape.window.taps * shape.group_c
    total = step = shape.n * height
    if not shape.pointwise:
        line_bytes = width * shape.groups * gemm_k * target.real.itemsize
        # Whole images for each thread if the cap allows, as col2im cannot share one out.
        images = max(_CHUNK_BYTES // (height * line_bytes), ceil_div(shape.n, _MAX_CHUNKS), 1)
        step = max(1, min(images * height * target.threads, WORKSPACE_CAP // line_bytes))
    windows = Matrices(
        Pointer("x") if shape.pointwise else _WINDOWS, gemm_k, Strides(shape.groups * gemm_k)
    )
    for first in range(0, total, step):
        lines = min(step, total - first)
        results = Matrices(
            Pointer(outputs, first * width * shape.k), shape.group_k, Strides(shape.k)
        )
        yield _Chunk(first, lines, lines * width, windows, results)
