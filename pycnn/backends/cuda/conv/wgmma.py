"""Plans for kernels/cuda/conv/wgmma.cu."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import prod
from typing import NamedTuple

from pycnn.backends.cuda.conv import cost
from pycnn.backends.cuda.conv.fold import Forest
from pycnn.backends.cuda.conv.offer import Offer, offer
from pycnn.backends.cuda.conv.sweep import Box, Sweep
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
# The copy engine's limits.
_MAX_STRIDE, _MAX_BOX_SIDE, _MAX_IMAGES, _MAX_IMAGE_BYTES = 8, 256, 2**30, 2**40

# Rows and columns. The flat one is for wgrad with few filters.
TILES = ((128, 256), (256, 128), (128, 128), (256, 64), (128, 64), (64, 256))


class WgmmaTile(NamedTuple):
    rows: int
    cols: int
    stages: int


def obstacle(sweep: Sweep) -> str | None:
    """Why these kernels cannot take the pass, if they cannot."""
    shape, dtype = sweep.shape, sweep.problem.dtype
    strides = tuple(axis.stride for axis in shape.window)
    image_bytes = max(prod(shape.x[1:]), prod(shape.y[1:])) * dtype.itemsize
    needs = {
        f"a Hopper GPU (sm_90a), not {sweep.arch.name}": sweep.arch.name == "sm_90a",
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


def offers(sweep: Sweep) -> Iterator[Offer]:
    """The copy engine only copies, so it leaves unpooling and db to kernels of their own."""
    problem, shape = sweep.problem, sweep.problem.shape
    if isinstance(problem, ConvDgrad | ConvWgrad) and problem.pooled:
        unpool, rest = problem.parts()
        for found in offers(Sweep.of(replace(problem, pooled=False), sweep.arch)):
            yield found.among(sweep, (unpool, rest), rest.problem)
    elif isinstance(problem, ConvWgrad) and problem.bias:
        weights = replace(problem, bias=False)
        total = Reduce(1, prod(shape.y[:3]), shape.k, problem.dtype, "sum")
        parts = Part(weights, {}), Part(total, {"x": "dy", "y": "db"})
        for found in offers(Sweep.of(weights, sweep.arch)):
            yield found.among(sweep, parts, weights)
    else:
        height, width = _extents(sweep)
        for rows, cols in TILES:
            half_empty = rows >= max(2 * height, 256) or cols >= max(2 * width, 128)
            if not half_empty and (rows > _PANEL or sweep.kind == "wgrad"):
                yield _offer(sweep, rows, cols)


def _extents(sweep: Sweep) -> tuple[int, int]:
    """The rows and columns of each part's matrix product."""
    if sweep.kind == "wgrad":
        return sweep.result_channels, _window_panels(sweep) * _PANEL
    return sweep.pixels, sweep.result_channels


def _window_panels(sweep: Sweep) -> int:
    return prod(walk.taps for walk in sweep.walks) * ceil_div(sweep.source_channels, _PANEL)


def _offer(sweep: Sweep, rows: int, cols: int) -> Offer:
    arch, wgrad = sweep.arch, sweep.kind == "wgrad"
    sweep = sweep.boxed(_box(sweep, _PANEL if wgrad else rows))
    stage_bytes = (rows + cols) * _PANEL * 2
    beside = _STAGED_BYTES + _HEADER_BYTES
    tile = WgmmaTile(rows, cols, min((arch.shared_per_block - beside) // stage_bytes, _MAX_STAGES))

    tiles = prod(map(ceil_div, _extents(sweep), tile)) * sweep.parts
    steps = sweep.pixels // _PANEL if wgrad else sweep.mean_steps(_window_panels(sweep))
    filled = sweep.source_channels / round_up(sweep.source_channels, _PANEL)
    busy = max(
        rows * cols * _PANEL / _RATE,
        2 * stage_bytes / cost.SHARED_BYTES_PER_CYCLE,
        filled * stage_bytes / cost.L2_BYTES_PER_CYCLE,
    )
    work = cost.Work(
        tiles, steps, 1, busy, busy, rows * cols * 4, persistent=True, step_mma_terms=_PANEL
    )
    splits = work.best_splits(sweep, folded=False) if wgrad else Forest()
    statistics = sweep.statistics(rows, _STAGED_BYTES // 4 // rows)

    arguments = sweep.arguments(splits, statistics, range(sweep.pixels))
    launch = sweep.launch(
        "wgmma:conv_wgmma",
        (*sweep.constants(splits.nbytes), tile),
        (*_tensor_maps(sweep), arguments, tiles, splits.leaves),
        (min(tiles * splits.leaves, arch.sms),),
        THREADS,
        tile.stages * stage_bytes + beside,
        min_registers=_REGISTERS,
        mma_terms=work.mma_terms(splits),
    )
    name = f"wgmma {rows}x{cols} boxes {sweep.box}"
    return offer(sweep, name, [launch], splits, statistics, work.cycles(splits, sweep))


def _box(sweep: Sweep, pixels: int) -> Box:
    """The box that overhangs least; among equals, the one with the longest runs in memory."""
    sides = [
        [2**i for i in range(9) if least <= 2**i <= _MAX_BOX_SIDE // walk.stride]
        for least, walk in zip(sweep.box[1:], sweep.walks, strict=True)
    ]
    boxes = (Box(pixels // (r * c), r, c) for r, c in product(*sides) if r * c <= pixels)
    extents = sweep.shape.n, *(walk.stops for walk in sweep.walks)
    return min(boxes, key=lambda box: (prod(map(round_up, extents, box)), -box.cols, -box.rows))


def _tensor_maps(sweep: Sweep) -> tuple[TensorMap, TensorMap]:
    shape, box = sweep.shape, sweep.box

    def mapped(name: str, dims: Shape, extents: Shape, steps: Shape = (1,) * 5) -> TensorMap:
        strides = tuple(2 * prod(dims[:rank]) for rank in range(1, 5))
        return TensorMap(Pointer(name), sweep.problem.dtype, dims, strides, extents, steps, 128)

    def images(name: str, down: int, across: int) -> TensorMap:
        n, height, width, channels = shape.x if name == "x" else shape.y
        dims = channels // shape.groups, shape.groups, width, height, n
        extents = _PANEL, 1, box.cols * across, box.rows * down, box.images
        return mapped(name, dims, extents, (1, 1, across, down, 1))

    windows = images("dy" if sweep.kind == "dgrad" else "x", *(walk.stride for walk in sweep.walks))
    if sweep.kind == "wgrad":
        return windows, images("dy", 1, 1)
    dims = shape.group_c, shape.window.taps, shape.group_k, shape.groups, 1
    return windows, mapped("w", dims, (_PANEL, 1, _PANEL, 1, 1))
