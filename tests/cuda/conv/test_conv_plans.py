"""Every plan that the planner offers, against the reference, with all the simulator's checks."""

from typing import NamedTuple

import numpy as np
import pytest
from conv_support import covering, pairs, passes, simulator

from pycnn.backends.cuda import conv
from pycnn.backends.cuda.arch import ARCHS
from pycnn.backends.cuda.conv.tiles import TILES
from pycnn.backends.cuda.launch import Plan
from pycnn.bench.suites import layer
from pycnn.check import verify
from pycnn.dtypes import bfloat16, float16, float32, float64
from pycnn.problems import ConvPass, ConvShape

ARITHMETIC = {  # architecture, type, TF32
    "bfloat16": ("sm_90a", bfloat16, False),
    "float16": ("sm_86", float16, False),
    "tf32": ("sm_80", float32, True),
    "float32": ("sm_80", float32, False),  # by FMA, and by three TF32 products
    "float64": ("sm_80", float64, False),
    "turing": ("sm_75", float16, False),
    "turing_fma": ("sm_75", bfloat16, False),
}

# Just over the widest tile each way, and deep enough to wrap every pipeline.
WIDE = layer(2, 136, (9, 8), 136, (2, 3), pad=1)

RAGGED = {
    "grey": layer(3, 1, (13, 10), 6, 5),
    "rgb_strided": layer(2, 3, (37, 41), 40, (7, 5), 2, dilation=(1, 3)),
    "odd_channels": layer(2, 21, (9, 11), 35, (3, 2), pad=(0, 2)),
    "strided": layer(3, 12, (11, 10), 24, (5, 3), (2, 3)),
    "stride_meets_dilation": layer(2, 8, (13, 14), 8, 3, (2, 4), pad=3, dilation=2),
    "grouped": layer(2, 24, (6, 7), 30, 3, groups=3),
    "depthwise": layer(2, 72, (9, 10), 72, 3, groups=72),
    "depthwise_odd_strided": layer(3, 7, (11, 9), 7, (5, 4), 2, groups=7),
    "pointwise": layer(2, 40, (5, 7), 24, 1),
    "dense": ConvShape.dense(37, 300, 10),
}


def random_shape(seed):
    rng = np.random.default_rng(seed)

    def pair(low, high):
        return tuple(map(int, rng.integers(low, high + 1, 2)))

    groups = int(rng.choice([1, 1, 2, 3]))
    c, k = (groups * int(rng.choice([1, 2, 3, 4, 6, 8, 17, 32, 40])) for _ in range(2))
    kernel, dilation = pair(1, 4), pair(1, 2)
    image = tuple(
        taps * gap + more for taps, gap, more in zip(kernel, dilation, pair(0, 8), strict=True)
    )
    return layer(
        int(rng.integers(1, 5)), c, image, k, kernel, pair(1, 3), pair(0, 3), groups, dilation
    )


class Case(NamedTuple):
    shape: str
    arithmetic: str
    kind: str
    fused: bool
    problem: ConvPass
    plan: Plan

    @property
    def family(self):
        return self.plan.name.split()[0]

    @property
    def tile(self):
        """Which row of the planner's table this is."""
        tile = self.plan.launches[0].constants[3]
        return tile.rows, tile.cols, tile.warps_down


def cases(name, shape, arithmetic, fused, algorithms=("implicit", "im2col", "direct")):
    arch, dtype, tf32 = ARITHMETIC[arithmetic]
    return {
        f"{name}-{arithmetic}-{kind}{'-fused' * fused}-{plan.name}": Case(
            name, arithmetic, kind, fused, problem, plan
        )
        for algorithm in algorithms
        for kind, problem in passes(shape, dtype, fused, algorithm=algorithm, tf32=tf32).items()
        for plan in conv.plans(problem, ARCHS[arch])
    }


def tile_cases():
    found = {}
    for arithmetic in ARITHMETIC:
        for fused in (False, True):
            found |= cases("wide", WIDE, arithmetic, fused, ["implicit"])
    return found


def shape_cases():
    """Shapes take the kinds of arithmetic in turn."""
    shapes = RAGGED | {f"random{seed}": random_shape(seed) for seed in range(6)}
    found, kinds = {}, list(ARITHMETIC)
    for number, (name, shape) in enumerate(shapes.items()):
        for fused in (False, True):
            found |= cases(name, shape, kinds[(number + 3 * fused) % len(kinds)], fused)
    return found


def tile_features(case):
    # Types of one size share all their indexing on the same unit.
    unit = case.plan.name.split()[1], case.problem.dtype.itemsize
    yield from pairs(tile=case.tile, kind=case.kind, fused=case.fused)
    yield from pairs(arithmetic=case.arithmetic, kind=case.kind, fused=case.fused)
    yield case.tile, unit
    yield unit, case.kind
    yield "two-pass" in case.plan.name, case.fused
    yield "then statistics" in case.plan.name


def shape_features(case):
    yield from pairs(family=case.family, kind=case.kind, fused=case.fused)
    # The two that multiply matrices share their geometry.
    yield case.shape, case.family in ("implicit", "im2col") or case.family
    yield from pairs(family=case.family, arithmetic=case.arithmetic)
    yield from pairs(shape=case.shape, kind=case.kind)
    yield "two-pass" in case.plan.name, case.family


TILE_CASES = tile_cases()


@pytest.mark.parametrize(
    "case", covering(TILE_CASES, tile_features) + covering(shape_cases(), shape_features)
)
def test_plan_matches_reference(case):
    verify(simulator(ARITHMETIC[case.arithmetic][0]), case.problem, case.plan)


def test_the_cases_reach_every_tile():
    reached = {case.tile for case in TILE_CASES.values()}
    assert reached == {(tile.rows, tile.cols, tile.warps_down) for tile in TILES}
