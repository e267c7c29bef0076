"""Every case of every problem, on every device, against the reference."""

import numpy as np
import pytest

import pycnn
from pycnn.backends import get_device
from pycnn.check import Mismatch, cases, check_case, sample, variants, verify
from pycnn.dtypes import FLOATS, bfloat16, float16, float32, float64
from pycnn.problems import ConvPass, Map

# Compiling dominates the simulator's time, so by default each case runs there in float32 and in
# one other type, and the architectures take turns.
OTHERS = (float64, bfloat16, float16)


def simulated_cases():
    for dtype in FLOATS:
        for index, (name, problem) in enumerate(cases(dtype).items()):
            for parity, arch in enumerate(("sm_80", "sm_90a")):
                usual = dtype in (float32, OTHERS[index // 3 % 3]) and index % 2 == parity
                marks = () if usual else pytest.mark.exhaustive
                yield pytest.param(f"sim:{arch}", problem, id=f"{name}-{dtype}-{arch}", marks=marks)


@pytest.mark.parametrize(("name", "problem"), list(simulated_cases()))
def test_simulated_kernels_match_the_reference(name, problem):
    device = get_device(name)
    for variant in variants(device, problem).values():
        verify(device, variant)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_real_devices_match_the_reference(name, dtype):
    if name == "cuda" and not pycnn.cuda.is_available():
        pytest.skip("needs a GPU")
    device = get_device(name)
    outcomes = [each for case in cases(dtype).items() for each in check_case(device, *case)]
    assert len(outcomes) > len(cases(dtype))
    assert [outcome for outcome in outcomes if outcome.error] == []


@pytest.mark.parametrize("fault", ["scaled", "unwritten"])
def test_the_checker_catches_a_planted_fault(fault, rng, monkeypatch):
    device, problem = get_device("cpu"), cases(float32)["ConvWgrad-whole_tiles"]
    honest = device.run

    def faulty(problem, dy, x, dw, db):
        before = dw[-4:].copy()
        honest(problem, dy, x, dw, db)
        if fault == "scaled":
            dw.view(np.float32)[:] *= 1.001
        else:
            dw[-4:] = before

    verify(device, problem, values=sample(problem, rng))
    monkeypatch.setattr(device, "run", faulty)
    with pytest.raises(Mismatch, match="dw differs"):
        verify(device, problem, values=sample(problem, rng))


def test_convolutions_are_checked_under_several_algorithms():
    found = variants(get_device("cpu"), cases(float32)["Conv-whole_tiles"])
    assert len(found) == 3
    assert all(isinstance(variant, ConvPass) for variant in found.values())
    assert list(variants(get_device("cpu"), Map.dense("relu", 4, float32))) == [""]
