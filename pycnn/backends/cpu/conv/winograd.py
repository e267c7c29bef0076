"""Plans for Winograd convolution."""

from math import prod

from pycnn.backends.cpu.conv.direct import vector_work
from pycnn.backends.cpu.conv.division import Division, Grid, Panels, divide
from pycnn.backends.cpu.conv.phases import (
    PACKED,
    Filters,
    gradient_images,
    input_images,
    phased_conv,
)
from pycnn.backends.cpu.target import Plan, Target
from pycnn.backends.plan import Pointer, ceil_div
from pycnn.problems import Conv, ConvDgrad, ConvShape, ConvWgrad, Operand, Window

POINTS = 6
_PRODUCTS = POINTS * POINTS
_TRANSFORMED = Pointer("transformed")
# Each run of cells streams all the transformed weights, which takes as long as _WEIGHT_CELLS more
# cells would; a longer run's own transforms would leave the second-level cache.
_RUN_CELLS, _WEIGHT_CELLS = 64, 10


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


def _divide(target: Target, images: int, patches: Window, panels: Panels) -> tuple[Division, Grid]:
    threads = target.threads_for(vector_work(target, images * prod(patches.out), _PRODUCTS, panels))
    return divide(
        threads, images, patches, panels.number, _RUN_CELLS, panel_pixels=_WEIGHT_CELLS, staging=0.3
    )


def plan(problem: Conv | ConvDgrad, target: Target) -> Plan:
    source, window, ((filters, *_),), epilogue, layout = phased_conv(problem)
    panels, patches, taps = filters.panels(target), patches_of(window), window.rows.taps
    division, grid = _divide(target, source.number, patches, panels)
    out = [size // 2 if epilogue.mask else size for size in window.out]
    args = (source, patches, division, _RUN_CELLS, _TRANSFORMED, panels, epilogue, layout, *out)
    size = _PRODUCTS * panels.tap_size
    return Plan(
        "winograd",
        (
            filters.pack(target),
            target.launch(
                f"winograd_weights_{taps}",
                PACKED,
                _TRANSFORMED,
                panels,
                threads=target.threads_for(size),
            ),
            target.launch(f"winograd_{taps}", *args, threads=grid.threads),
        ),
        (
            Operand(PACKED.name, (filters.packed_size(target),), target.real),
            Operand(_TRANSFORMED.name, (size,), target.real),
        ),
    )


def plan_wgrad(problem: ConvWgrad, target: Target) -> Plan:
    shape, filters = problem.shape, Filters.stored("dw", problem.shape)
    panels, patches, taps = filters.panels(target), patches_of(shape.window), filters.taps[0]
    division, grid = _divide(target, shape.n, patches, panels)
    args = (
        input_images(shape),
        patches,
        division,
        _RUN_CELLS,
        gradient_images(problem),
        panels,
        _TRANSFORMED,
    )
    size = grid.pixel_splits * _PRODUCTS * panels.tap_size
    return Plan(
        "winograd",
        (
            target.launch(f"winograd_wgrad_{taps}", *args, threads=grid.threads),
            target.launch(
                f"winograd_taps_{taps}",
                _TRANSFORMED,
                grid.pixel_splits,
                PACKED,
                panels,
                threads=target.threads_for(size),
            ),
            filters.unpack(target, 1),
        ),
        (
            Operand(PACKED.name, (filters.packed_size(target),), target.real),
            Operand(_TRANSFORMED.name, (size,), target.real),
        ),
    )
