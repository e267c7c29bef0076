"""The Hopper kernels: their results, synchronisation and machine code, and who may use them."""

import re
from dataclasses import replace
from typing import NamedTuple

import pytest
from conv_support import assert_exact, covering, pairs, passes, simulator

from pycnn import sim
from pycnn.backends.arguments import LaunchError
from pycnn.backends.cuda import compiler, conv, open_device
from pycnn.backends.cuda.arch import ARCHS
from pycnn.backends.cuda.launch import Plan
from pycnn.bench.suites import SUITES, layer
from pycnn.check import verify
from pycnn.dtypes import bfloat16, float16, float32
from pycnn.problems import Conv, ConvPass, ConvShape, Epilogue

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


def features(case):
    yield case.plan.name.split()[1], case.kind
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


# Each is the only statement of its kind, and the text that takes its place.
SYNCHRONISATION = {
    "init_fence": ("ring.cuh", "fence_mbarrier_init();", ""),
    "init_barrier": ("ring.cuh", "__syncthreads();", ""),
    "await_empty": ("ring.cuh", "await_phase(barriers.empty[stage], parity ^ 1);", ""),
    "announce": ("ring.cuh", "mbarrier_arrive_expect_tx(barriers.full[stage], kStageBytes);", ""),
    "await_full": ("ring.cuh", "await_phase(barriers.full[stage], parity);", ""),
    "wgmma_fence": ("wgmma.cu", "wgmma_fence();", ""),
    "commit": ("wgmma.cu", "wgmma_commit_group();", ""),
    "wait_for_last_step": ("wgmma.cu", "wgmma_wait_group<1>();", ""),
    "wait_for_all": ("wgmma.cu", "wgmma_wait_group<0>();", ""),
    "release": ("wgmma.cu", "ring.release(2);", ";"),
    "final_release": ("wgmma.cu", "ring.release(1);", ";"),
    "verdict": ("wgmma.cu", "sync();\n    return", "return"),
    "piece_read": ("wgmma.cu", "Consumers::sync();  // the last piece", "//"),
    "piece_whole": ("wgmma.cu", "Consumers::sync();  // and this one", "//"),
    "tile_read": ("epilogue.cuh", "ThreadGroup::sync();  // the tile has been read", ""),
    "tallies_whole": ("epilogue.cuh", "ThreadGroup::sync();\n\n    const int col", "const int col"),
}


@pytest.mark.parametrize("dropped", [None, *SYNCHRONISATION])
def test_every_wait_fence_and_arrival_is_needed(dropped, edit_source):
    problem = Conv(
        ConvShape.dense(300, 256, 128), bfloat16, "wgmma", epilogue=Epilogue(statistics=True)
    )
    plan = next(p for p in conv.plans(problem, HOPPER._replace(sms=1)) if "128x128" in p.name)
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
            for kind, problem in passes(shape, bfloat16, fused).items():
                plan = conv.plans(problem, HOPPER, lambda: True)[0]
                if plan.name.startswith("wgmma"):
                    found[f"{suite}-{label}-{kind}"] = Case(label, kind, fused, problem, plan)
    return found


@pytest.mark.parametrize(
    "case", covering(large_layers(), lambda case: [case.plan.name.split()[1], case[1:3]])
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
    edit_source("cuda/conv/wgmma.cu", "__launch_bounds__(3 * kWarpgroup, 1)", "__maxnreg__(160)")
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
