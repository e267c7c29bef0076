"""The Hopper kernels: their results, synchronisation and machine code, and who may use them."""

import re
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
import pytest
from conv_support import assert_exact, covering, pairs, passes, simulator, small_integers

from pycnn import sim
from pycnn.backends.arguments import LaunchError
from pycnn.backends.cuda import compiler, conv, open_device
from pycnn.backends.cuda.arch import ARCHS
from pycnn.backends.cuda.conv import wgmma
from pycnn.backends.cuda.conv.geometry import Box, ConvGeometry
from pycnn.backends.cuda.conv.wgmma_tiles import Tiling
from pycnn.backends.cuda.launch import Plan
from pycnn.bench.suites import SUITES, layer
from pycnn.check import verify
from pycnn.dtypes import bfloat16, float16, float32
from pycnn.problems import ActivationGrad, Conv, ConvDgrad, ConvPass, ConvShape, ConvWgrad, Epilogue
from pycnn.reference import solve

HOPPER = ARCHS["sm_90a"]
# With so few SMs, each block takes several tiles and its ring wraps between them too.
SMALL_HOPPER = HOPPER._replace(sms=3)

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


class Case(NamedTuple):
    shape: str
    kind: str
    fused: bool
    problem: ConvPass
    plan: Plan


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


def wgmma_launch(plan):
    (launch,) = (each for each in plan.launches if each.kernel == "conv_wgmma")
    return launch


def form(plan):
    """Which of "ping-pong", "halo" and "resident" it is, or "then" for statistics apart."""
    return " ".join(re.findall("ping-pong|halo|resident|then", plan.name))


def plan_of(problem, wanted, arch=SMALL_HOPPER):
    return next(plan for plan in conv.plans(problem, arch) if form(plan) == wanted)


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


def test_an_empty_batch_has_zero_gradients():
    problem = passes(layer(0, 8, 4, 8, 3), bfloat16, algorithm="wgmma")["wgrad"]
    verify(simulator(HOPPER.name), problem)


FUSED = {
    "relu_then_statistics": lambda shape: Conv(
        shape, bfloat16, "wgmma", epilogue=Epilogue(True, activation="relu", statistics=True)
    ),
    "gradient_sums": lambda shape: ConvDgrad(
        shape, bfloat16, "wgmma", activation_grad=ActivationGrad("relu_grad(x0 + x1, x2)", 1e-5)
    ),
}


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


@pytest.mark.parametrize("wanted", ["ping-pong", "ping-pong halo"])
@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_wgrad_keeps_an_infinity_within_the_taps_that_read_it(value, wanted):
    problem = ConvWgrad(layer(3, 8, (7, 5), 8, 3, pad=0), bfloat16, "wgmma")
    values = {name: np.abs(each) + 1 for name, each in small_integers(problem).items()}
    for channel, corner in enumerate(product((0, -1), repeat=3)):
        values["x"][*corner, channel] = value
    assert np.isfinite(solve(problem, values)["dw"]).mean() == 8 / 9
    assert_exact(simulator(HOPPER.name), problem, plan_of(problem, wanted), values)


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


# Each is the only statement of its kind, and the text that takes its place.
SYNCHRONISATION = {
    "init_fence": ("wgmma.cu", "fence_mbarrier_init();", ""),
    "init_barrier": ("wgmma.cu", "__syncthreads();", ""),
    "await_empty": ("ring.cuh", "await_phase(barriers.empty[stage], parity ^ 1);", ""),
    "announce": ("ring.cuh", "mbarrier_arrive_expect_tx(barriers.full[stage], kStageBytes);", ""),
    "await_full": ("ring.cuh", "await_phase(barriers.full[stage], parity);", ""),
    "wgmma_fence": ("wgmma.cu", "wgmma_fence();", ""),
    "commit": ("wgmma.cu", "wgmma_commit_group();", ""),
    "wait_for_last_step": ("wgmma.cu", "wgmma_wait_group<1>();", ""),
    "wait_for_all": ("wgmma.cu", "wgmma_wait_group<0>();", ""),
    "release_a": ("wgmma.cu", "rings.a.release(2);", ";"),
    "release_b": ("wgmma.cu", "rings.b.release(2);", ";"),
    "final_release_a": ("wgmma.cu", "rings.a.release(1);", ";"),
    "final_release_b": ("wgmma.cu", "rings.b.release(1);", ";"),
    "await_turn": ("wgmma.cu", "Warpgroup::await_turn();", ";"),
    "pass_turn": ("wgmma.cu", "Warpgroup::pass_turn();", ";"),
    "verdict": ("wgmma.cuh", "sync();\n    return", "return"),
    "store_awaited": ("wgmma_images.cuh", "await_stores();\n      Warpgroup", "Warpgroup"),
    "last_store_awaited": ("wgmma_images.cuh", "await_stores();\n      if", "if"),
    "results_read": ("wgmma_images.cuh", "Warpgroup::sync();  // the last", "//"),
    "results_whole": ("wgmma_images.cuh", "Warpgroup::sync();  // and these", "//"),
    "proxy_fence": ("wgmma_images.cuh", "fence_proxy_async();", ""),
    "results_finished": ("wgmma_images.cuh", "Warpgroup::sync();  // before TMA", "//"),
    "store_committed": ("wgmma_images.cuh", "cp_async_bulk_commit_group();", ""),
    "pivot_read": ("epilogue.cuh", "ThreadGroup::sync();  // before it is", "; //"),
    "tile_read": ("epilogue.cuh", "ThreadGroup::sync();  // the tile has been read", ""),
    "tallies_whole": ("epilogue.cuh", "ThreadGroup::sync();\n\n    const int col", "const int col"),
}


@pytest.mark.parametrize("dropped", [None, *SYNCHRONISATION])
def test_every_wait_fence_and_arrival_is_needed(dropped, edit_source):
    problem = FUSED["relu_then_statistics"](ConvShape.dense(150, 576, 16))
    geometry = ConvGeometry.of(problem, HOPPER._replace(sms=1)).boxed(Box(images=64))
    plan = wgmma.candidate(Tiling(geometry, 64, 64, halo=False)).plan
    if dropped is None:
        verify(simulator(HOPPER.name), problem, plan)
        return
    file, old, new = SYNCHRONISATION[dropped]
    edit_source(f"cuda/conv/{file}", old, new)
    with pytest.raises(sim.Fault) as fault:
        verify(simulator(HOPPER.name), problem, plan)
    assert "unsupported" not in str(fault.value)


def large_layers():
    found = {}
    for suite in ("resnet50", "vgg16", "models", "dense", "deepbench", "speedrun"):
        fused = suite == "speedrun"
        for label, shape in SUITES[suite].items():
            others = {name: make(shape) for name, make in FUSED.items() if suite == "resnet50"}
            for kind, problem in (passes(shape, bfloat16, fused) | others).items():
                problem = replace(problem, algorithm="auto")
                plan = conv.plans(problem, HOPPER, lambda: True)[0]
                if plan.name.startswith("wgmma"):
                    found[f"{suite}-{label}-{kind}"] = Case(label, kind, fused, problem, plan)
    return found


@pytest.mark.parametrize(
    "case", covering(large_layers(), lambda case: [form(case.plan), case[1:3]])
)
def test_wgmma_machine_code(case):
    compiled = compiler.compile_kernel(wgmma_launch(case.plan).unit, HOPPER.name, cubin=True)
    code = compiler.sass(compiled)
    assert "HGMMA" in code
    assert "UTMALDG" in code
    assert "BPT.TRAP" in code, "waits are bounded"
    assert compiled.local_bytes == 0
    assert "Performance Loss" not in compiled.log
    # With fewer, the consumers would wait for ever for the registers that they ask for.
    asked = dict(re.findall(r"setmaxnreg\.(\w+)\S+ (\d+)", compiled.ptx))
    needed = (int(asked["dec"]) + 2 * int(asked["inc"])) / 3
    assert compiled.registers == needed == wgmma_launch(case.plan).min_registers


def test_a_kernel_that_would_wait_for_registers_is_never_launched(machine, edit_source):
    edit_source(
        "cuda/conv/wgmma.cu", "__launch_bounds__(3 * Warpgroup::kThreads, 1)", "__maxnreg__(160)"
    )
    problem = Conv(SHAPES["5x5"], bfloat16, "wgmma")
    with pytest.raises(LaunchError, match="160 registers, and would hang with fewer than 168"):
        verify(open_device("cuda:0"), problem, conv.plans(problem, HOPPER)[0])
    assert not machine.launches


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
