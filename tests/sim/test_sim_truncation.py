"""How tensor cores round: toward zero, after aligning a block of terms to the largest."""

from fractions import Fraction
from math import frexp, trunc

import numpy as np
import pytest
from sim_support import run

from pycnn.sim import layouts
from pycnn.sim.tensor_core import Adder, multiply_matrices

MMA = """asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
    "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
    : "+f"(c[t]), "+f"(c[t + 32]), "+f"(c[t + 64]), "+f"(c[t + 96])
    : "r"(a[t]), "r"(a[t + 32]), "r"(a[t + 64]), "r"(a[t + 96]), "r"(b[t]), "r"(b[t + 32]));"""
ULP = 2.0**-23


def mma(a, b, c, arch):
    sums = c.astype(np.float32).take(layouts.accumulator(8))
    left, right = a.take(layouts.a_fragment(16, 2)), b.take(layouts.b_fragment(16, 2))
    run("const int* a, const int* b, float* c", MMA, left, right, sums, block=32, arch=arch)
    result = np.empty((16, 8), np.float32)
    result.put(layouts.accumulator(8), sums)
    return result


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("products", "on_ampere", "on_hopper"),
    [
        ([0.75], 0, 0),  # to nearest, it would be 1
        ([0.5] * 2, 1, 1),
        ([0.25] * 4, 0, 1),  # Hopper keeps one more bit
        ([0.125] * 8, 0, 0),
        ([0.5, *[0] * 7, 0.5], 0, 1),  # and adds twice as many terms at once
    ],
)
def test_what_small_products_add_to_one(products, on_ampere, on_hopper, sign):
    """All in units of the last place."""
    a, b = np.zeros((16, 16), np.float16), np.full((16, 8), 2.0**-13, np.float16)
    a[:, : len(products)] = np.multiply(products, sign * 2.0**-10)
    for arch, gain in (("80", on_ampere), ("90", on_hopper)):
        assert (mma(a, b, np.full((16, 8), sign), arch) == sign * (1 + gain * ULP)).all()


def exactly(a, b, c, block, bits):
    """The same rule in rational arithmetic, for operands that are not subnormal."""

    def exponent(value):
        return frexp(value)[1] - 1

    def truncated(value, power):
        return trunc(Fraction(value) / Fraction(2) ** power) * Fraction(2) ** power

    for first in range(0, len(a), block):
        pairs = list(zip(a[first : first + block], b[first : first + block], strict=True))
        top = max(exponent(c), *(exponent(x) + exponent(y) for x, y in pairs))
        total = sum(truncated(term, top - bits) for term in (c, *(x * y for x, y in pairs)))
        c = float(truncated(total, exponent(total) - 23))
    return c


@pytest.mark.parametrize(("arch", "block", "bits"), [("86", 8, 24), ("90", 16, 25)])
def test_random_sums_follow_the_rule(arch, block, bits, rng):
    a, b = (rng.standard_normal(shape).astype(np.float16) for shape in ((16, 16), (16, 8)))
    c = rng.standard_normal((16, 8), np.float32)
    expected = [
        [exactly(a[i].tolist(), b[:, j].tolist(), c[i, j].item(), block, bits) for j in range(8)]
        for i in range(16)
    ]
    np.testing.assert_array_equal(mma(a, b, c, arch), expected)
    whole = multiply_matrices(np.float32(a), np.float32(b), c, Adder.of(int(arch), "f16"))
    np.testing.assert_array_equal(whole, expected)


def test_infinities_and_nans_pass_through():
    a, b, c = np.ones((16, 16), np.float16), np.ones((16, 8), np.float16), np.zeros((16, 8))
    a[0, 0], a[1, :2], a[2, 9], c[3] = np.inf, (np.inf, -np.inf), np.nan, -np.inf
    np.testing.assert_array_equal(mma(a, b, c, "80")[:5, 0], [np.inf, np.nan, np.nan, -np.inf, 16])
