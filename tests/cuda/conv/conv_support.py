"""What the tests of the CUDA convolutions share."""

from itertools import combinations

import numpy as np
import pytest

from pycnn.backends import get_device
from pycnn.check import execute, sample
from pycnn.dtypes import FLOATS
from pycnn.problems import ActivationGrad, Conv, ConvDgrad, ConvWgrad, Epilogue
from pycnn.reference import solve


def simulator(arch):
    return get_device(f"sim:{arch}")


def passes(shape, dtype, fused=False, **options):
    """The three passes by name, plain or with all that the shape lets them fuse."""
    pool = fused and min(shape.window.out) > 1
    epilogue = Epilogue(True, pool, "relu", 0.25, True) if fused else Epilogue()
    # A first layer has none.
    activation_grad = ActivationGrad("relu_grad(x0, x1) * 2") if fused and shape.c > 4 else None
    return {
        "forward": Conv(shape, dtype, epilogue=epilogue, **options),
        "dgrad": ConvDgrad(shape, dtype, pooled=pool, activation_grad=activation_grad, **options),
        "wgrad": ConvWgrad(shape, dtype, pooled=pool, bias=fused, **options),
    }


def covering(cases, features):
    """Parameters for all the cases: exhaustive ones, but for a few that show every feature."""
    shown = {name: set(features(case)) for name, case in cases.items()}
    missing, chosen = set().union(*shown.values()), set()
    while missing:
        best = max(shown, key=lambda name: len(shown[name] & missing))
        chosen.add(best)
        missing -= shown[best]
    return [
        pytest.param(case, id=name, marks=() if name in chosen else pytest.mark.exhaustive)
        for name, case in cases.items()
    ]


def pairs(**traits):
    return combinations(traits.items(), 2)


def small_integers(problem):
    """Inputs whose products and sums are exact in any order."""
    rng = np.random.default_rng(0)
    return {
        name: rng.integers(-2, 3, value.shape).astype(value.dtype)
        if value.dtype in FLOATS
        else value
        for name, value in sample(problem, rng).items()
    }


def assert_exact(device, problem, plan, values=None):
    values = values or small_integers(problem)
    expected = solve(problem, values)
    for name, got in execute(device, problem, values, plan).items():
        rounded = expected[name].astype(got.dtype)
        np.testing.assert_array_equal(got.astype(float), rounded.astype(float), f"{name}: {plan}")
