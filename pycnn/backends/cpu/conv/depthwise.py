"""Plans for layers in which each filter sees one channel, its own."""

from math import prod

from pycnn.backends.cpu.conv.phases import PACKED, Filters, input_images, packed_phases, phased_conv
from pycnn.backends.cpu.target import Plan, Target
from pycnn.backends.plan import Pointer, ceil_div
from pycnn.problems import Conv, ConvDgrad, ConvShape, ConvWgrad, Operand


def _threads(shape: ConvShape, target: Target, lines: int) -> int:
    vectors = prod(shape.y[:3]) * ceil_div(shape.k, target.lanes)
    return min(lines, target.threads_for(vectors * (shape.window.taps + target.lanes)))


def plan(problem: Conv | ConvDgrad, target: Target) -> Plan:
    source, window, phases, epilogue, layout = phased_conv(problem)
    packing, packed, scratch = packed_phases(phases, target)
    threads = _threads(problem.shape, target, source.number * window.rows.out)
    convolve = target.launch("depthwise", source, window, packed, epilogue, layout, threads=threads)
    return Plan("direct, depthwise", (*packing, convolve), (scratch,))


def plan_wgrad(problem: ConvWgrad, target: Target) -> Plan:
    shape, filters = problem.shape, Filters.stored("dw", problem.shape)
    threads = _threads(shape, target, prod(shape.y[:2]))
    args = input_images(shape), shape.window, Pointer("dy"), PACKED
    return Plan(
        "direct, depthwise",
        (target.launch("depthwise_wgrad", *args, threads=threads), filters.unpack(target, threads)),
        (Operand(PACKED.name, (threads, filters.packed_size(target)), target.real),),
    )
