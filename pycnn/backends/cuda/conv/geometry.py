"""A pass as the kernels see it, and its launch; mirrors kernels/cuda/conv/geometry.cuh."""

from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod
from typing import Any, NamedTuple, Self

from pycnn.backends.cuda.arch import Arch
from pycnn.backends.cuda.conv.reduction_tree import ReductionTrees
from pycnn.backends.cuda.expression import (
    Activation,
    activation_data,
    definitions,
    with_definitions,
)
from pycnn.backends.cuda.launch import Launch
from pycnn.backends.plan import ceil_div, pointer_to
from pycnn.dtypes import accumulator
from pycnn.problems import (
    Axis,
    Conv,
    ConvDgrad,
    ConvPass,
    ConvShape,
    ConvWgrad,
    Dropout,
    Epilogue,
    Window,
)

# Kernels count the elements of one filter, and an image's rows and columns, in an int.
_MAX_PER_AXIS = 2**30
# An input gradient takes at least a block for each phase, even for those beyond the image.
_MAX_PHASES = 2**20


class Box(NamedTuple):
    images: int = 1
    rows: int = 1
    cols: int = 1

    def __str__(self) -> str:
        return "x".join(map(str, self))


class Layer(NamedTuple):
    kind: str
    c: int
    k: int
    groups: int
    window: Window
    grid_rows: int
    grid_cols: int
    box: Box
    transposed: tuple[int, int]
    bias: bool
    pool: bool
    pool_key: bool
    activation: Activation
    dropout: bool
    statistics: bool


class Arguments(NamedTuple):
    operands: tuple[Any, ...]
    splits: tuple[Any, ...]
    statistics: tuple[Any, ...]
    batch: int
    first_pixel: int
    pixels: int
    drop_threshold: int
    scale: float
    norm: tuple[Any, ...]


class ConvAxis(NamedTuple):
    """The window along one axis, as the pass slides it."""

    phases: int
    positions: int
    taps: int  # the most of any phase
    stride: int
    dilation: int

    @classmethod
    def mirrored(cls, axis: Axis) -> Self:
        phases = axis.phases
        return cls(axis.stride, phases.inputs, phases.taps, 1, phases.dilation)


@dataclass(frozen=True)
class ConvGeometry:
    problem: ConvPass
    arch: Arch
    shape: ConvShape
    fused: Epilogue  # for the gradients: db, the pooled source, the activation and its sums
    box: Box

    @classmethod
    def of(cls, problem: ConvPass, arch: Arch) -> Self:
        shape, fused = problem.shape, _fused(problem)
        if max(shape.window.taps * max(shape.c, shape.k), *shape.window.image) > _MAX_PER_AXIS:
            raise ValueError(
                f"conv2d: on a GPU, taps times channels and an image's sides may be at most "
                f"{_MAX_PER_AXIS}, but x is {shape.x} and w is {shape.w} (channels last)."
            )
        strides = tuple(axis.stride for axis in shape.window)
        if isinstance(problem, ConvDgrad) and prod(strides) > _MAX_PHASES:
            raise ValueError(
                f"conv2d: for an input gradient on a GPU, the product of the strides may be at "
                f"most {_MAX_PHASES}, but they are {strides}."
            )
        if shape.pointwise and not fused.pool:
            shape = ConvShape.dense(prod(shape.x[:3]), shape.c, shape.k, shape.groups)
        side = 2 if fused.pool and not isinstance(problem, ConvDgrad) else 1
        return cls(problem, arch, shape, fused, Box(1, side, side))

    @property
    def kind(self) -> str:
        return {Conv: "forward", ConvDgrad: "dgrad", ConvWgrad: "wgrad"}[type(self.problem)]

    @property
    def transposed(self) -> tuple[int, int] | None:
        return self.problem.transposed if isinstance(self.problem, Conv | ConvDgrad) else None

    @cached_property
    def axes(self) -> tuple[ConvAxis, ...]:
        if self.kind == "dgrad":
            return tuple(map(ConvAxis.mirrored, self.shape.window))
        unit = 2 if self.fused.pool else 1  # a pool leaves an odd last row or column unread
        return tuple(
            ConvAxis(1, axis.out // unit * unit, axis.taps, axis.stride, axis.dilation)
            for axis in self.shape.window
        )

    @property
    def phases(self) -> int:
        return prod(axis.phases for axis in self.axes)

    @property
    def parts(self) -> int:
        return self.shape.groups * self.phases

    @cached_property
    def pixels(self) -> int:
        """The positions of the grid, with those that only fill up its boxes."""
        extents = (self.shape.n, *(axis.positions for axis in self.axes))
        return prod(map(ceil_div, extents, self.box)) * prod(self.box)

    @property
    def source_channels(self) -> int:
        return self.shape.group_k if self.kind == "dgrad" else self.shape.group_c

    @property
    def result_channels(self) -> int:
        return self.shape.group_c if self.kind == "dgrad" else self.shape.group_k

    @property
    def window(self) -> int:
        """The length of a patch: the window's elements, then for wgrad a 1 for the bias."""
        ones = self.kind == "wgrad" and self.fused.bias
        return prod(axis.taps for axis in self.axes) * self.source_channels + ones

    @property
    def sum_bytes(self) -> int:
        return accumulator(self.problem.dtype).itemsize

    def mean_steps(self, most: int) -> int:
        """The steps of an average phase, given those of the one with most taps."""
        return ceil_div(
            most * self.shape.window.taps, self.phases * prod(axis.taps for axis in self.axes)
        )

    @cached_property
    def share_inside(self) -> float:
        """Of the products that the grid's windows make, the share that padding has no part in."""
        shares = []
        for axis, slid in zip(self.shape.window, self.axes, strict=True):
            reads = 0
            for tap in range(axis.taps):
                offset = tap * axis.dilation - axis.pad
                first, end = (ceil_div(bound - offset, axis.stride) for bound in (0, axis.size))
                reads += len(range(max(first, 0), min(end, axis.out)))
            shares.append(reads / max(slid.positions * axis.taps, 1))
        return prod(shares)

    def vector_width(self, channels: int) -> int:
        """How many of so many channels one access can take."""
        return gcd(channels, 16 // self.problem.dtype.itemsize)

    def boxed(self, box: Box) -> "ConvGeometry":
        return ConvGeometry(self.problem, self.arch, self.shape, self.fused, box)

    def statistics(self, rows: int, cols: int, blocks: int | None = None) -> ReductionTrees:
        """Where tiles of rows x cols merge their (count, mean, M2), or dgrad's sums.

        If so many `blocks` share out the tiles of a column, each merges only once.
        """
        if not self.fused.statistics:
            return ReductionTrees()
        trees = self.shape.groups * ceil_div(self.result_channels, cols)
        leaves = blocks or self.phases * ceil_div(self.pixels, rows)
        return ReductionTrees.shallow(trees, leaves, 3 * cols * self.sum_bytes)

    def epilogue_bytes(self, staged: int, cols: int, threads: int) -> int:
        """The shared memory for `staged` sums of `cols` columns, and then for their statistics."""
        tallies = 3 * (threads * self.vector_width(self.result_channels) + 2 * cols)
        return max(staged, tallies * self.fused.statistics) * self.sum_bytes

    def constants(self, *sizes: int) -> tuple[Any, ...]:
        """The template arguments that every kernel starts with; `sizes` are of its scratch."""
        shape, fused = self.shape, self.fused
        rows, cols = self.axes
        layer = Layer(
            f"Pass::{self.kind}",
            *(
                shape.c,
                shape.k,
                shape.groups,
                shape.window,
                rows.positions,
                cols.positions,
                self.box,
                self.transposed or (1, 1),
            ),
            *(fused.bias, fused.pool, bool(fused.pool_key), Activation.of(fused.activation)),
            *(fused.dropout > 0, fused.statistics),
        )
        tensors = map(prod, (shape.x, shape.w, shape.y))
        return self.problem.dtype, self.arch.index_type(self.pixels, *tensors, *sizes), layer

    def arguments(
        self, splits: ReductionTrees, statistics: ReductionTrees, pixels: range
    ) -> Arguments:
        problem, forward = self.problem, self.kind == "forward"
        read = ("x", "w", "dy", "" if forward else "mask", "bias", "key")
        written = {
            "forward": ("y", "mask", "mean", "var", "", ""),
            "dgrad": ("dx", "", "", "", "dgamma", "dbeta"),
            "wgrad": ("", "", "", "", "dw", "db"),
        }[self.kind]
        dropout = Dropout(0, problem.dtype, self.fused.dropout)
        sums = problem.sums if isinstance(problem, ConvDgrad) else None
        norm = (sums and pointer_to(sums, name) for name in ("mean", "var", "gamma", "beta"))
        return Arguments(
            (*(pointer_to(problem, name) for name in (*read, *written)), activation_data(problem)),
            splits.argument("splits"),
            statistics.argument("statistics", splits.tickets),
            self.shape.n,
            pixels.start,
            len(pixels),
            dropout.threshold,
            dropout.scale,
            (*norm, sums.eps if sums else 0.0),
        )

    def launch(
        self,
        kernel: str,
        constants: tuple[Any, ...],
        args: tuple[Any, ...],
        grid: tuple[int, ...],
        threads: int,
        shared: int = 0,
        **others: Any,
    ) -> Launch:
        """`kernel` is "file:function"; `others` are further fields of the Launch."""
        file, name = kernel.split(":")
        source = f"conv/{file}.cu"
        launch = Launch(name, args, source, constants, grid, (threads,), shared, True, **others)
        return with_definitions(launch, definitions(self.fused.activation, self.fused.pool_key))


def _fused(problem: ConvPass) -> Epilogue:
    if isinstance(problem, ConvDgrad):
        return Epilogue(
            pool=problem.pooled,
            activation=problem.expression,
            dropout=problem.dropout,
            statistics=problem.sums is not None,
        )
    if isinstance(problem, ConvWgrad):
        return Epilogue(problem.bias, problem.pooled)
    assert isinstance(problem, Conv)
    return problem.epilogue
