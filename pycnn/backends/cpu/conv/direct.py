"""Plans for direct convolution."""

from pycnn.backends.cpu.conv.division import Panels, divide
from pycnn.backends.cpu.conv.sweep import (
    PACKED,
    Filters,
    Sweep,
    gradient_images,
    input_images,
    sweeps,
)
from pycnn.backends.cpu.target import Launch, Plan, Target
from pycnn.problems import Conv, ConvDgrad, ConvWgrad, Operand, Window

# A band's input stays in the second-level cache, beside a panel of weights.
_BAND_BYTES = 128 << 10
_MOST_PIXELS, _FEWEST_PIXELS = 1024, 120
# The weight gradient reads a band's dy once for every few weights, so it wants the first level.
_GRADIENT_BYTES = 32 << 10


def vector_work(target: Target, images: int, window: Window, panels: Panels) -> float:
    """Vector multiply-adds, and a few more for each result."""
    per_pixel = (window.taps * panels.channels + 8) * panels.number * panels.width / target.lanes
    return images * window.rows.out * window.cols.out * per_pixel


def _band_pixels(target: Target, window: Window, channels: int) -> int:
    pixel_bytes = channels * target.real.itemsize * window.rows.stride * window.cols.stride
    return max(_FEWEST_PIXELS, min(_MOST_PIXELS, _BAND_BYTES // pixel_bytes))


def plan(problem: Conv | ConvDgrad, target: Target) -> Plan:
    phases = list(sweeps(problem))
    launches = tuple(launch for sweep in phases for launch in _launches(sweep, target))
    size = max(sweep.filters.packed_size(target) for sweep in phases)
    return Plan("direct", launches, (Operand(PACKED.name, (size,), target.real),))


def _launches(sweep: Sweep, target: Target) -> tuple[Launch, Launch]:
    source, window, filters, epilogue, layout = sweep
    panels = filters.panels(target)
    division, grid = divide(
        target.threads_for(vector_work(target, source.number, window, panels)),
        source.number,
        window,
        panels.number,
        _band_pixels(target, window, source.channels),
        multiple=2 if epilogue.mask else 1,
    )
    args = (source, window, division, PACKED, panels, epilogue, layout)
    return filters.pack(target), target.launch("direct", *args, threads=grid.threads)


def plan_wgrad(problem: ConvWgrad, target: Target) -> Plan:
    shape, filters = problem.shape, Filters.stored("dw", problem.shape)
    panels = filters.panels(target)
    pixels = min(
        _band_pixels(target, shape.window, shape.c),
        _GRADIENT_BYTES // (panels.width * target.real.itemsize),
    )
    threads = target.threads_for(vector_work(target, shape.n, shape.window, panels))
    division, grid = divide(threads, shape.n, shape.window, panels.number, pixels, panel_pixels=24)
    args = (input_images(shape), shape.window, division, gradient_images(problem), panels, PACKED)
    return Plan(
        "direct",
        (
            target.launch("direct_wgrad", *args, threads=grid.threads),
            filters.unpack(target, grid.splits),
        ),
        (Operand(PACKED.name, (grid.splits, filters.packed_size(target)), target.real),),
    )
