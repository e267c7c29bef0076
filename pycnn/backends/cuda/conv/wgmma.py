"""Plans for kernels/cuda/conv/wgmma.cu."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, islice
from math import prod
from operator import attrgetter, mul

from pycnn.backends.cuda.conv.candidate import Candidate, make_candidate
from pycnn.backends.cuda.conv.geometry import ConvGeometry
from pycnn.backends.cuda.conv.wgmma_tiles import PANEL, WARPGROUP, Tiling, box_steps, tilings
from pycnn.backends.cuda.tensor_map import TensorMap
from pycnn.backends.plan import Pointer
from pycnn.dtypes import HALVES
from pycnn.problems import ConvDgrad, ConvWgrad, Part, Reduce, Shape

_REGISTERS = 168  # the mean of what the kernel's three warpgroups ask for
# TMA's limits.
_MAX_STRIDE, _MAX_IMAGES, _MAX_IMAGE_BYTES = 8, 2**30, 2**40
# A second size is offered if it is this much wider or narrower than the best.
_DISTINCT = 1.3


def unsupported_reason(geometry: ConvGeometry) -> str | None:
    """Why these kernels cannot take the pass, if they cannot."""
    shape, dtype = geometry.shape, geometry.problem.dtype
    strides = tuple(axis.stride for axis in shape.window)
    image_bytes = max(prod(shape.x[1:]), prod(shape.y[1:])) * dtype.itemsize
    needs = {
        f"a Hopper GPU (sm_90a), not {geometry.arch.name}": geometry.arch.name == "sm_90a",
        f"bfloat16 or float16, not {dtype}": dtype in HALVES,
        f"a group's channels and filters in eights, not {shape.group_c} and {shape.group_k}": (
            shape.group_c % 8 == shape.group_k % 8 == 0
        ),
        f"strides up to {_MAX_STRIDE}, not {strides}": max(strides) <= _MAX_STRIDE,
        f"up to {_MAX_IMAGES} images, each under {_MAX_IMAGE_BYTES} bytes": (
            shape.n <= _MAX_IMAGES and image_bytes < _MAX_IMAGE_BYTES
        ),
    }
    return next((f"needs {need}" for need, met in needs.items() if not met), None)


def candidates(geometry: ConvGeometry) -> Iterator[Candidate]:
    """TMA only copies, so it leaves unpooling and db to kernels of their own."""
    problem, shape = geometry.problem, geometry.problem.shape
    if isinstance(problem, ConvDgrad | ConvWgrad) and problem.pooled:
        unpool, rest = problem.parts()
        for found in candidates(ConvGeometry.of(replace(problem, pooled=False), geometry.arch)):
            yield found.among(geometry, (unpool, rest), rest.problem)
    elif isinstance(problem, ConvWgrad) and problem.bias:
        weights = replace(problem, bias=False)
        total = Reduce(1, prod(shape.y[:3]), shape.k, problem.dtype, "sum")
        parts = Part(weights, {}), Part(total, {"x": "dy", "y": "db"})
        for found in candidates(ConvGeometry.of(weights, geometry.arch)):
            yield found.among(geometry, parts, weights)
    else:
        yield from map(candidate, _likeliest(geometry))


def _likeliest(geometry: ConvGeometry) -> list[Tiling]:
    """The best size of each form, and for the best form a second one."""
    cycles = attrgetter("cycles")
    forms = [sorted(sizes, key=cycles) for sizes in tilings(geometry) if sizes]
    if not forms:  # with large strides, a box of whole pool windows spans too much
        return []
    best, *others = min(forms, key=lambda sizes: sizes[0].cycles)
    distinct = (each for each in others if not 1 / _DISTINCT < each.cols / best.cols < _DISTINCT)
    return [*(sizes[0] for sizes in forms), *islice(distinct, 1)]


def candidate(tiling: Tiling) -> Candidate:
    geometry, splits, statistics = tiling.geometry, tiling.splits, tiling.statistics
    arguments = geometry.arguments(splits, statistics, range(geometry.pixels))
    launch = geometry.launch(
        "wgmma:conv_wgmma",
        (*geometry.constants(splits.nbytes), tiling.tile),
        (*_tensor_maps(tiling), arguments, tiling.tiles * splits.leaves),
        (tiling.blocks(splits.leaves),),
        3 * WARPGROUP,
        tiling.shared,
        min_registers=_REGISTERS,
        mma_terms=tiling.work.mma_terms(splits),
    )
    return make_candidate(geometry, str(tiling), [launch], splits, statistics, tiling.cycles)


def _tensor_maps(tiling: Tiling) -> tuple[TensorMap, TensorMap, TensorMap]:
    """Of A, of B and of the result; the last is a placeholder where threads store that."""
    geometry = tiling.geometry
    shape, box = geometry.shape, geometry.box

    def mapped(name: str, dims: Shape, strides: Shape, extents: Shape, steps: Shape) -> TensorMap:
        in_bytes = tuple(2 * stride for stride in strides)
        return TensorMap(Pointer(name), geometry.problem.dtype, dims, in_bytes, extents, steps, 128)

    def images(name: str, down: int = 1, across: int = 1, halo: int = 0) -> TensorMap:
        n, height, width, channels = shape.x if name.endswith("x") else shape.y
        dims = channels // shape.groups, shape.groups, width, n, height
        strides = dims[0], channels, height * width * channels, width * channels
        extents = PANEL, 1, box.cols * across, box.images, box.rows * down + halo
        return mapped(name, dims, strides, extents, (1, 1, across, 1, down))

    source, result = ("dy", "dx") if geometry.kind == "dgrad" else ("x", "y")
    down, across = box_steps(geometry.axes, box)
    windows = images(source, down, across, tiling.halo_rows)
    if geometry.kind == "wgrad":
        return images("dy"), windows, windows
    dims = shape.group_c, shape.window.taps, shape.group_k, shape.groups, 1
    weights = mapped("w", dims, tuple(accumulate(dims[:4], mul)), (PANEL, 1, PANEL, 1, 1), (1,) * 5)
    return weights, windows, windows if geometry.fused.pool else images(result)
