"""The cost model, the cards' rates, and the plans that the tuner is given."""

import pytest
from conv_support import passes

from pycnn.backends.cuda import conv
from pycnn.backends.cuda.arch import ARCHS, Rates
from pycnn.backends.cuda.conv.geometry import ConvGeometry
from pycnn.bench.suites import SUITES, layer
from pycnn.dtypes import bfloat16, float16, float32
from pycnn.problems import Conv, ConvShape, ConvWgrad, Epilogue

HOPPER = ARCHS["sm_90a"]
# Bytes a second, from the cards' data sheets, and their highest clocks.
BANDWIDTHS = {"sm_75": (320e9, 1.59e9), "sm_80": (2039e9, 1.41e9), "sm_90a": (3352e9, 1.98e9)}


def candidates(problem, arch):
    return list(conv._candidates(ConvGeometry.of(problem, arch), lambda: True))


@pytest.mark.parametrize("name", BANDWIDTHS)
def test_no_estimate_lies_under_its_floor(name):
    bandwidth, clock = BANDWIDTHS[name]
    for shape in (*SUITES["resnet50"].values(), layer(128, 96, 112, 96, 3, groups=96)):
        for kind, problem in passes(shape, float16).items():
            moved = problem.traffic
            if shape.window.taps == 1 and shape.window.rows.stride == 2 and kind != "dgrad":
                moved -= 0.75 * problem.operand("x").nbytes
            for candidate in candidates(problem, ARCHS[name]):
                assert candidate.cycles / clock >= 0.999 * moved / bandwidth, candidate.plan.name


def test_statistics_cost_something():
    shape = layer(128, 64, 56, 256, 1)
    plain, tallied = (
        {each.plan.name: each.cycles for each in candidates(problem, ARCHS["sm_80"])}
        for problem in (
            Conv(shape, bfloat16, epilogue=Epilogue(statistics=s)) for s in (False, True)
        )
    )
    assert all(tallied[name] > 1.001 * plain[name] for name in plain.keys() & tallied.keys())


@pytest.mark.parametrize(
    ("capability", "card", "rate"),
    [
        (75, "NVIDIA GeForce GTX 1660 SUPER", 0),
        (75, "NVIDIA GeForce GTX 1650 Ti with Max-Q Design", 0),
        (75, "NVIDIA GeForce MX450", 0),
        (75, "Quadro T2000", 0),
        (75, "NVIDIA T600", 0),
        (75, "Tesla T4", 512),
        (75, "NVIDIA T4G", 512),
        (75, "NVIDIA GeForce RTX 2060", 256),
        (89, "NVIDIA L40S", 512),
    ],
)
def test_a_card_multiplies_on_tensor_cores_only_if_it_has_them(capability, card, rate):
    arch = ARCHS["sm_75"]._replace(rates=Rates.of(capability, card))
    assert arch.rates.mma == rate
    assert arch.tensor_core_types == (("float16",) if rate else ())
    for problem in passes(layer(32, 3, 32, 32, 3), float16).values():
        assert {plan.name.split()[1] for plan in conv.plans(problem, arch)} == {
            "mma" if rate else "fma"
        }


@pytest.mark.parametrize(
    ("shape", "dtype", "kinds"),
    [
        (layer(128, 64, 56, 256, 1), bfloat16, {"wgmma", "implicit mma"}),
        (layer(64, 6, 14, 16, 5, pad=0), bfloat16, {"halo mma", "implicit mma"}),
        (layer(64, 32, 14, 64, 3), float32, {"implicit fma", "implicit 3xtf32"}),
    ],
)
def test_the_shortlist_holds_several_kinds_of_kernel(shape, dtype, kinds):
    for problem in passes(shape, dtype).values():
        names = [candidate.plan.name for candidate in candidates(problem, HOPPER)[:8]]
        assert all(any(name.startswith(kind) for name in names) for kind in kinds)


def test_the_shortlist_holds_several_ways_to_split():
    def kinds(problem):
        return {candidate.kind for candidate in candidates(problem, HOPPER)[:8]}

    assert kinds(Conv(ConvShape.dense(50, 3136, 1024), bfloat16)) >= {
        "implicit mma",
        "implicit mma split",
    }
    assert kinds(ConvWgrad(layer(128, 3, 224, 64, 7, 2), bfloat16)) >= {
        "halo mma split",
        "halo mma split two-pass",
    }
