"""Convolutions from a halo in shared memory: first layers, and others of few channels."""

import numpy as np
import pytest
from conv_support import assert_exact, covering, pairs, passes, simulator, small_integers

from pycnn.backends.cuda import compiler, conv
from pycnn.backends.cuda.arch import ARCHS
from pycnn.backends.cuda.simulated import SimulatedGpu
from pycnn.bench.suites import SUITES, layer
from pycnn.check import Mismatch, verify
from pycnn.dtypes import bfloat16, float16
from pycnn.problems import ActivationGrad, Conv, ConvDgrad, Epilogue
from pycnn.sim import Fault

HOPPER = ARCHS["sm_90a"]
ONE_SM = HOPPER._replace(sms=1)  # so that a block takes several boxes
SHAPES = {
    "stem": layer(2, 3, (37, 41), 40, 7, 2),
    "patches": layer(3, 4, (16, 36), 72, 4, 4, pad=0),
    "wide_stem": layer(1, 3, (35, 47), 20, 11, 4, pad=2),
    "grey": layer(5, 1, (13, 10), 6, 5),
    "two_channels_padded_beyond_the_window": layer(3, 2, (5, 9), 7, (2, 3), (3, 1), pad=4),
    "dilated": layer(3, 3, (11, 12), 12, 3, pad=(1, 3), dilation=(3, 2)),
    "six_channels": layer(3, 6, 14, 16, 5, pad=0),
    "whole_chunks": layer(7, 24, (7, 9), 32, 3),
    "whole_chunks_strided": layer(3, 16, (9, 18), 24, (1, 3), 2),
}


def plans(problem, arch=ONE_SM, family="halo"):
    return [plan for plan in conv.plans(problem, arch) if plan.name.startswith(family)]


CASES = {
    f"{name}-{arch}-{kind}{'-fused' * fused}-{plan.name}": (name, arch, kind, fused, problem, plan)
    for name, shape in SHAPES.items()
    for arch, dtype, sms in (("sm_90a", bfloat16, 1), ("sm_75", float16, 4))
    for fused in (False, True)
    for kind, problem in passes(shape, dtype, fused, algorithm="implicit").items()
    for plan in plans(problem, ARCHS[arch]._replace(sms=sms))
}


def features(case):
    name, arch, kind, fused, _, plan = case
    tile = plan.launches[0].constants[3]
    yield name, kind
    yield from pairs(kind=kind, arch=arch, fused=fused)
    for trait in ("slices", "warps_across"):
        yield kind, trait, getattr(tile, trait) > 1
    yield kind, plan.launches[0].grid[0] > 1, plan.launches[0].grid[1] > 1


@pytest.mark.parametrize("case", covering(CASES, features))
def test_plan_matches_reference(case):
    verify(simulator(case[1]), *case[4:])


@pytest.mark.parametrize("kind", ["forward", "dgrad", "wgrad"])
def test_64_bit_indices_and_infinities_at_the_edges(kind):
    problem = passes(layer(3, 3, (7, 9), 12, 3, pad=0), bfloat16)[kind]
    plan = plans(problem, ONE_SM._replace(max_int_index=0))[0]
    assert "long long" in plan.launches[0].constants
    values = {name: np.abs(value) + 1 for name, value in small_integers(problem).items()}
    source = values["dy" if kind == "dgrad" else "x"]
    source[1, -1, -1, 2] = source[2, 0, 0, 0] = np.inf
    assert_exact(simulator("sm_90a"), problem, plan, values)


@pytest.mark.parametrize("kind", ["forward", "dgrad"])
def test_statistics_merge_once_a_block(kind):
    shape, sim = layer(5, 8, (24, 19), 16, 3), simulator("sm_90a")
    problem = {
        "forward": Conv(shape, bfloat16, epilogue=Epilogue(statistics=True)),
        "dgrad": ConvDgrad(shape, bfloat16, activation_grad=ActivationGrad("relu_grad", eps=1e-5)),
    }[kind]
    plan = plans(problem)[0]
    with sim.counting(traffic=False) as activity:
        verify(sim, problem, plan)
    (launch,) = plan.launches
    assert launch.args[0].pixels > 2 * launch.grid[0] * launch.constants[3].rows
    assert activity.kernels[0][1].mix["atom"] == launch.grid[0] > 1


# A pass, and a change to one of its files.
PLANTED = {
    "halo_barrier": ("forward", "halo.cu", "__syncthreads();  // also, the last", "//"),
    "blank_not_filled": ("forward", "halo.cu", "kTile.k > 8 * Windows::kWindowChunks", "false"),
    "strip_past_the_edge": ("forward", "halo.cuh", "tensor.kCols - col", "tensor.kCols - col + 1"),
    "copies_not_awaited": ("wgrad", "planes.cuh", ", cp_async_wait_group<0>()", ""),
    "stage_barrier": ("wgrad", "halo.cu", "__syncthreads();  // also, the other", "//"),
    "barrier_before_the_sums": ("wgrad", "halo.cu", "__syncthreads();  // the sums", "//"),
}  # fmt: skip


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_caught(fault, edit_source):
    kind, file, old, new = PLANTED[fault]
    problem = passes(SHAPES["stem"], bfloat16)[kind]
    plan = plans(problem)[0]
    verify(simulator("sm_90a"), problem, plan)
    edit_source(f"cuda/conv/{file}", old, new)
    with pytest.raises((Fault, Mismatch)):
        verify(SimulatedGpu(HOPPER), problem, plan)


def loops_before_the_epilogue(problem, plan):
    def outside_the_epilogue(row):
        files = {source.partition(":")[0] for source in row.instruction.sources}
        return not files & {"epilogue.cuh", "staging.cuh"}

    sim = simulator("sm_90a")
    with sim.counting() as activity:
        assert_exact(sim, problem, plan)
    return activity.kernels[0][1].where(outside_the_epilogue).in_loops()


@pytest.mark.parametrize(("kind", "gathering"), [("forward", "128x64x32"), ("wgrad", "32x32x128")])
def test_the_stem_issues_a_third_of_the_instructions_of_gathering_its_patches(kind, gathering):
    stem = passes(next(iter(SUITES["resnet50"].values())), bfloat16, algorithm="implicit")[kind]
    tile = conv.plans(stem, HOPPER)[0].name.split(" split")[0]
    problem = passes(layer(2, 3, 64, 64, 7, 2), bfloat16)[kind]
    new, old = (
        loops_before_the_epilogue(
            problem, plans(problem, ONE_SM._replace(max_workspace=0), name)[0]
        )
        for name in (tile, f"implicit mma {gathering}")
    )
    assert tile.startswith("halo")
    assert 0 < new.instructions <= old.instructions / 3
    assert new.opcode("ldmatrix").bank_conflicts == 0


FIRST_LAYERS = [
    shape for suite in ("models", "speedrun", "resnet50") for shape in SUITES[suite].values()
    if shape.c <= 32
]  # fmt: skip
SPILL_CASES = {
    f"{number}-{kind}{'-fused' * fused}-{plan.name}": (shape.c, kind, fused, plan)
    for number, shape in enumerate(FIRST_LAYERS)
    for fused in (False, True)
    for kind, problem in passes(shape, bfloat16, fused).items()
    for plan in plans(problem, HOPPER)[:2]
}


@pytest.mark.parametrize("case", covering(SPILL_CASES, lambda case: [case[0], case[1:3]]))
def test_the_likeliest_plans_spill_nothing(case):
    unit = case[3].launches[0].unit
    assert compiler.compile_kernel(unit, "sm_90a", cubin=True).local_bytes == 0
