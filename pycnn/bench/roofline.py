"""The roofline: the most arithmetic and bandwidth that a device is seen to give."""

from collections.abc import Callable, Iterator
from math import prod
from typing import NamedTuple

from pycnn.bench.cases import Kernel, Setup
from pycnn.problems import Conv, ConvPass, ConvShape, Map, Problem

# Rows, and the size of the square matrix: enough to reach the peak, and quickly done.
_CPU_PRODUCT, _GPU_PRODUCT = (4096, 1024), (16384, 4096)
_CPU_COPY_BYTES, _GPU_COPY_BYTES = 2**28, 2**29
_COPY_ROW = 2**18


class Roofline(NamedTuple):
    tflops: float
    gb_per_s: float

    def share(self, tflops: float, gb_per_s: float) -> float:
        return max(tflops / self.tflops, gb_per_s / self.gb_per_s)


def useful_flops(problem: Problem) -> int:
    """The plain algorithm's arithmetic, less the products with padding, which kernels may skip."""
    if not isinstance(problem, ConvPass):
        return problem.flops
    shape = problem.shape
    taps = (sum(len(axis.inside(o)) for o in range(axis.out)) for axis in shape.window)
    return 2 * shape.n * shape.k * shape.group_c * prod(taps)


def peak_cases(setup: Setup) -> Iterator[Kernel]:
    """Work that runs at a peak. Each pass is named for the field of Roofline that it measures."""
    setup = Setup(setup.device, setup.precision)

    def case(figure: str, n: int, build: Callable[[int], Problem]) -> Kernel:
        return Kernel.of("roofline", figure, setup, n, build)

    rows, size = _GPU_PRODUCT if setup.on_gpu else _CPU_PRODUCT
    yield case("tflops", rows, lambda n: setup.conv(Conv, ConvShape.dense(n, size, size)))
    copied = (_GPU_COPY_BYTES if setup.on_gpu else _CPU_COPY_BYTES) // setup.dtype.itemsize
    yield case(
        "gb_per_s", copied // _COPY_ROW, lambda n: Map.dense("copy", n * _COPY_ROW, setup.dtype)
    )
