"""Plans that skip the taps that lie in padding."""

import pytest
from conv_support import assert_exact, covering, pairs, passes, simulator

from pycnn.backends.cuda import conv
from pycnn.backends.cuda.arch import ARCHS
from pycnn.backends.cuda.simulated import SimulatedGpu
from pycnn.bench.suites import layer
from pycnn.check import Mismatch, verify
from pycnn.dtypes import bfloat16, float32

AMPERE = ARCHS["sm_80"]
SHAPES = {
    "tiny_image": layer(128, 64, (2, 3), 64, 3),
    "ragged_batch": layer(121, 32, (1, 2), 32, (3, 5)),
    "strided": layer(128, 32, (4, 3), 32, (5, 3), (2, 3), pad=2),
    "dilated_groups": layer(128, 64, (3, 2), 64, 3, pad=(2, 3), dilation=(2, 3), groups=2),
    "windows_wholly_in_padding": layer(128, 32, 1, 32, 2, pad=(2, 1)),
}


def skipping(problem, arch=AMPERE):
    return [plan for plan in conv.plans(problem, arch) if "skipping" in plan.name]


CASES = {
    f"{name}-{dtype}-{kind}-{plan.name}": (name, kind, problem, plan)
    for name, shape in SHAPES.items()
    for dtype in (bfloat16, float32)
    for kind, problem in passes(shape, dtype, fused=name == "ragged_batch").items()
    for plan in skipping(problem)
}


def features(case):
    name, kind, problem, plan = case
    yield from pairs(shape=name, kind=kind)
    yield from pairs(kind=kind, split="split" in plan.name)
    yield problem.dtype


@pytest.mark.parametrize("case", covering(CASES, features))
def test_plan_matches_reference(case):
    verify(simulator("sm_80"), *case[2:])


@pytest.mark.parametrize("kind", ["forward", "dgrad", "wgrad"])
def test_no_padding_is_multiplied(kind):
    sim, problem = simulator("sm_80"), passes(SHAPES["tiny_image"], bfloat16)[kind]
    with sim.counting(traffic=False) as activity:
        assert_exact(sim, problem, skipping(problem)[0])
    inside = (4 * 7) / (6 * 9)
    assert activity.kernels[0][1].mix["mma"] == round(inside * problem.flops / (2 * 16 * 8 * 16))


def test_large_images_and_small_batches_skip_nothing():
    for shape in (layer(128, 64, 56, 64, 3), layer(2, 64, 3, 64, 3)):
        assert not any(map(skipping, passes(shape, bfloat16).values()))


@pytest.mark.parametrize(
    ("kind", "old", "new"),
    [
        ("forward", "reaching(size) - reaching(0)", "reaching(size - 1) - reaching(0)"),
        ("wgrad", "cells += (rows.total - rows.count) * cols.total", "cells += 0"),
    ],
)
def test_a_planted_fault_is_caught(edit_source, kind, old, new):
    problem = passes(SHAPES["tiny_image"]._replace(n=512), bfloat16)[kind]
    edit_source("cuda/conv/steps.cuh", old, new)
    with pytest.raises(Mismatch):
        verify(
            SimulatedGpu(AMPERE), problem, skipping(problem, AMPERE._replace(max_workspace=0))[0]
        )
