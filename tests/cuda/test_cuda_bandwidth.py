"""What can be counted of the memory-bound kernels' speed. None of this is a timing."""

from math import prod

import pytest
from kernel_cases import pool, transpose

from pycnn.backends import get_device
from pycnn.backends.cuda import compiler, ops
from pycnn.backends.cuda.arch import ARCHS
from pycnn.check import execute, sample, verify
from pycnn.dtypes import bfloat16, float16, float32
from pycnn.problems import (
    AvgPool,
    BatchNorm,
    BatchNormGrad,
    CrossEntropy,
    Dropout,
    Map,
    MaxPool,
    MaxPoolGrad,
    Moments,
    Reduce,
    Softmax,
    SoftmaxGrad,
    Update,
)

H100 = ARCHS["sm_90a"]
DTYPES = [bfloat16, *(pytest.param(t, marks=pytest.mark.exhaustive) for t in (float32, float16))]


def problems(n, dtype):
    """With n = 8192, each input is 256 MB or more."""
    image, size = (n, 16, 16, 64), n * 16 * 16 * 64
    two_by_two = pool(n, 64, (16, 16), (2, 2), (2, 2))
    return {
        "relu": Map.dense("relu", size, dtype),
        "relu_grad": Map.dense("relu_grad", size, dtype),
        "transpose": transpose(n, 256, 64, dtype),
        "max_pool": MaxPool(two_by_two, dtype),
        "max_pool_grad": MaxPoolGrad(two_by_two, dtype),
        "avg_pool": AvgPool(two_by_two, dtype),
        "sum": Reduce(1, size, 1, dtype, "sum"),
        "softmax": Softmax(16 * n, 1024, 1, dtype),
        "softmax_grad": SoftmaxGrad(16 * n, 1024, 1, dtype),
        "cross_entropy": CrossEntropy(16 * n, 1024, dtype),
        "moments": Moments(image, dtype),
        "batch_norm": BatchNorm(image, dtype, activation="relu(x0 + x1)"),
        "batch_norm_pool": BatchNorm(image, dtype, pool=two_by_two.window, activation="relu"),
        "batch_norm_grad": BatchNormGrad(image, dtype),
        "dropout": Dropout(size, dtype, 0.5),
        "adam": Update("adam", (size,), float32, weight_copy=bfloat16, copied=(0,)),
    }


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", problems(1, float32))
def test_large_tensors_move_16_bytes_at_a_time_with_nothing_in_local_memory(case, dtype):
    for launch in ops.plan(problems(8192, dtype)[case], H100).launches:
        compiled = compiler.compile_kernel(launch.unit, H100.name, cubin=True)
        assert compiled.registers > 0 and compiled.local_bytes == 0
        if launch.kernel != "weigh_labels":
            code = compiler.sass(compiled)
            assert "LDG.E.128" in code and ("STG.E.128" in code or case == "sum")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", problems(1, float32))
def test_each_byte_moves_once_and_in_whole_packs(case, dtype, rng):
    device, problem = get_device("sim:sm_90a"), problems(2, dtype)[case]
    with device.counting() as activity:
        execute(device, problem, sample(problem, rng))
    kernels = [counts for _, counts in activity.kernels]
    packs = [
        counts.where(lambda row: ".global.v4." in row.instruction.opcode) for counts in kernels
    ]
    least = problem.traffic * (5 / 3 if case == "batch_norm_grad" else 1)  # it reads x and dy twice
    # The slack is for masks, and for per-channel values, which every thread loads from cache.
    assert sum(counts.global_bytes_used for counts in kernels) <= 1.25 * least
    assert sum(counts.global_bytes_used for counts in packs) >= 0.85 * least


def test_the_last_block_reads_the_partial_results_in_whole_sectors():
    device, problem = get_device("sim:sm_90a"), Moments((9, 16, 16, 64), bfloat16)
    with device.counting() as activity:
        verify(device, problem)
    ((launch, counts),) = activity.kernels
    partials = counts.opcode("ld.global").where(lambda row: ".v4." not in row.instruction.opcode)
    assert launch.grid[1] > 1 and partials.global_bytes_used > 0
    assert partials.sector_efficiency == 1


@pytest.mark.parametrize("case", ["sum", "moments", "batch_norm_grad"])
def test_a_split_reduction_is_one_wave_of_blocks(case):
    launch = ops.plan(problems(8192, bfloat16)[case], H100).launches[0]
    compiled = compiler.compile_kernel(launch.unit, H100.name, cubin=True)
    resident = H100.resident_blocks(*launch.block, compiled.registers, compiled.static_shared)
    assert H100.sms < prod(launch.grid) <= resident * H100.sms
