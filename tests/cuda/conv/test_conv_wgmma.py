"""The Hopper kernels: their results, what they load, and where `auto` offers them."""

from dataclasses import replace

import numpy as np
import pytest
from conv_support import assert_exact, covering, pairs, passes, simulator
from wgmma_support import FUSED, HOPPER, SMALL_HOPPER, Case, form, plan_of, wgmma_launch

from pycnn.backends.cuda import conv
from pycnn.backends.cuda.arch import ARCHS
from pycnn.backends.cuda.conv import wgmma
from pycnn.backends.cuda.conv.geometry import Box, ConvGeometry
from pycnn.backends.cuda.conv.wgmma_tiles import Tiling
from pycnn.bench.suites import SUITES, layer
from pycnn.check import verify
from pycnn.dtypes import bfloat16, float16, float32
from pycnn.problems import Conv, ConvDgrad, ConvShape, ConvWgrad, Epilogue

SHAPES = {
    "3x3": layer(3, 136, (7, 9), 136, 3),
    "3x3_stride_2": layer(5, 72, (11, 12), 40, 3, 2),
    "5x5": layer(2, 8, (12, 10), 24, 5),
    "5x5_stride_2": layer(3, 16, (13, 13), 8, 5, 2, pad=1),
    "1x1": layer(3, 200, (7, 7), 72, 1),
    "1x1_stride_2": layer(2, 24, (9, 10), 16, 1, 2),
    "dilated_groups": layer(2, 32, (9, 8), 48, (2, 3), (1, 3), groups=2, dilation=2),
    "dilated": layer(3, 24, (13, 6), 72, (3, 2), pad=(3, 2), dilation=2),
    "mostly_padding": layer(70, 16, 2, 8, 3),
    "dense": ConvShape.dense(150, 520, 16),
}


def cases():
    return {
        f"{name}-{dtype}-{kind}{'-fused' * fused}-{plan.name}": Case(
            name, kind, fused, problem, plan
        )
        for name, shape in SHAPES.items()
        for dtype in (bfloat16, float16)
        for fused in (False, True)
        for kind, problem in passes(shape, dtype, fused, algorithm="wgmma").items()
        for plan in conv.plans(problem, SMALL_HOPPER)
    }


def features(case):
    yield "then" in case.plan.name or form(case.plan)
    yield from ((word, case.kind) for word in form(case.plan).split())
    yield case.shape
    yield case.problem.shape.window.cols.stride > 1, case.kind
    yield "split" in case.plan.name
    yield from pairs(kind=case.kind, fused=case.fused, dtype=case.problem.dtype)


@pytest.mark.parametrize("case", covering(cases(), features))
def test_wgmma_plan_is_exact_and_within_bounds(case):
    device = simulator(HOPPER.name)
    verify(device, case.problem, case.plan)
    if not (case.fused and case.kind == "forward"):  # whose dropout and statistics round
        assert_exact(device, case.problem, case.plan)


def test_a_fused_forward_pass_is_exact():
    epilogue = Epilogue(bias=True, pool=True, activation="relu", dropout=0.5)
    problem = Conv(SHAPES["3x3_stride_2"], bfloat16, "wgmma", epilogue=epilogue)
    assert_exact(simulator(HOPPER.name), problem, conv.plans(problem, SMALL_HOPPER)[0])


@pytest.mark.parametrize("kind", ["forward", "dgrad", "wgrad"])
def test_wgmma_with_64_bit_indices(kind):
    problem = passes(SHAPES["5x5_stride_2"], bfloat16, fused=True, algorithm="wgmma")[kind]
    plan = conv.plans(problem, SMALL_HOPPER._replace(max_int_index=0))[0]
    assert "long long" in wgmma_launch(plan).constants
    verify(simulator(HOPPER.name), problem, plan)


@pytest.mark.parametrize("stride", [3, 4, 8])
def test_a_strided_box_spans_no_more_than_shared_memory(stride):
    for fused in (False, True):
        large = layer(64, 64, 28 * stride, 64, stride, stride, pad=0)
        for problem in passes(large, bfloat16, fused, algorithm="wgmma").values():
            for plan in conv.plans(problem, HOPPER):
                for tensor_map in wgmma_launch(plan).args[:3]:
                    assert np.prod(tensor_map.box) * 2 <= HOPPER.shared_per_block


@pytest.mark.parametrize("pool", [False, True])
def test_the_largest_stride(pool):
    problem = Conv(layer(3, 8, 41, 8, 2, 8), bfloat16, "wgmma", epilogue=Epilogue(pool=pool))
    assert_exact(simulator(HOPPER.name), problem, conv.plans(problem, SMALL_HOPPER)[0])


def test_an_empty_batch_has_zero_gradients():
    problem = passes(layer(0, 8, 4, 8, 3), bfloat16, algorithm="wgmma")["wgrad"]
    verify(simulator(HOPPER.name), problem)


@pytest.mark.parametrize("wanted", ["", "ping-pong"])
@pytest.mark.parametrize(
    ("fused", "shape"),
    [
        ("relu_then_statistics", layer(16, 8, (9, 10), 72, (1, 3))),
        ("gradient_sums", layer(16, 72, (9, 10), 8, (1, 3), (1, 2))),
    ],
)
def test_a_warpgroup_merges_its_statistics_once(fused, shape, wanted):
    problem = FUSED[fused](shape)
    plan, device = plan_of(problem, wanted, HOPPER._replace(sms=2)), simulator(HOPPER.name)
    launch = wgmma_launch(plan)
    assert launch.args[-1] > 2 * launch.grid[0], "each takes several tasks"
    with device.counting(traffic=False) as activity:
        verify(device, problem, plan)
    assert 0 < activity.kernels[0][1].mix["atom"] <= 2 * launch.grid[0]


def counted(problem, plan):
    device = simulator(HOPPER.name)
    with device.counting() as activity:
        assert_exact(device, problem, plan)
    return activity.kernels[0][1]


@pytest.mark.parametrize("kind", ["forward", "dgrad"])
def test_a_narrow_3x3_layer_loads_little_more_than_its_data(kind):
    """Tile by tile and tap by tap, it would load 578 MB."""
    problem = passes(layer(128, 64, 56, 64, 3), bfloat16)[kind]
    launch = wgmma_launch(conv.plans(problem, HOPPER, lambda: True)[0])
    images = launch.constants[2].box.images
    few = replace(problem, shape=problem.shape._replace(n=images), algorithm="wgmma")
    geometry = ConvGeometry.of(few, HOPPER._replace(sms=1)).boxed(launch.constants[2].box)
    plan = wgmma.candidate(Tiling(geometry, *launch.constants[3][:4])).plan
    assert wgmma_launch(plan).unit == launch.unit

    counts = counted(few, plan)
    loads = counts.opcode("cp.async.bulk.tensor.5d.shared")
    source = loads.at("wgmma.cuh").global_bytes_used
    weights = loads.global_bytes_used - source
    assert weights == problem.operand("w").nbytes
    assert 51e6 < source * 128 / images + weights * launch.grid[0] < 578e6 / 3
    assert counts.shared_wavefronts > 0 == counts.bank_conflicts


def test_a_narrow_3x3_wgrad_has_no_empty_columns():
    problem = ConvWgrad(layer(128, 64, 56, 64, 3), bfloat16)
    launch = wgmma_launch(conv.plans(problem, HOPPER, lambda: True)[0])
    tile, tiles = launch.constants[3], launch.args[-1] * launch.mma_terms // (128 * 56 * 56)
    assert tiles * tile.rows * tile.cols == problem.operand("dw").size


@pytest.mark.parametrize("kind", ["forward", "dgrad"])
def test_taps_in_the_padding_are_skipped(kind):
    problem = passes(layer(64, 16, 2, 8, 3), bfloat16, algorithm="wgmma")[kind]
    geometry = ConvGeometry.of(problem, HOPPER).boxed(Box(images=64))
    counts = counted(problem, wgmma.candidate(Tiling(geometry, 64, 64, halo=False)).plan)
    warps, pixels, taps_inside = 4, 4, 4
    assert counts.opcode("wgmma.mma_async").instructions == warps * pixels * taps_inside


def test_a_strided_dgrad_covers_every_phase_in_every_round():
    problem = ConvDgrad(layer(19, 8, 8, 8, 3, 2), bfloat16, "wgmma")
    geometry = ConvGeometry.of(problem, HOPPER._replace(sms=5)).boxed(Box(4, 4, 4))
    plan = wgmma.candidate(Tiling(geometry, 64, 64, halo=False)).plan
    assert (wgmma_launch(plan).grid, wgmma_launch(plan).args[-1]) == ((4,), 5 * 4)
    assert_exact(simulator(HOPPER.name), problem, plan)


@pytest.mark.parametrize(
    ("change", "arch", "reason"),
    [
        ({}, "sm_80", "Hopper GPU"),
        ({"dtype": float32}, "sm_90a", "not float32"),
        ({"shape": layer(1, 12, 8, 8, 3)}, "sm_90a", "not 12 and 8"),
        ({"shape": layer(1, 8, 32, 8, 3, 9)}, "sm_90a", "strides up to 8"),
    ],
)
def test_wgmma_says_why_it_does_not_apply(change, arch, reason):
    problem = replace(Conv(SHAPES["5x5"], bfloat16, "wgmma", epilogue=Epilogue()), **change)
    with pytest.raises(ValueError, match=reason):
        conv.plans(problem, ARCHS[arch])


def test_auto_offers_wgmma_only_on_trust_and_asks_only_for_large_layers():
    large = Conv(layer(128, 256, 14, 256, 3), bfloat16)
    assert conv.plans(large, HOPPER, lambda: True)[0].name.startswith("wgmma")
    assert not any("wgmma" in plan.name for plan in conv.plans(large, HOPPER, lambda: False))
    for shape in SUITES["shapes"].values():
        conv.plans(Conv(shape, bfloat16), HOPPER, lambda: pytest.fail("asked"))
