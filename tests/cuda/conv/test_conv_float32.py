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
        ("mma_sync<float>(part, rows[i].low, eight_columns(cols.high, j));", ""),
        ("float part[4] = {};", "float part[4]; for (int n = 0; n < 4; ++n) "
         "part[n] = this->sums[i][j][n], this->sums[i][j][n] = 0;"),
    ],
    ids=["a_product_missing", "summed_on_tensor_cores"],
)  # fmt: skip
def test_a_planted_loss_of_precision_is_caught(edit_source, old, new):
    edit_source("cuda/conv/products.cuh", old, new)
    assert error_in_positive_sums(SimulatedGpu(ARCHS["sm_80"]), 2**14) > 2e-5


def test_special_values_come_out_as_by_fma():
    largest = np.finfo(float32).max
    values = [0, 1, -1, 1 + 2**-20, -1 + 2**-22, 0.3, 1e-30, largest, np.inf, -np.inf, np.nan]
    column = np.array(values, float32)[:, None]
    x, w = np.hstack([column, np.ones_like(column)]), np.hstack([column, np.zeros_like(column)])
    got, by_fma = (product(simulator("sm_90a"), unit, x, w) for unit in ("3xtf32", "fma"))
    assert np.isnan(by_fma).any() and np.isinf(by_fma).any() and (by_fma == largest).any()
    np.testing.assert_allclose(got, by_fma, rtol=2e-6)


@pytest.mark.parametrize("arch", ARCHS)
def test_it_leads_just_where_tensor_cores_are_over_three_times_as_fast(arch):
    for problem in passes(LARGE, float32).values():
        units = [plan.name.split()[1] for plan in conv.plans(problem, ARCHS[arch])]
        assert (units[0] == "3xtf32") == ("3xtf32" in units) == (arch in ("sm_80", "sm_90a"))
        assert "fma" in units
