"""The validator refuses whatever the driver would silently misread."""

from dataclasses import replace

import numpy as np
import pytest

from pycnn import sim
from pycnn.backends import get_device
from pycnn.backends.arguments import LaunchError
from pycnn.backends.cuda import compiler
from pycnn.backends.cuda.arch import ARCHS
from pycnn.backends.cuda.binding import Binding
from pycnn.backends.cuda.launch import TICKETS, Launch, Plan, cpp
from pycnn.backends.cuda.tensor_map import TensorMap
from pycnn.backends.plan import Pointer
from pycnn.dtypes import bfloat16, float32, float64
from pycnn.problems import Axis, Map, Operand

SOURCE = """#include "prelude.cuh"
struct Mixed { bool flag; const bfloat16* from; short pair[2]; double scale; };
struct alignas(64) Descriptor { unsigned long long words[16]; };
struct alignas(16) Padded { int only; };
struct Large { double values[64]; };

template <int kUnused>
__global__ __launch_bounds__(64) void mixed(int count, float shift, Mixed m, double* y) {
  __shared__ double sums[512];
  sums[threadIdx.x] = m.flag * count + shift + m.from[0] * m.scale + m.pair[0] - m.pair[1];
  __syncthreads();
  y[threadIdx.x] = sums[threadIdx.x ^ 1];
}
template <class... Parameters> __global__ void takes(Parameters...) {}
template <class T> __global__ void hoists(const T* __restrict__ x, T* __restrict__ y) {
  wait_for_earlier_kernels();
  *y = *x;
}
template <class T> __global__ void hurries(const T* x, T* y) {
  const T early = *x;
  wait_for_earlier_kernels();
  *y = early;
}
template <class T> __global__ void hoards(T* ticket) { atomicAdd(ticket, 1); }
"""
BUFFERS = Operand("x0", (64,), bfloat16), Operand("y", (64,), float64, "write")
X, Y = Pointer("x0"), Pointer("y")
MIXED = (True, Pointer("x0", 3), 7, 2, 0.5)
GOOD = Launch("mixed", (10, 0.25, MIXED, Y), "probe.cu", (0,), (1,), (64,))
MAP = TensorMap(X, bfloat16, (16, 4), (32,), (8, 2), (1, 1))


@pytest.fixture(autouse=True)
def probe(edit_source):
    edit_source("cuda/probe.cu", "", SOURCE)


def bind(launch, **changes):
    compiled = compiler.compile_kernel(launch.unit, "sm_90a", cubin=False)._replace(**changes)
    return Binding(launch, compiled, BUFFERS, ARCHS["sm_90a"])


def taking(types, *args):
    return Launch("takes", args, "probe.cu", types, (1,), (1,))


def test_arguments_arrive_in_the_declared_types():
    device = get_device("sim:sm_90a")
    x, y = device.upload(np.arange(64).astype(bfloat16)), device.allocate(512)
    device.prepare(Map.dense("copy", 64, bfloat16, float64), Plan("mixed", (GOOD,)))(x, y)
    assert set(device.read(y, (64,), float64)) == {10 + 0.25 + 3 * 0.5 + 7 - 2}


REFUSED = {
    "args must be a tuple of 4": replace(GOOD, args=GOOD.args[:3]),
    r"args\[2\] must be a tuple of 5": replace(GOOD, args=(1, 1, MIXED[:4], Y)),
    "int32, which cannot hold 2147483648": replace(GOOD, args=(2**31, 1, MIXED, Y)),
    r"int32, which cannot hold 1\.0": replace(GOOD, args=(1.0, 1, MIXED, Y)),
    "float32, which cannot hold Pointer": replace(GOOD, args=(1, Y, MIXED, Y)),
    r"args\[2\]\[0\] is of type bool": replace(GOOD, args=(1, 1, (2, *MIXED[1:]), Y)),
    "must be a Pointer or None": replace(GOOD, args=(1, 1, MIXED, 0)),
    "points to no buffer: 'z'": replace(GOOD, args=(1, 1, MIXED, Pointer("z"))),
    "points outside 'y'": replace(GOOD, args=(1, 1, MIXED, Pointer("y", 65))),
    "points to float64, but 'x0' holds bfloat16": replace(GOOD, args=(1, 1, MIXED, X)),
    "points to float16, but 'x0' holds bfloat16": taking(("const half*",), X),
    "must point to const": taking(("void*",), X),
    r"the grid \(1, 65536\)": replace(GOOD, grid=(1, 65536)),
    r"the grid \(-1,\)": replace(GOOD, grid=(-1,)),
    "over its bound of 64": replace(GOOD, block=(32, 3)),
    "232449 bytes of shared memory": replace(GOOD, shared=227 * 1024 - 4095),
    "must open with wait_for_earlier_kernels": replace(GOOD, overlap=True),
    "no __restrict__": Launch("hoists", (Y, Y), "probe.cu", (float64,), (1,), (1,), overlap=True),
    "must open with": Launch("hurries", (Y, Y), "probe.cu", (float64,), (1,), (1,), overlap=True),
    "hidden padding": taking(("Padded",), (1,)),
    "more than 4096 bytes": taking(("Large",) * 9, *[(0,) * 64] * 9),
    "is not a tensor map parameter": taking(("int",), MAP),
}
BROKEN_MAPS = {
    "1 to 5 dimensions": {"strides": ()},
    "its buffer's type": {"dtype": float32},
    "start at a multiple of 16": {"pointer": Pointer("x0", 1)},
    "lie within its buffer": {"dims": (16, 5)},
    "dimensions from 1": {"dims": (0, 4)},
    "multiples of 16": {"strides": (24,)},
    "a box of 1 to 256": {"box": (8, 257)},
    "a box of at most": {"box": (256, 256), "dtype": float64},
    "steps from 1 to 8": {"steps": (1, 9)},
    "rows of a multiple of 16": {"box": (4, 2)},
    "a swizzle among": {"swizzle": 16},
    "within the swizzle's span": {"box": (32, 1), "swizzle": 32},
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_bad_launch_is_refused(reason):
    with pytest.raises(LaunchError, match=reason):
        bind(REFUSED[reason])


@pytest.mark.parametrize("rule", BROKEN_MAPS)
def test_a_bad_tensor_map_is_refused(rule):
    bind(taking(("Descriptor",), MAP))
    with pytest.raises(LaunchError, match=rule):
        bind(taking(("Descriptor",), MAP._replace(**BROKEN_MAPS[rule])))


def test_a_block_must_fit_in_the_register_file():
    launch = replace(taking(("int",), 1), block=(1024,))
    bind(launch, log="Used 64 registers")
    with pytest.raises(LaunchError, match="1024 threads of 65 registers"):
        bind(launch, log="Used 65 registers")


@pytest.mark.parametrize("sizes", [(16,), (16, 12), (16, 16, 16)])
def test_buffers_must_be_as_many_and_as_large_as_declared(sizes):
    device = get_device("sim")
    with pytest.raises(ValueError, match=r"needs buffers of \[16, 16\] bytes"):
        device.run(Map.dense("neg", 4, float32), *map(device.allocate, sizes))


def test_the_simulator_reports_a_ticket_that_is_left_set():
    device, launch = (
        get_device("sim"),
        Launch("hoards", (TICKETS,), "probe.cu", ("int",), (1,), (1,)),
    )
    with pytest.raises(sim.Fault, match="hoards left a ticket"):
        device.prepare(Map.dense("neg", 0, float32), Plan("", (launch,)))(*[device.allocate(0)] * 2)


def test_constants_are_spelt_as_cpp():
    assert cpp((True, bfloat16, 0.5, "Rule::sgd")) == "{true, bfloat16, 0.5, Rule::sgd}"
    assert cpp(Axis(5, 3, 2)).startswith("Axis{.size = 5, .out = 3, .taps = 2, ")
