"""Tensor cores shrink long sums. The planner bounds that, and the tuner allows for it."""

from dataclasses import replace
from functools import cache
from math import prod

import numpy as np
import pytest
from conv_support import assert_exact, passes, simulator

from pycnn.backends.cuda import conv, ops
from pycnn.backends.cuda.arch import ARCHS
from pycnn.backends.cuda.conv import cost
from pycnn.backends.cuda.conv.cost import MAX_TERMS
from pycnn.backends.cuda.trial import Trial, allowed_difference
from pycnn.bench.suites import SUITES, layer
from pycnn.check import execute
from pycnn.dtypes import bfloat16, float16, float32
from pycnn.problems import ConvShape, ConvWgrad, Map, View
from pycnn.reference import relative_error, tolerance
from pycnn.sim.tensor_core import Adder, multiply_matrices

OPERANDS = {"float16": (float16, "f16"), "bfloat16": (bfloat16, "bf16"), "tf32": (float32, "tf32")}
EVERY_TENSOR_CORE = [(name, kind) for name in ARCHS for kind in ARCHS[name].tensor_core_types]


@cache
def drift_per_term(adder, dtype, period, signed=True, terms=2**15):
    """The simulator's error in a sum of products that repeat, as those of a long trial do."""
    rng = np.random.default_rng(0)
    rounded = bfloat16 if dtype == bfloat16 else float16  # which has TF32's digits
    a, b = rng.standard_normal((2, period, 32)).astype(rounded).astype(float32)
    a, b = (np.resize(each if signed else abs(each), (terms, 32)) for each in (a, b))
    sums = multiply_matrices(a.T, b, np.zeros((32, 32), float32), adder)
    return relative_error(sums, a.T.astype(float) @ b) / terms


def longest_sum(plan):
    return max(launch.mma_terms for launch in plan.launches)


@pytest.mark.parametrize(("name", "precision"), EVERY_TENSOR_CORE)
def test_the_tuner_admits_every_plan_of_the_large_nets(name, precision):
    arch, (dtype, operand) = ARCHS[name], OPERANDS[precision]
    adder = Adder.of(arch.capability, operand)
    drift = max(drift_per_term(adder, dtype, period) for period in (2**10, 2**15))
    worst_drift = drift_per_term(adder, dtype, 2**15, signed=False)
    assert 1e-9 < drift < worst_drift

    longest = 0
    for shape in {*SUITES["vgg16"].values(), *SUITES["resnet50"].values()}:
        for problem in passes(shape._replace(n=256), dtype, tf32=precision == "tf32").values():
            result = problem.outputs[0].dtype
            for plan in conv.plans(problem, arch, lambda: True):
                terms = longest_sum(plan)
                rounding = tolerance(problem, result)
                assert rounding + drift * terms < allowed_difference(problem, result, plan)
                assert worst_drift * terms < tolerance(problem, float16)
                longest = max(longest, terms)
    assert MAX_TERMS / 2 < longest <= MAX_TERMS


@pytest.mark.parametrize(
    ("name", "algorithm"),
    [("sm_75", "implicit"), ("sm_86", "im2col"), ("sm_90a", "wgmma")],
)
def test_a_plan_knows_the_length_of_its_sums(name, algorithm):
    problem = ConvWgrad(layer(24, 32, 16, 32, 1), float16, algorithm)
    for plan in conv.plans(problem, ARCHS[name]._replace(sms=4)):
        launch = max(plan.launches, key=lambda launch: launch.mma_terms)
        splits = launch.args[-1] if algorithm == "wgmma" else launch.grid[1]
        slices = getattr(launch.constants[3], "slices", 1)
        assert 1 <= launch.mma_terms * splits * slices / prod(problem.shape.y[:3]) < 2


@pytest.mark.parametrize("name", ["sm_75", "sm_90a"])
@pytest.mark.parametrize("cap", [0, 2**20, 2**30])
def test_no_workspace_cap_or_shape_makes_a_sum_too_long(name, cap):
    arch = ARCHS[name]._replace(max_workspace=cap)
    for shape in (
        layer(256, 64, 224, 64, 3),
        layer(256, 3, 224, 64, 3),
        layer(2**20, 64, 3, 64, 3),
        ConvShape.dense(256, 2**22, 256),
        ConvShape.dense(256, 256, 2**22),
    ):
        for problem in passes(shape, float16).values():
            assert max(map(longest_sum, conv.plans(problem, arch, lambda: True))) <= MAX_TERMS


@pytest.mark.parametrize("cap", [0, 2**16])
@pytest.mark.parametrize("fused", [False, True])
def test_a_sum_that_cannot_be_split_takes_several_launches(cap, fused, monkeypatch):
    monkeypatch.setattr(cost, "MAX_TERMS", 64)
    problem = passes(layer(40, 8, (11, 13), 8, 3), bfloat16, fused)["wgrad"]
    plans = conv.plans(problem, ARCHS["sm_80"]._replace(max_workspace=cap))
    plan = next(plan for plan in plans if plan.name.startswith("implicit"))
    assert len(plan.launches) > 1 and ("split" in plan.name) == bool(cap)
    assert_exact(simulator("sm_80"), problem, plan)


@pytest.mark.exhaustive
def test_eight_million_positive_terms_with_no_workspace(rng):
    problem = ConvWgrad(ConvShape.dense(2**23, 1, 1), float16)
    x, dy = rng.uniform(0.5, 2, (2, 2**23)).astype(float16)
    plan = conv.plans(problem, ARCHS["sm_80"]._replace(max_workspace=0))[0]
    got = execute(simulator("sm_80"), problem, {"x": x, "dy": dy}, plan)["dw"].ravel()
    assert relative_error(got, [x.astype(float) @ dy]) < 4e-3


def scaled(plan, problem, factor, arch):
    dw = problem.operand("dw")
    view = View(dw.dtype, dw.size, (1,))
    (launch,) = ops.plan(Map("mul", (dw.size,), (view, factor), view), arch).launches
    return replace(plan, launches=(*plan.launches, launch.renamed({"x0": "dw", "y": "dw"})))


def test_the_widest_tolerance_still_rejects_planted_faults(edit_source):
    device = simulator("sm_80")
    problem = ConvWgrad(layer(8, 16, 16, 16, 3), bfloat16)
    trial = Trial(device, problem, device.plans(replace(problem, algorithm="direct"))[0])
    plan = next(plan for plan in device.plans(problem) if plan.name.startswith("implicit"))
    widest = replace(plan, launches=(replace(plan.launches[0], mma_terms=MAX_TERMS),))
    assert not trial.mismatch(scaled(widest, problem, 0.999, device.arch))
    assert trial.mismatch(scaled(plan, problem, 0.999, device.arch)), "its own sums are short"
    assert trial.mismatch(scaled(widest, problem, 0.998, device.arch))
    for file, old, new in (
        ("gemm.cuh", "= iterator.count;", "= iterator.count - (blockIdx.y == 0);"),
        ("products.cuh", "{b.z, b.w}", "{b.w, b.z}"),
    ):
        edit_source(f"cuda/conv/{file}", old, new)
        assert trial.mismatch(widest)
        edit_source(f"cuda/conv/{file}", old, old)
        assert not trial.mismatch(widest)
