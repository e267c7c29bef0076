"""The memory-bound kernels on the simulator, beyond the cases that every device must pass."""

import math
import re

import numpy as np
import pytest
from kernel_cases import BRANCHES, each_kernel, pool

from pycnn import sim
from pycnn.backends import KERNELS, Call, get_device
from pycnn.backends.cuda import compiler, ops
from pycnn.backends.cuda.arch import ARCHS
from pycnn.backends.cuda.binding import Binding
from pycnn.backends.cuda.launch import TICKET_COUNTERS
from pycnn.backends.cuda.simulated import SimulatedGpu
from pycnn.check import Mismatch, cases, execute, sample, verify
from pycnn.dtypes import FLOATS, bfloat16, float32
from pycnn.problems import ConvPass, CrossEntropy, Map, MaxPool, Moments, Reduce, Softmax, Update
from pycnn.reference import solve

EACH_KERNEL = each_kernel(2)


def bindings(problem, arch, cubin):
    """Plans, compiles and validates, without running."""
    plan = ops.plan(problem, ARCHS[arch])
    buffers = (*plan.buffers(problem), TICKET_COUNTERS)
    return [
        Binding(
            launch, compiler.compile_kernel(launch.unit, arch, cubin=cubin), buffers, ARCHS[arch]
        )
        for launch in plan.launches
        if all(launch.grid)
    ]


@pytest.fixture(scope="module")
def wide_indices():
    return SimulatedGpu(ARCHS["sm_80"]._replace(max_int_index=-1))


@pytest.mark.parametrize("case", BRANCHES)
def test_planner_branches(case):
    device = get_device("sim")
    verify(device, BRANCHES[case])
    launch = device.plan(BRANCHES[case]).launches[0]
    assert case.startswith("split") == (math.prod(launch.grid[1:]) > 1)
    assert not (case.endswith("to_hold") and launch.shared)


@pytest.mark.parametrize("case", EACH_KERNEL)
def test_64_bit_indices(wide_indices, case):
    verify(wide_indices, EACH_KERNEL[case])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the reference's mean of nothing
@pytest.mark.parametrize("case", EACH_KERNEL)
def test_an_empty_batch(wide_indices, case):
    verify(wide_indices, each_kernel(0)[case])


@pytest.mark.parametrize("case", EACH_KERNEL)
def test_over_2_to_the_31_elements_fit_the_grid_and_the_parameters(case):
    problem = each_kernel(2**26)[case]
    for binding in bindings(problem, "sm_80", cubin=False):
        if max(operand.size for operand in problem.operands) >= 2**31:
            assert "int" not in map(str, binding.launch.constants)


def test_the_cases_reach_every_kernel():
    sources = "".join(path.read_text() for path in (KERNELS / "cuda").glob("*.cu"))
    written = set(re.findall(r"__global__\s+__launch_bounds__\(\S+\)\s+void\s+(\w+)", sources))
    assert len(written) == sources.count("__global__")
    plans = (ops.plan(problem, ARCHS["sm_80"]) for problem in EACH_KERNEL.values())
    assert {launch.kernel for plan in plans for launch in plan.launches} == written


def assemble(problems, arch):
    for problem in problems:
        for binding in bindings(problem, arch, cubin=True):
            assert binding.compiled.cubin and "warning" not in binding.compiled.log


@pytest.mark.parametrize("arch", ARCHS)
def test_every_kernel_compiles(arch):
    assemble(EACH_KERNEL.values(), arch)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("arch", ARCHS)
def test_every_case_compiles(arch, dtype):
    assemble((case for case in cases(dtype).values() if not isinstance(case, ConvPass)), arch)


def test_bfloat16_rounds_to_even_without_the_instruction():
    ties = np.array([0x3F808000, 0x3F818000, 0x3F808001, 0x7F7FFFFF, 0xFF800000, 0x7FFFFFFF, 1])
    x = ties.astype(np.uint32).view(float32)
    y = execute(get_device("sim:sm_75"), Map.dense("copy", 7, float32, bfloat16), {"x0": x})["y"]
    np.testing.assert_array_equal(y.astype(float32), x.astype(bfloat16).astype(float32))


@pytest.mark.parametrize("case", ["split_rows", "split_more_ways_than_members"])
@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_ties_and_nans_survive_a_split(case, special, rng):
    problem = BRANCHES[case]
    x = np.where(rng.random(problem.shape) < 0.002, special, -np.inf).astype(float32)
    verify(get_device("sim"), problem, values={"x": x})


@pytest.mark.parametrize("case", ["small_pool", "max_pool"])
def test_pools_with_ties_nans_and_infinities(wide_indices, case, rng):
    problem = EACH_KERNEL[case]
    x = rng.choice([np.nan, -np.inf, 1.0], problem.shape.x, p=[0.05, 0.8, 0.15])
    verify(wide_indices, problem, values={"x": x.astype(problem.dtype)})


def test_split_moments_keep_a_tiny_variance_beside_a_large_mean(rng):
    problem = BRANCHES["split_moments"]
    x = (10_000 + rng.choice([-1.0, 1.0], problem.shape)).astype(float32)
    var = execute(get_device("sim"), problem, {"x": x})["var"]
    np.testing.assert_allclose(var, x.astype(np.float64).var((0, 1, 2)), rtol=1e-3)


def test_a_guard_that_is_not_finite_changes_nothing(rng):
    problem = Update("adam", (2100, 3), float32, guarded=True)
    verify(get_device("sim"), problem, values=sample(problem, rng) | {"guard": np.float32("inf")})


def test_the_small_problems_of_a_step_are_one_launch_each_and_replay_on_their_own(rng):
    device = get_device("sim")
    problems = CrossEntropy(1024, 10, float32), Update("adam", (9, 2100) * 4, float32)
    calls = []
    for problem in (*problems, BRANCHES["split_moments"]):
        values = sample(problem, rng)
        buffers = (
            values.get(each.name, np.zeros(each.shape, each.dtype)) for each in problem.operands
        )
        calls.append(Call(problem, tuple(map(device.upload, buffers))))
    replay = device.sequence(calls)
    with device.counting() as counts:
        replay()
        replay()
    assert counts.launches == 6
    assert counts.allocations == counts.host_copies == counts.synchronisations == 0
    with device.counting() as counts:
        device.fetch(device.upload(np.zeros(1)))
    assert (counts.allocations, counts.host_copies, counts.synchronisations) == (1, 2, 1)


_SPLIT = Reduce(1, 25_000, 1, float32, "sum")
_POOL = MaxPool(pool(1, 4, (5, 5), (3, 3), (2, 2), (1, 1)), float32)
PLANTED = {  # file, old, new, problem
    "barrier_before_a_reduction_reads": (
        "lines.cuh",
        "other[i];\n        __syncthreads();",
        "other[i];",
        _SPLIT,
    ),
    "barrier_before_a_reduction_writes_again": (
        "lines.cuh",
        "__syncthreads();  // the next round writes again",
        "",
        _SPLIT,
    ),
    "barrier_in_the_transpose": ("map.cu", "__syncthreads();", "", BRANCHES["ragged_transpose"]),
    "barrier_before_the_update": (
        "update.cu",
        "__syncthreads();",
        "",
        Update("sgd", (999,), float32),
    ),
    "ticket_releases_nothing": ("block.cuh", "atom.acq_rel", "atom.acquire", _SPLIT),
    "ticket_one_early": ("block.cuh", "== count - 1", "== count - 2", _SPLIT),
    "tail_one_too_long": (
        "lanes.cuh",
        "(i < left) to",
        "(i <= left) to",
        Map.dense("neg", 6, float32),
    ),
    "line_one_too_long": (
        "lines.cuh",
        "real ? lines.length :",
        "real ? lines.length + 1 :",
        _SPLIT,
    ),
    "tap_off_by_one": ("small_window.cuh", "axis.input(o, step)", "axis.input(o, step + 1)", _POOL),
    "held_slot_shared": (
        "lines.cuh",
        "[place.slot]",
        "[place.slot / 2]",
        Softmax(9, 40, 1, float32),
    ),
    "variance_of_a_sample": (
        "batch_norm.cu",
        "count += 1",
        "count += 1.001",
        Moments((9, 1, 1, 4), float32),
    ),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_caught(fault, edit_source):
    file, old, new, problem = PLANTED[fault]
    verify(get_device("sim"), problem)
    edit_source(f"cuda/{file}", old, new)
    with pytest.raises((sim.Fault, Mismatch)):
        verify(SimulatedGpu(ARCHS["sm_80"]), problem)


@pytest.mark.parametrize("op", ["sigmoid", "gelu", "gelu_grad(1, x0)"])
def test_the_quick_functions_keep_the_accuracy_of_float32(op):
    far = [30, 100, 1e10, 1e30, np.inf, np.nan]
    x = np.concatenate([np.linspace(-9, 9, 2000), far, np.negative(far)]).astype(float32)
    problem = Map.dense(op, x.size, float32)
    got = execute(get_device("sim"), problem, {"x0": x})["y"]
    np.testing.assert_allclose(got, solve(problem, {"x0": x})["y"], rtol=4e-7, atol=3e-7)
