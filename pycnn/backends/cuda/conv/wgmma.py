"""Plans for kernels/cuda/conv/wgmma.cu."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import prod
from typing import NamedTuple

from pycnn.backends.cuda.conv import cost
from pycnn.backends.cuda.conv.candidate import Candidate, make_candidate
from pycnn.backends.cuda.conv.geometry import Box, ConvGeometry
from pycnn.backends.cuda.conv.reduction_tree import ReductionTrees
from pycnn.backends.cuda.tensor_map import TensorMap
from pycnn.backends.plan import Pointer, ceil_div, round_up
from pycnn.dtypes import HALVES
from pycnn.problems import ConvDgrad, ConvWgrad, Part, Reduce, Shape

THREADS = 384
_REGISTERS = 168  # the mean of what the kernel's three warpgroups ask for
_PANEL = 64
_STAGED_BYTES, _HEADER_BYTES = 32768, 1024
_MAX_STAGES = 6
_RATE = 2048  # multiply-adds per cycle of an SM
# TMA's limits.
_MAX_STRIDE, _MAX_BOX_SIDE, _MAX_IMAGES, _MAX_IMAGE_BYTES = 8, 256, 2**30, 2**40

# Rows and columns. The flat one is for wgrad with few filters.
TILES = ((128, 256), (256, 128), (128, 128), (256, 64), (128, 64), (64, 256))


class WgmmaTile(NamedTuple):
    rows: int
    cols: int
    stages: int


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
        height, width = _extents(geometry)
        for rows, cols in TILES:
            half_empty = rows >= max(2 * height, 256) or cols >= max(2 * width, 128)
            if not half_empty and (rows > _PANEL or geometry.kind == "wgrad"):
                yield _candidate(geometry, rows, cols)


def _extents(geometry: ConvGeometry) -> tuple[int, int]:
    """The rows and columns of each part's matrix product."""
    if geometry.kind == "wgrad":
        return geometry.result_channels, _window_panels(geometry) * _PANEL
    return geometry.pixels, geometry.result_channels


def _window_panels(geometry: ConvGeometry) -> int:
    return prod(axis.taps for axis in geometry.axes) * ceil_div(geometry.source_channels, _PANEL)


def _candidate(geometry: ConvGeometry, rows: int, cols: int) -> Candidate:
    arch, wgrad = geometry.arch, geometry.kind == "wgrad"
    geometry = geometry.boxed(_box(geometry, _PANEL if wgrad else rows))
    stage_bytes = (rows + cols) * _PANEL * 2
    beside = _STAGED_BYTES + _HEADER_BYTES
    tile = WgmmaTile(rows, cols, min((arch.shared_per_block - beside) // stage_bytes, _MAX_STAGES))

    tiles = prod(map(ceil_div, _extents(geometry), tile)) * geometry.parts
    steps = geometry.pixels // _PANEL if wgrad else geometry.mean_steps(_window_panels(geometry))
    filled = geometry.source_channels / round_up(geometry.source_channels, _PANEL)
    busy = max(
        rows * cols * _PANEL / _RATE,
        2 * stage_bytes / cost.SHARED_BYTES_PER_CYCLE,
        filled * stage_bytes / cost.L2_BYTES_PER_CYCLE,
    )
    work = cost.Work(
        tiles, steps, 1, busy, busy, rows * cols * 4, persistent=True, step_mma_terms=_PANEL
    )
    splits = work.best_splits(geometry, tree=False) if wgrad else ReductionTrees()
    statistics = geometry.statistics(rows, _STAGED_BYTES // 4 // rows)

    arguments = geometry.arguments(splits, statistics, range(geometry.pixels))
    launch = geometry.launch(
        "wgmma:conv_wgmma",
        (*geometry.constants(splits.nbytes), tile),
        (*_tensor_maps(geometry), arguments, tiles, splits.leaves),
        (min(tiles * splits.leaves, arch.sms),),
        THREADS,
        tile.stages * stage_bytes + beside,
        min_registers=_REGISTERS,
        mma_terms=work.mma_terms(splits),
    )
    name = f"wgmma {rows}x{cols} boxes {geometry.box}"
    return make_candidate(
        geometry, name, [launch], splits, statistics, work.cycles(splits, geometry)
    )


def _box(geometry: ConvGeometry, pixels: int) -> Box:
    """The box that overhangs least; among equals, the one with the longest runs in memory."""
    sides = [
        [2**i for i in range(9) if least <= 2**i <= _MAX_BOX_SIDE // axis.stride]
        for least, axis in zip(geometry.box[1:], geometry.axes, strict=True)
    ]
    boxes = (Box(pixels // (r * c), r, c) for r, c in product(*sides) if r * c <= pixels)
    extents = geometry.shape.n, *(axis.positions for axis in geometry.axes)
    return min(boxes, key=lambda box: (prod(map(round_up, extents, box)), -box.cols, -box.rows))


def _tensor_maps(geometry: ConvGeometry) -> tuple[TensorMap, TensorMap]:
    shape, box = geometry.shape, geometry.box

    def mapped(name: str, dims: Shape, extents: Shape, steps: Shape = (1,) * 5) -> TensorMap:
        strides = tuple(2 * prod(dims[:rank]) for rank in range(1, 5))
        return TensorMap(Pointer(name), geometry.problem.dtype, dims, strides, extents, steps, 128)

    def images(name: str, down: int, across: int) -> TensorMap:
        n, height, width, channels = shape.x if name == "x" else shape.y
        dims = channels // shape.groups, shape.groups, width, height, n
        extents = _PANEL, 1, box.cols * across, box.rows * down, box.images
        return mapped(name, dims, extents, (1, 1, across, down, 1))

    windows = images(
        "dy" if geometry.kind == "dgrad" else "x", *(axis.stride for axis in geometry.axes)
    )
    if geometry.kind == "wgrad":
        return windows, images("dy", 1, 1)
    dims = shape.group_c, shape.window.taps, shape.group_k, shape.groups, 1
    return windows, mapped("w", dims, (_PANEL, 1, _PANEL, 1, 1))
