"""Limits of size and workspace, and what the planner promises."""

from dataclasses import replace

import numpy as np
import pytest
from conv_support import assert_exact, passes, simulator

from pycnn.backends.cuda import conv
from pycnn.backends.cuda.arch import ARCHS, KIB
from pycnn.backends.cuda.conv import cost
from pycnn.backends.cuda.simulated import SimulatedGpu
from pycnn.bench.suites import SUITES, layer
from pycnn.check import Mismatch, execute, sample, verify
from pycnn.dtypes import bfloat16, float32
from pycnn.problems import Conv, ConvDgrad, ConvShape, ConvWgrad, Epilogue
from pycnn.sim import Fault

AMPERE = ARCHS["sm_80"]
KINDS = ("forward", "dgrad", "wgrad")
# Each family of kernels: its algorithm, and a shape that it takes.
FAMILIES = {
    "implicit": ("implicit", layer(2, 8, (7, 9), 16, 3, 2)),
    "thin": ("implicit", layer(2, 4, (7, 9), 16, 3, 2)),
    "im2col": ("im2col", layer(2, 8, (7, 9), 16, 3, 2)),
    "direct": ("direct", layer(2, 8, (7, 9), 16, 3, 2)),
    "depthwise": ("auto", layer(2, 8, (7, 9), 8, 3, 2, groups=8)),
}


@pytest.fixture
def sim():
    return simulator("sm_80")


def problem_of(family, kind):
    algorithm, shape = FAMILIES[family]
    return passes(shape, float32, algorithm=algorithm)[kind]


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        (family, kind)
        for family in FAMILIES
        for kind in KINDS
        if family != "thin" or kind == "dgrad"
    ],
)
def test_64_bit_indices(sim, family, kind):
    problem = problem_of(family, kind)
    plans = conv.plans(problem, AMPERE._replace(max_int_index=0))
    plan = next(plan for plan in plans if plan.name.startswith(family))
    assert all("long long" in launch.constants for launch in plan.launches)
    assert_exact(sim, problem, plan)


# An algorithm, and a change to one of its files.
PLANTED = {
    "copy_not_awaited": ("implicit", "gemm.cuh", "cp_async_wait_group<kTile.stages - 2>()", ""),
    "one_copy_too_few_awaited": ("implicit", "gemm.cuh", "stages - 2>", "stages - 1>"),
    "stage_barrier": ("implicit", "gemm.cuh", "__syncthreads();\n    };", "};"),
    "last_copies_not_awaited": ("implicit", "gemm.cuh", "cp_async_wait_group<0>()", ""),
    "barrier_before_the_sums": ("implicit", "gemm.cuh", "__syncthreads();  // the sums", "//"),
    "filter_tile_barrier": (
        "direct",
        "direct.cu",
        "__syncthreads();  // before the next filter tile",
        "//",
    ),
    "padding_off_by_one": ("direct", "geometry.cuh", "kStride - pad", "kStride - pad + 1"),
}


@pytest.mark.parametrize("fault", [None, *PLANTED])
def test_a_planted_fault_in_a_convolution_is_caught(fault, edit_source):
    def check(algorithm):
        verify(SimulatedGpu(AMPERE), Conv(layer(1, 32, 8, 16, 3), bfloat16, algorithm))

    if fault is None:
        check("implicit")
        check("direct")
        return
    algorithm, file, old, new = PLANTED[fault]
    edit_source(f"cuda/conv/{file}", old, new)
    with pytest.raises((Fault, Mismatch)):
        check(algorithm)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("algorithm", ["implicit", "direct"])
def test_more_images_than_a_grid_is_tall(sim, algorithm, kind):
    problem = passes(layer(70_000, 1, 2, 1, 2, pad=0), float32, algorithm=algorithm)[kind]
    plan = sim.plans(problem)[0]
    assert all(max(launch.grid[1:]) < 2**16 for launch in plan.launches)
    if kind != "dgrad":  # whose four times as many pixels would take long to simulate
        assert_exact(sim, problem, plan)


@pytest.mark.parametrize("kind", KINDS)
def test_im2col_takes_chunks_that_fit_the_workspace(sim, kind):
    problem = passes(layer(5, 8, (12, 11), 8, 3), bfloat16, True, algorithm="im2col")[kind]
    plan = conv.plans(problem, AMPERE._replace(max_workspace=80 * KIB))[0]
    assert plan.workspace <= 80 * KIB
    assert len(plan.launches) >= 6
    verify(sim, problem, plan)


@pytest.mark.parametrize("kind", KINDS)
def test_implicit_needs_no_workspace(kind):
    problem = passes(layer(64, 32, 14, 64, 5), bfloat16, algorithm="implicit")[kind]
    assert {plan.workspace for plan in conv.plans(problem, AMPERE._replace(max_workspace=0))} == {0}


def test_a_halo_too_large_for_shared_memory(sim):
    shape = layer(1, 2, (125, 215), 3, (3, 9), (1, 2), pad=0, dilation=(60, 25))
    for problem in passes(shape, float32, algorithm="direct").values():
        if not isinstance(problem, ConvDgrad):
            assert_exact(sim, problem, sim.plans(problem)[0])


def test_splits_merge_through_several_levels_to_the_same_bits(sim, rng):
    problem = ConvWgrad(layer(40, 1, 28, 8, 3), bfloat16, bias=True)
    plan = sim.plans(problem)[0]
    (launch,) = plan.launches
    assert launch.grid[1] > launch.constants[4], "more splits than one node has children"
    assert_exact(sim, problem, plan)
    values = sample(problem, rng)
    first, second = (execute(sim, problem, values, plan)["dw"] for _ in range(2))
    np.testing.assert_array_equal(first, second)


def test_statistics_of_many_tiles_do_not_cancel(sim):
    problem = Conv(ConvShape.dense(5000, 1, 2), float32, epilogue=Epilogue(statistics=True))
    x = np.tile([9999, 10001], 2500).reshape(problem.shape.x)
    got = execute(sim, problem, {"x": x, "w": np.array([1, 0])})
    np.testing.assert_allclose(got["mean"], [10_000, 0])
    np.testing.assert_allclose(got["var"], [1, 0], rtol=1e-5)


def test_statistics_of_a_single_filter(sim):
    problem = Conv(ConvShape.dense(600, 3, 1), float32, epilogue=Epilogue(statistics=True))
    verify(sim, problem)


def test_statistics_of_more_tiles_than_tickets_take_a_second_kernel():
    problem = Conv(layer(2049, 8, 1024, 8, 3), float32, epilogue=Epilogue(statistics=True))
    (plan,) = conv.plans(problem, AMPERE)
    assert plan.launches[0].kernel == "conv_gemm"
    assert len(plan.launches) > 1


def test_a_strided_dgrad_multiplies_no_zeros(sim):
    def multiplications(problem):
        unsplit = conv.plans(problem, AMPERE._replace(max_workspace=0))
        plan = next(plan for plan in unsplit if "64x64x64" in plan.name)
        with sim.counting(traffic=False) as activity:
            assert_exact(sim, problem, plan)
        return activity.kernels[0][1].mix["mma"]

    problem = ConvDgrad(layer(4, 64, 8, 64, 3, 2), bfloat16, "implicit")
    assert multiplications(problem) == problem.flops // (2 * 16 * 8 * 16)


@pytest.mark.parametrize("arch", ARCHS)
def test_each_fused_pass_of_a_small_net_is_one_launch(arch):
    for shape in (*SUITES["small"].values(), ConvShape.dense(50, 3136, 1024)):
        for problem in passes(shape, bfloat16, fused=True).values():
            plans = conv.plans(problem, ARCHS[arch])
            assert len(plans[0].launches) == 1
            assert len({plan.name for plan in plans}) == len(plans)


@pytest.mark.parametrize(
    ("change", "cap", "reason"),
    [
        ({"algorithm": "winograd"}, 2**30, "only on the CPU"),
        ({"algorithm": "im2col"}, 100, "100 bytes of workspace"),
        ({"shape": ConvShape.dense(1, 2**31, 1)}, 2**30, "taps times channels"),
    ],
)
def test_what_cannot_be_planned_says_why(change, cap, reason):
    problem = replace(problem_of("implicit", "forward"), **change)
    with pytest.raises(ValueError, match=reason):
        conv.plans(problem, AMPERE._replace(max_workspace=cap))


@pytest.mark.parametrize("algorithm", ["implicit", "im2col"])
def test_two_pass_splits_sum_weights_and_bias(sim, algorithm, monkeypatch):
    monkeypatch.setattr(cost, "_LAUNCH_LATENCY", 0)  # or only a large layer would choose them
    problem = ConvWgrad(layer(9, 8, 12, 12, 3, groups=2), bfloat16, algorithm, bias=True)
    plans = conv.plans(problem, AMPERE._replace(max_workspace=200 * KIB))
    assert_exact(sim, problem, next(plan for plan in plans if "two-pass" in plan.name))
