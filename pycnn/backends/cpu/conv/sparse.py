"""Plans for the gradients that work from a max pool's mask and skip its zeros."""

from math import prod

from pycnn.backends.cpu.conv.division import Panels, divide
from pycnn.backends.cpu.conv.phases import (
    PACKED,
    Packing,
    gradient_images,
    input_images,
    pooled_part,
)
from pycnn.backends.cpu.epilogue import epilogue_of
from pycnn.backends.cpu.target import Plan, Target
from pycnn.backends.plan import Pointer, round_up
from pycnn.problems import ConvDgrad, ConvShape, ConvWgrad, Operand

# Every multiply-add loads from the band, so it has to stay in the first-level cache.
_BAND_BYTES = 28 << 10


def applies(shape: ConvShape) -> bool:
    offsets_fit = max(prod(shape.w), prod(shape.x[1:])) < 2**26  # they are 32-bit, after padding
    return shape.groups == 1 and shape.window.cols.dilation == 1 and offsets_fit


def filter_vectors(shape: ConvShape, target: Target) -> int:
    r, s = shape.window.kernel
    return r * round_up(s * shape.c, target.lanes) // target.lanes


def _padded_rows(shape: ConvShape, target: Target) -> tuple[Packing, int]:
    """The Packing that pads each filter row to whole vectors, and the size of the result."""
    r, s = shape.window.kernel
    run = s * shape.c
    panels = Panels(1, run, shape.k * r, round_up(run, target.lanes))
    return Packing(panels, 1, 1, 0, 1, 0, 0, run), panels.tap_size()


def _threads(shape: ConvShape, target: Target) -> int:
    return target.threads_for(prod(shape.pool.y) * (filter_vectors(shape, target) + 4))


def plan(problem: ConvDgrad, target: Target) -> Plan:
    shape = problem.shape
    packing, size = _padded_rows(shape, target)
    args = (
        gradient_images(problem),
        pooled_part(shape.window),
        shape.c,
        PACKED,
        epilogue_of(problem),
    )
    return Plan(
        "direct, sparse",
        (
            target.launch(
                "pack_reals", Pointer("w"), PACKED, packing, threads=target.threads_for(size)
            ),
            target.launch("sparse_dgrad", *args, threads=min(shape.n, _threads(shape, target))),
        ),
        (Operand(PACKED.name, (size,), target.real),),
    )


def plan_wgrad(problem: ConvWgrad, target: Target) -> Plan:
    shape, window = problem.shape, pooled_part(problem.shape.window)
    packing, size = _padded_rows(shape, target)
    pixels = max(128, min(1024, _BAND_BYTES // (shape.c * target.stored.itemsize)))
    division, grid = divide(
        _threads(shape, target), shape.n, window, shape.k, pixels, multiple=2, staging=2
    )
    args = (input_images(shape), window, division, gradient_images(problem), PACKED)
    return Plan(
        "direct, sparse",
        (
            target.launch("sparse_wgrad", *args, threads=grid.threads),
            target.launch(
                "unpack",
                PACKED,
                grid.pixel_splits,
                Pointer("dw"),
                packing,
                threads=target.threads_for(grid.pixel_splits * size),
            ),
        ),
        (Operand(PACKED.name, (grid.pixel_splits, size), target.real),),
    )
