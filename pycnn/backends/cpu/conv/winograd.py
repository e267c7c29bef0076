"""Plans for Winograd convolution."""

from math import prod
from typing import NamedTuple

from pycnn.backends.cpu.conv.direct import vector_work
from pycnn.backends.cpu.conv.division import Division, Grid, Panels, divide
from pycnn.backends.cpu.conv.phases import (
    PACKED,
    Filters,
    gradient_images,
    input_images,
    packed_phases,
    phased_conv,
)
from pycnn.backends.cpu.target import Launch, Plan, Target
from pycnn.backends.plan import Pointer, ceil_div
from pycnn.dtypes import float64, int16, uint8
from pycnn.problems import Conv, ConvDgrad, ConvShape, ConvWgrad, Operand, Window

POINTS = 6
_PRODUCTS = POINTS * POINTS
_LINE_BYTES = 64  # which follow each transformed matrix
_TRANSFORMED, _QUANTA = Pointer("transformed"), Pointer("quanta")
_PARTIALS, _NOISE, _UNCLEAR = Pointer("partials"), Pointer("noise"), Pointer("unclear")
# Each run of cells streams all the transformed weights, which takes as long as _WEIGHT_CELLS more
# cells would; a longer run's own transforms would leave the second-level cache.
_RUN_CELLS, _WEIGHT_CELLS = 64, 10


class Weights(NamedTuple):
    packed: Pointer
    transformed: Pointer | None = None
    quanta: Pointer | None = None


class Partials(NamedTuple):
    dw: Pointer
    others: Pointer | None
    number: int
    size: int


def unsupported_reason(shape: ConvShape) -> str | None:
    if shape.window.kernel not in ((3, 3), (5, 5)):
        return f"it takes 3x3 and 5x5 filters, not {shape.window.kernel}"
    if any(axis.stride != 1 or axis.dilation != 1 for axis in shape.window):
        return "it needs a stride and a dilation of 1"
    if Filters.stored("w", shape).depthwise:
        return "a depthwise layer has no sum over channels to save work on"
    return None


def patches_of(window: Window) -> Window:
    """The 6x6 patches of input, one for each cell of outputs."""
    side = POINTS + 1 - window.rows.taps
    return Window(
        *(axis._replace(out=ceil_div(axis.out, side), taps=POINTS, stride=side) for axis in window)
    )


def _divide(
    target: Target, images: int, patches: Window, panels: Panels, cells: int
) -> tuple[Division, Grid]:
    threads = target.threads_for(vector_work(target, images * prod(patches.out), _PRODUCTS, panels))
    return divide(
        threads, images, patches, panels.number, cells, panel_pixels=_WEIGHT_CELLS, staging=0.3
    )


def _run_cells(division: Division, patches: Window, most: int) -> int:
    return min(most, division.images * division.rows * patches.cols.out)


def _transformed(
    panels: Panels, taps: int, target: Target
) -> tuple[Weights, list[Launch], list[Operand]]:
    """All the packed weights transformed ahead of the products, with the launches and scratch."""
    size = _PRODUCTS * (
        panels.tap_size(target.depth) + panels.number * _LINE_BYTES // target.stored.itemsize
    )
    quanta, threads = _QUANTA if target.depth > 1 else None, target.threads_for(size)
    args = PACKED, quanta, _TRANSFORMED, panels
    launches = [target.launch(f"winograd_weights_{taps}", *args, threads=threads)]
    scratch = [Operand(_TRANSFORMED.name, (size,), int16 if quanta else target.real)]
    if quanta:
        measuring = PACKED, taps * taps, quanta, panels
        launches.insert(0, target.launch("filter_quanta", *measuring, threads=threads))
        scratch.append(Operand(quanta.name, (panels.number, panels.width), target.real))
    return Weights(PACKED, _TRANSFORMED, quanta), launches, scratch


def plan(problem: Conv | ConvDgrad, target: Target) -> Plan:
    source, window, phases, epilogue, layout = phased_conv(problem)
    panels, patches, taps = phases[0].filters.panels(target), patches_of(window), window.rows.taps
    packing, _, packed = packed_phases(phases, target)
    division, grid = _divide(target, source.number, patches, panels, _RUN_CELLS)
    cells = _run_cells(division, patches, _RUN_CELLS)
    used_once = cells == source.number * prod(patches.out) and not target.fixed_weights
    weights, transforming, scratch = (
        (Weights(PACKED), [], []) if used_once else _transformed(panels, taps, target)
    )
    args = (source, patches, division, cells, weights, panels, epilogue, layout, *window.out)
    products = target.launch(f"winograd_{taps}", *args, threads=grid.threads)
    return Plan("winograd", (*packing, *transforming, products), (packed, *scratch))


def plan_wgrad(problem: ConvWgrad, target: Target) -> Plan:
    shape, taps = problem.shape, problem.shape.window.rows.taps
    panels = Filters.stored("dw", shape).panels(target)
    patches, most = patches_of(shape.window), _RUN_CELLS * target.depth
    division, grid = _divide(target, shape.n, patches, panels, most)
    splits, size, quantised = grid.pixel_splits, prod(shape.w), target.depth > 1
    partials = Partials(Pointer("dw"), _PARTIALS if splits > 1 else None, splits, size)
    args = (input_images(shape), patches, division, gradient_images(problem), panels, partials)
    own = _run_cells(division, patches, most), _NOISE if quantised else None
    launches = [target.launch(f"winograd_wgrad_{taps}", *args, *own, threads=grid.threads)]
    scratch, threads = [], target.threads_for(splits * size)
    if quantised:
        scratch += [
            Operand(_NOISE.name, (grid.threads, shape.k + shape.c, 2), float64),
            Operand(_UNCLEAR.name, (shape.k + shape.c,), uint8),
        ]
        finding = partials, taps * taps, panels, _NOISE, grid.threads, _UNCLEAR
        launches += [
            target.launch("find_unclear", *finding, threads=threads),
            target.launch(f"winograd_redo_{taps}", *args, _UNCLEAR, threads=grid.threads),
        ]
    if splits > 1:
        scratch.append(Operand(_PARTIALS.name, (splits - 1, size), target.real))
        launches.append(target.launch("sum_partials", partials, threads=threads))
    return Plan("winograd", tuple(launches), tuple(scratch))
