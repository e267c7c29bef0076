"""The roofline: the most arithmetic and bandwidth that a device is seen to give."""

from collections.abc import Callable, Iterator
from math import prod
from typing import NamedTuple

from pycnn.backends import get_device
from pycnn.bench.cases import Kernel, Setup
from pycnn.bench.suites import layer
from pycnn.problems import Conv, ConvPass, ConvShape, Map, Problem

# Rows, and the size of the square matrix: enough to reach the peak, and quickly done.
_CPU_PRODUCT, _GPU_PRODUCT = (4096, 1024), (16384, 4096)
# A CPU's matrix product loses a tenth of its time to packing and to memory. This layer's long sums
# stay in the cache, so it does little else than multiply and add.
_CPU_LAYER = layer(1, 32, 58, 64, 11, pad=0)
_IMAGES_PER_THREAD = 4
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
    if not setup.on_gpu:
        images = _IMAGES_PER_THREAD * get_device(setup.device).describe()["threads"]
        direct = setup._replace(algorithm="direct")
        yield case("tflops", images, lambda n: direct.conv(Conv, _CPU_LAYER._replace(n=n)))
    copied = (_GPU_COPY_BYTES if setup.on_gpu else _CPU_COPY_BYTES) // setup.dtype.itemsize
    yield case(
        "gb_per_s", copied // _COPY_ROW, lambda n: Map.dense("copy", n * _COPY_ROW, setup.dtype)
    )
