"""The forward pass and the input gradient, both described as phases of one convolution."""

from itertools import accumulate, product
from typing import NamedTuple

from pycnn.backends.cpu.conv.division import Panels
from pycnn.backends.cpu.epilogue import EpilogueArgs, epilogue_of
from pycnn.backends.cpu.structs import Images, Layout
from pycnn.backends.cpu.target import Launch, Target
from pycnn.backends.plan import Pointer, ceil_div, pointer_to, round_up
from pycnn.problems import Axis, Conv, ConvDgrad, ConvShape, ConvWgrad, Operand, Window

PACKED = Pointer("packed")


class Packing(NamedTuple):
    panels: Panels
    rows: int
    columns: int
    group_stride: int
    filter_stride: int
    row_stride: int
    column_stride: int
    channel_stride: int
    overlaps: bool = False


class Filters(NamedTuple):
    """Weights as [group][filter][r][s][channel], at any strides."""

    start: Pointer
    groups: int
    filters: int
    taps: tuple[int, int]
    channels: int
    strides: tuple[int, int, int, int, int]
    overlaps: bool = False  # see kernels/cpu/panels.cpp
    shares_lanes: bool = False  # several groups lie in each vector

    @classmethod
    def stored(cls, name: str, shape: ConvShape) -> "Filters":
        c, (r, s) = shape.group_c, shape.window.kernel
        strides = (shape.group_k * r * s * c, r * s * c, s * c, c, 1)
        return cls(Pointer(name), shape.groups, shape.group_k, (r, s), c, strides)

    @property
    def depthwise(self) -> bool:
        return self.groups > 1 and self.filters == self.channels == 1

    def panels(self, target: Target) -> Panels:
        if self.depthwise:  # all the filters side by side
            return Panels(1, self.groups, 1, round_up(self.groups, target.lanes))
        if self.shares_lanes:
            return Panels(1, self.groups * self.filters, self.channels, target.lanes, self.filters)
        return Panels.of(target, self.groups, self.filters, self.channels)

    def packing(self, target: Target, depth: int = 1) -> Packing:
        panels, (r, s) = self.panels(target), self.taps
        group, filter_, row, column, channel = self.strides
        if self.depthwise:
            filter_, channel = group, 1
        contiguous = (row, column, channel) == (s * panels.channels, panels.channels, 1)
        if contiguous and panels.channels % depth == 0:
            # A filter is contiguous, so it transposes in whole vectors however few its channels.
            panels, r, s = panels._replace(channels=r * s * panels.channels), 1, 1
        return Packing(panels, r, s, group, filter_, row, column, channel, self.overlaps)

    def packed_size(self, target: Target, depth: int = 1) -> int:
        return self.taps[0] * self.taps[1] * self.panels(target).tap_size(depth)

    def pack(self, target: Target, packed: Pointer = PACKED) -> Launch:
        threads = target.threads_for(self.packed_size(target))
        if self.depthwise:
            group, _, row, column, _ = self.strides
            args = self.start, packed, self.groups, *self.taps, group, row, column
            return target.launch("pack_depthwise", *args, threads=threads)
        packing = self.packing(target, target.depth)
        return target.launch("pack", self.start, packed, packing, threads=threads)

    def unpack(self, target: Target, partials: int) -> Launch:
        threads = target.threads_for(partials * self.packed_size(target))
        return target.launch(
            "unpack", PACKED, partials, self.start, self.packing(target), threads=threads
        )


class Taps(NamedTuple):
    number: int
    first: int = 0
    step: int = 1


class Phase(NamedTuple):
    """Outputs that use the same taps of the window; see kernels/cpu/bands.h."""

    filters: Filters
    rows: Taps
    cols: Taps
    height: int
    width: int
    origin: int = 0


class PackedPhase(NamedTuple):
    weights: Pointer
    rows: Taps
    cols: Taps
    height: int
    width: int
    origin: int


class PhasedConv(NamedTuple):
    """epilogue(source convolved with filters). Under a pool, the window omits unread outputs."""

    source: Images
    window: Window
    phases: list[Phase]
    epilogue: EpilogueArgs
    layout: Layout  # of one phase's outputs


def packed_phases(
    phases: list[Phase], target: Target
) -> tuple[list[Launch], tuple[PackedPhase, ...], Operand]:
    """The launches that pack their weights, the phases as a kernel takes them, and the scratch."""
    depth = 1 if phases[0].filters.depthwise else target.depth
    sizes = (phase.filters.packed_size(target, depth) for phase in phases)
    *starts, size = accumulate(sizes, initial=0)
    placed = [(PACKED._replace(offset=at), phase) for at, phase in zip(starts, phases, strict=True)]
    return (
        [phase.filters.pack(target, at) for at, phase in placed if min(phase.filters.taps)],
        tuple(PackedPhase(at, *phase[1:]) for at, phase in placed),
        Operand(PACKED.name, (size,), target.stored),
    )


def input_images(shape: ConvShape) -> Images:
    return Images(Pointer("x"), None, *shape.x)


def gradient_images(problem: ConvDgrad | ConvWgrad) -> Images:
    return Images(Pointer("dy"), pointer_to(problem, "mask"), *problem.shape.y)


def pooled_part(window: Window) -> Window:
    """The outputs that a 2x2 stride-2 pool reads."""
    return Window(*(axis._replace(out=axis.out // 2 * 2) for axis in window))


def phased_conv(problem: Conv | ConvDgrad) -> PhasedConv:
    shape, epilogue = problem.shape, epilogue_of(problem)
    w = Filters.stored("w", shape)
    if isinstance(problem, Conv):
        _, p, q, k = problem.operand("y").shape
        window = pooled_part(shape.window) if problem.epilogue.pool else shape.window
        whole = Phase(w, Taps(window.rows.taps), Taps(window.cols.taps), *window.out)
        return PhasedConv(
            input_images(shape), window, [whole], epilogue, Layout(p * q * k, q * k, k)
        )

    (rows, cols), (_, height, width, c) = shape.window, shape.x
    group, filter_, row, column, channel = w.strides
    (vertical, downs), (horizontal, acrosses) = _reversed(rows), _reversed(cols)
    phases = []
    for down, across in product(downs, acrosses):
        filters = Filters(
            Pointer("w", down.first_weight * row + across.first_weight * column),
            shape.groups,
            shape.group_c,
            (down.taps.number, across.taps.number),
            shape.group_k,
            (group, channel, down.weight_step * row, across.weight_step * column, filter_),
        )
        origin = (down.first_input * width + across.first_input) * c
        phases.append(Phase(filters, down.taps, across.taps, down.inputs, across.inputs, origin))
    layout = Layout(height * width * c, rows.stride * width * c, cols.stride * c)
    return PhasedConv(
        gradient_images(problem), Window(vertical, horizontal), phases, epilogue, layout
    )


class _Residue(NamedTuple):
    """The inputs that are a whole number of strides from `first_input`, and what reaches them."""

    first_input: int
    inputs: int
    taps: Taps
    first_weight: int
    weight_step: int


def _reversed(axis: Axis) -> tuple[Axis, list[_Residue]]:
    """The window over dy that gives dx along one axis, and a residue for each of its Phases."""
    # For each residue, how far ahead in dy each of its weights finds its gradient.
    reaches = [
        {
            weight: distance // axis.stride
            for weight in range(axis.taps)
            if (distance := first + axis.pad - weight * axis.dilation) % axis.stride == 0
        }
        for first in range(min(axis.stride, axis.size))
    ]
    offsets = [offset for reach in reaches for offset in reach.values()] or [0]
    residues = []
    for first, reach in enumerate(reaches):
        last = max(reach, default=0)
        taps = Taps(len(reach), reach.get(last, 0) - min(offsets), axis.phases.dilation)
        inputs = ceil_div(axis.size - first, axis.stride)
        residues.append(_Residue(first, inputs, taps, last, -axis.phases.tap_step))
    span = max(offsets) - min(offsets) + 1
    return Axis(axis.out, axis.phases.inputs, span, pad=-min(offsets)), residues
