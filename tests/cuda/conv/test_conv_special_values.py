"""A NaN, an infinity or a huge value reaches just the sums that read it."""

from itertools import product

import numpy as np
import pytest
from conv_support import assert_exact, passes, simulator, small_integers
from wgmma_support import HOPPER, SMALL_HOPPER, plan_of

from pycnn.backends.cuda import conv
from pycnn.bench.suites import layer
from pycnn.check import execute
from pycnn.dtypes import bfloat16, float32
from pycnn.problems import Conv, ConvWgrad, Epilogue
from pycnn.reference import solve

RAGGED = layer(3, 8, (7, 9), 16, 3, 2)
# Words in a plan's name, and a layer that is offered such a plan.
FAMILIES = {
    "implicit mma": (RAGGED, bfloat16, "auto"),
    "implicit 3xtf32": (RAGGED, float32, "auto"),
    "implicit fma": (RAGGED, float32, "auto"),
    "skipping": (layer(64, 64, 2, 64, 3), bfloat16, "auto"),
    "halo": (layer(3, 3, (7, 9), 16, 3), bfloat16, "auto"),
    "thin": (layer(2, 4, (7, 9), 16, 3, 2), float32, "auto"),
    "depthwise": (layer(2, 8, (7, 9), 8, 3, 2, groups=8), float32, "auto"),
    "im2col": (RAGGED, float32, "im2col"),
    "direct": (RAGGED, float32, "direct"),
    "ping-pong boxes": (RAGGED, bfloat16, "wgmma"),
    "ping-pong halo": (layer(3, 8, (7, 9), 16, 3), bfloat16, "wgmma"),
}


@pytest.mark.parametrize(
    ("words", "kind"),
    [
        (words, kind)
        for words, kind in product(FAMILIES, ("forward", "dgrad", "wgrad"))
        if words != "thin" or kind == "dgrad"
    ],
)
def test_whatever_else_a_tile_loads(words, kind):
    shape, dtype, algorithm = FAMILIES[words]
    problem = passes(shape, dtype, algorithm=algorithm)[kind]
    plan = next(plan for plan in conv.plans(problem, SMALL_HOPPER) if words in plan.name)
    values = {name: np.abs(value) + 1 for name, value in small_integers(problem).items()}
    images = values["dy" if kind == "dgrad" else "x"]
    images[0, 0, -1, 0], images[1, -1, 0, 1], images[-1, -1, -1, 2] = np.inf, 2.0**100, np.nan
    (expected,) = solve(problem, values).values()
    (got,) = execute(simulator(HOPPER.name), problem, values, plan).values()
    ordinary = expected < 2**24
    assert ordinary.any() and np.isinf(expected).any() and np.isnan(expected).any()
    np.testing.assert_array_equal(got[ordinary], expected[ordinary].astype(got.dtype))
    np.testing.assert_allclose(got[~ordinary].astype(float), expected[~ordinary], rtol=1e-5)


@pytest.mark.parametrize("wanted", ["ping-pong", "ping-pong halo"])
@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_wgrad_keeps_an_infinity_within_the_taps_that_read_it(value, wanted):
    problem = ConvWgrad(layer(3, 8, (7, 5), 8, 3, pad=0), bfloat16, "wgmma")
    values = {name: np.abs(each) + 1 for name, each in small_integers(problem).items()}
    for channel, corner in enumerate(product((0, -1), repeat=3)):
        values["x"][*corner, channel] = value
    assert np.isfinite(solve(problem, values)["dw"]).mean() == 8 / 9
    assert_exact(simulator(HOPPER.name), problem, plan_of(problem, wanted), values)


def test_a_fused_pool_keeps_the_first_maximum_and_the_last_nan():
    problem = Conv(layer(1, 1, (2, 6), 1, 1), float32, epilogue=Epilogue(pool=True))
    x = np.array([[5, 5, np.nan, 1, -np.inf, -np.inf], [5, 5, np.nan, 2, -np.inf, -np.inf]])
    got = execute(simulator("sm_80"), problem, {"x": x, "w": np.ones(1)})
    np.testing.assert_array_equal(got["y"].ravel(), [5, np.nan, -np.inf])
    np.testing.assert_array_equal(got["mask"].ravel(), [0, 2, 0])
