"""Plans for direct convolution."""

from math import prod

from pycnn.backends.cpu.conv.division import Panels, divide
from pycnn.backends.cpu.conv.phases import (
    PACKED,
    Filters,
    Phase,
    Taps,
    gradient_images,
    input_images,
    packed_phases,
    phased_conv,
)
from pycnn.backends.cpu.target import Plan, Target
from pycnn.backends.plan import ceil_div
from pycnn.problems import Conv, ConvDgrad, ConvWgrad, Operand, Window

# A band's input stays in the second-level cache, beside a panel of weights.
_BAND_BYTES = 128 << 10
_MAX_PIXELS, _MIN_PIXELS = 1024, 120
# The weight gradient reads a band's dy once for every few weights, so it wants the first level.
_GRADIENT_BYTES = 32 << 10
# A longer row gains little from being one tap, and would be packed in several pieces.
_MAX_ROW = 64
# Copying a band only to spread it over the cache pays if each value is in more products than this.
_SPREAD_USES = 64


def vector_work(target: Target, pixels: int, taps: int, panels: Panels) -> float:
    """Vector multiply-adds, and a few more for each result."""
    return (
        pixels
        * (taps * panels.channels / target.depth + 8)
        * panels.number
        * panels.width
        / target.lanes
    )


def _band_pixels(target: Target, window: Window, channels: int) -> int:
    pixel_bytes = channels * target.stored.itemsize * window.rows.stride * window.cols.stride
    return max(_MIN_PIXELS, min(_MAX_PIXELS, _BAND_BYTES // pixel_bytes))


def _by_whole_rows(phase: Phase, window: Window, target: Target) -> Phase:
    """Each row of taps as one, where a lane for an odd channel would be half empty."""
    filters, (rows, columns) = phase.filters, phase.filters.taps
    run = columns * filters.channels
    contiguous = filters.groups == 1 and window.cols.dilation == 1 and columns > 1
    if not contiguous or filters.channels % target.depth == 0 or run > _MAX_ROW:
        return phase
    merged = filters._replace(taps=(rows, 1), channels=run, overlaps=run % target.depth > 0)
    return phase._replace(filters=merged, cols=Taps(1))


def _sharing_lanes(filters: Filters, target: Target, depth: int) -> Filters:
    """Small groups fill a vector together, if one vector of the input holds their channels."""
    together, spare = divmod(target.lanes, filters.filters)
    fits = (together - 1) * ceil_div(filters.channels, depth) < target.lanes
    return filters._replace(shares_lanes=min(filters.groups, together) > 1 and fits and not spare)


def plan(problem: Conv | ConvDgrad, target: Target) -> Plan:
    source, window, phases, epilogue, layout = phased_conv(problem)
    if isinstance(problem, Conv):
        phases = [_by_whole_rows(phases[0], window, target)]
    phases = [
        each._replace(filters=_sharing_lanes(each.filters, target, target.depth)) for each in phases
    ]
    panels = phases[0].filters.panels(target)
    taps = sum(prod(phase.filters.taps) for phase in phases)
    work = vector_work(target, source.number * prod(window.out), taps, panels)
    pixels = max(_MIN_PIXELS, _band_pixels(target, window, source.channels) // len(phases))
    division, grid = divide(
        target.threads_for(work),
        source.number,
        window,
        panels.number,
        pixels,
        multiple=2 if epilogue.mask else 1,
    )
    packing, packed, scratch = packed_phases(phases, target)
    args = source, window, division, packed, panels, epilogue, layout
    convolve = target.launch("direct", *args, threads=grid.threads)
    return Plan("direct", (*packing, convolve), (scratch,))


def plan_wgrad(problem: ConvWgrad, target: Target) -> Plan:
    shape = problem.shape
    filters = _sharing_lanes(Filters.stored("dw", shape), target, depth=1)
    panels = filters.panels(target)
    pixels = min(
        _band_pixels(target, shape.window, shape.c * target.depth),
        _GRADIENT_BYTES // (panels.width * target.real.itemsize),
    )
    threads = target.threads_for(vector_work(target, prod(shape.y[:3]), shape.window.taps, panels))
    images = ceil_div(shape.n, target.depth)  # those that share lanes count as one
    division, grid = divide(threads, images, shape.window, panels.number, pixels, panel_pixels=24)
    uses = shape.window.taps * shape.group_c * shape.k / grid.filter_splits / (shape.c + shape.k)
    # A 16-bit band is copied anyway. Short vectors come back to each line of the cache more often.
    spread = target.depth > 1 or (target.lanes < 16 and uses > _SPREAD_USES)
    x, dy = input_images(shape), gradient_images(problem)
    args = x, shape.window, division, dy, panels, PACKED, spread
    return Plan(
        "direct",
        (
            target.launch("direct_wgrad", *args, threads=grid.threads),
            filters.unpack(target, grid.pixel_splits),
        ),
        (Operand(PACKED.name, (grid.pixel_splits, filters.packed_size(target)), target.real),),
    )
