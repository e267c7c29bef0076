"""float32 on tensor cores, by three TF32 products."""

import numpy as np
import pytest
from conv_support import passes, simulator

from pycnn.backends.cuda import conv
from pycnn.backends.cuda.arch import ARCHS
from pycnn.backends.cuda.simulated import SimulatedGpu
from pycnn.bench.suites import layer
from pycnn.check import execute
from pycnn.dtypes import float32
from pycnn.problems import Conv, ConvShape
from pycnn.reference import relative_error

LARGE = layer(128, 128, 28, 128, 3)


def plan_by(unit, problem, arch):
    """Unsplit, so that its sums are as long as can be."""
    plans = conv.plans(problem, ARCHS[arch]._replace(max_workspace=0))
    return next(plan for plan in plans if plan.name.startswith(f"implicit {unit}"))


def product(device, unit, x, w):
    problem = Conv(ConvShape.dense(len(x), x.shape[1], len(w)), float32)
    plan = plan_by(unit, problem, device.arch.name)
    return execute(device, problem, {"x": x, "w": w}, plan)["y"].reshape(len(x), len(w))


def error_in_positive_sums(device, terms):
    """Where no error cancels."""
    x, w = np.random.default_rng(0).uniform(0.5, 2, (2, 16, terms)).astype(float32)
    return relative_error(product(device, "3xtf32", x, w), x.astype(float) @ w.T)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("terms", [1, 2**14, pytest.param(2**18, marks=pytest.mark.exhaustive)])
def test_sums_are_as_precise_as_float32(arch, terms):
    assert error_in_positive_sums(simulator(arch), terms) < 4e-6


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("mma_sync<float>(corrections[i][j], rows[i].low, eight_columns(cols.high, j));", ""),
        ("float part[4] = {};", "float part[4]; for (int n = 0; n < 4; ++n) "
         "part[n] = this->sums[i][j][n], this->sums[i][j][n] = 0;"),
    ],
    ids=["a_product_missing", "summed_on_tensor_cores"],
)  # fmt: skip
def test_a_planted_loss_of_precision_is_caught(edit_source, old, new):
    edit_source("cuda/conv/products.cuh", old, new)
    device = SimulatedGpu(ARCHS["sm_80"])
    assert max(error_in_positive_sums(device, terms) for terms in (1, 2**14)) > 2e-5


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_special_values_come_out_as_by_fma(arch):
    limits = np.finfo(float32)
    values = [0, 1, -1, 1 + 2**-20, -1 + 2**-22, 0.3, 1e-30, 1.8e19, limits.max, -np.inf, np.inf]
    tiny = np.array([1e-36, -limits.tiny, 3e-40, -1e-42, limits.smallest_subnormal], float32)
    nans = np.array([0x7FC00000, 0x7F800001, 0xFFFFFFFF], np.uint32).view(float32)
    column = np.concatenate([np.array(values, float32), tiny, nans])[:, None]
    x, w = np.hstack([column, np.zeros_like(column)]), np.hstack([column, np.ones_like(column)])
    got, by_fma = (product(simulator(arch), unit, x, w) for unit in ("3xtf32", "fma"))
    finite = np.isfinite(by_fma)
    np.testing.assert_array_equal(got[~finite], by_fma[~finite])
    assert np.isinf(got[len(values) - 1, len(values) : -len(nans)]).all()
    # A subnormal number is as coarse as the smallest normal one.
    with np.errstate(invalid="ignore"):
        size = np.maximum(abs(column.astype(float)), limits.tiny)
    limit = 3e-6 * np.maximum(size * size.T, limits.tiny)
    assert (abs(got[finite].astype(float) - by_fma[finite]) <= limit[finite]).all()


@pytest.mark.parametrize("scales", [(1e-37, 1e30), (1e37, 1e-37), (1e-19, 1e-19), (1e18, 1e18)])
def test_sums_keep_their_precision_over_the_whole_range(scales, rng):
    x, w = ((rng.uniform(0.5, 2, (16, 64)) * by).astype(float32) for by in scales)
    got = product(simulator("sm_80"), "3xtf32", x, w)
    assert relative_error(got, x.astype(float) @ w.T) < 1e-6


@pytest.mark.parametrize("arch", ARCHS)
def test_it_leads_just_where_tensor_cores_are_over_three_times_as_fast(arch):
    for problem in passes(LARGE, float32).values():
        units = [plan.name.split()[1] for plan in conv.plans(problem, ARCHS[arch])]
        assert (units[0] == "3xtf32") == ("3xtf32" in units) == (arch in ("sm_80", "sm_90a"))
        assert "fma" in units
