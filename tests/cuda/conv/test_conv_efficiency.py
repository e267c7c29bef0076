"""What can be counted of the default plans for the benchmark suites' layers."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
from conv_support import covering, passes, simulator

from pycnn.backends.cuda import compiler, conv
from pycnn.backends.cuda.arch import ARCHS
from pycnn.backends.cuda.conv.reduction_tree import ReductionTrees
from pycnn.backends.cuda.launch import Plan
from pycnn.backends.plan import ceil_div
from pycnn.bench.suites import SUITES
from pycnn.dtypes import bfloat16, float16, float32
from pycnn.problems import ConvPass

ARCH = "sm_90a"
TURING = "sm_75"
# Enough for two of any tile, or several steps of any wgrad.
PIXELS = 512


class Case(NamedTuple):
    kind: str
    problem: ConvPass
    plan: Plan
    arch: str


def cases():
    found = {}
    every = "models", "speedrun", "resnet50", "vgg16", "deepbench", "dense", "untuned"
    for arch, suites, dtype, options in (
        (ARCH, every, bfloat16, {}),
        (ARCH, ("small",), bfloat16, {"fused": True}),
        (ARCH, ("models",), float32, {"tf32": True}),
        (TURING, every, float16, {}),
        (TURING, ("small",), float16, {"fused": True}),
    ):
        for label, shape in (layer for suite in suites for layer in SUITES[suite].items()):
            for kind, problem in passes(shape, dtype, algorithm="implicit", **options).items():
                name = "-".join([label, kind, str(dtype), *options])
                found[name] = Case(kind, problem, conv.plans(problem, ARCHS[arch])[0], arch)
    return found | rivals()


def rivals():
    """The best plans that split float32 or skip padding, wherever one is offered."""
    found = {}
    for word, suites, dtype in (
        ("3xtf32", ("models", "resnet50"), float32),
        ("skipping", ("speedrun", "resnet50"), bfloat16),
    ):
        for label, shape in (layer for suite in suites for layer in SUITES[suite].items()):
            for kind, problem in passes(shape, dtype, algorithm="implicit").items():
                for plan in conv.plans(problem, ARCHS[ARCH]):
                    if word in plan.name:
                        found.setdefault(f"{label}-{kind}-{word}", Case(kind, problem, plan, ARCH))
    return found


def features(case):
    _, _, layer, tile, *_ = case.plan.launches[0].constants
    yield tile.rows, tile.cols, tile.warps_down, case.arch
    yield case.kind, case.problem.dtype, layer.pool
    yield case.kind, layer.c % 8 == 0
    yield case.kind, tile.mma_products, "skipping" in case.plan.name
    yield case.kind, layer.window.rows.stride > 1, tile.rows * tile.cols // tile.threads > 64


def first_phase_has_taps(axis):
    """If not, a strided input gradient's first tiles only store zeros."""
    return any((tap * axis.dilation - axis.pad) % axis.stride == 0 for tap in range(axis.taps))


def run_a_little(case):
    """The counts of the plan's own kernel, over the first pixels of a few tiles."""
    launch, shape = case.plan.launches[0], case.problem.shape
    launch = launch.renamed({"dw_copies": "dw", "db_copies": "db"})
    arguments, *columns = launch.args
    images = min(shape.n, ceil_div(PIXELS * shape.n, arguments.pixels))
    problem = replace(case.problem, shape=shape._replace(n=images))
    alone = ReductionTrees().argument("")
    arguments = arguments._replace(
        splits=alone,
        statistics=alone,
        batch=arguments.batch // shape.n * images,
        pixels=min(PIXELS, arguments.pixels),
    )
    tiles = 1 if hasattr(problem, "epilogue") and problem.epilogue.statistics else launch.grid[0]
    wanted = 2
    if case.kind == "dgrad" and not all(map(first_phase_has_taps, shape.window)):
        phases = shape.window.rows.stride * shape.window.cols.stride
        wanted = phases * ceil_div(shape.group_c, launch.constants[3].cols)
    launch = replace(launch, args=(arguments, *columns), grid=(min(wanted, tiles), 1))
    device = simulator(case.arch)
    buffers = [device.upload(np.zeros(each.nbytes, np.uint8)) for each in problem.operands]
    with device.counting() as activity:
        device.prepare(problem, Plan("one launch", (launch,)))(*buffers)
    return activity.kernels[0][1]


def in_main_loop(row):
    files = {source.partition(":")[0] for source in row.instruction.sources}
    return bool(files & {"loader.cuh", "products.cuh"}) and "staging.cuh" not in files


@pytest.mark.parametrize("case", covering(cases(), features))
def test_default_plan_is_efficient(case):
    compiled = compiler.compile_kernel(case.plan.launches[0].unit, case.arch, cubin=True)
    assert compiled.local_bytes == 0
    assert "HMMA" in compiler.sass(compiled)

    counts = run_a_little(case)
    main_loop = counts.where(in_main_loop)
    assert main_loop.shared_wavefronts > 0
    assert main_loop.bank_conflicts == 0
    if case.problem.shape.group_c % 32 == case.problem.shape.group_k % 32 == 0:
        assert counts.global_sectors > 0
        assert counts.sector_efficiency >= 0.9


@pytest.mark.parametrize("kind", ["forward", "dgrad", "wgrad"])
def test_depthwise_layers_spill_nothing_and_load_whole_vectors(kind):
    shape = next(shape for shape in SUITES["untuned"].values() if shape.groups == shape.c == 40)
    (launch,) = conv.plans(passes(shape, bfloat16)[kind], ARCHS[ARCH])[0].launches
    compiled = compiler.compile_kernel(launch.unit, ARCH, cubin=True)
    assert launch.kernel.startswith("conv_depthwise")
    assert compiled.local_bytes == 0
    assert ("LDG.E.64" if kind == "wgrad" else "LDG.E.128") in compiler.sass(compiled)
