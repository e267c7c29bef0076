"""Sizes near or beyond a kernel's integers give the right result, or an error that names them."""

import numpy as np
import pytest

from pycnn import problems as p
from pycnn.backends import get_device
from pycnn.check import execute, sample, verify
from pycnn.dtypes import float32
from pycnn.reference import solve

FAR = 2**29 - 4
PASSES = [p.Conv, p.ConvDgrad, p.ConvWgrad]


def conv(**geometry):
    return p.ConvShape.checked((1, 16, 5, 5), (4, 16, 3, 3), **geometry)


def pool(*geometry):
    return p.PoolShape.checked("pool", 1, 4, p.Window.checked("pool", (5, 5), *geometry))


@pytest.mark.parametrize("kind", PASSES)
def test_a_vast_dilation_leaves_only_the_middle_tap(device, kind, rng):
    vast, modest = (kind(conv(padding=(d, d), dilation=(d, d)), float32) for d in (FAR, 5))
    values = sample(modest, rng)
    for name, expected in solve(modest, values).items():
        np.testing.assert_allclose(execute(device, vast, values)[name], expected, atol=1e-4)


@pytest.mark.parametrize("kind", PASSES)
def test_a_vast_stride_leaves_one_window(device, kind):
    problem = kind(conv(stride=(2 * FAR, 2 * FAR)), float32)
    if kind is p.ConvDgrad and device.type != "cpu":
        with pytest.raises(ValueError, match="product of the strides"):
            device.plan(problem)
    else:
        verify(device, problem)


@pytest.mark.parametrize("kind", [p.MaxPool, p.MaxPoolGrad])
def test_vast_pools(device, kind):
    verify(device, kind(pool((2, 2), (2 * FAR, 2 * FAR)), float32))
    verify(device, kind(pool((3, 3), (1, 1), (FAR, FAR), (FAR, FAR)), float32))


@pytest.mark.parametrize("size", [2**30, 2**31, 2**32 + 2, 2**64])
def test_larger_distances_are_named(size):
    for name in ("stride", "dilation"):
        with pytest.raises(ValueError, match=f"the {name} may be at most"):
            p.Window.checked("conv2d", (5, 5), (1, 1), **{name: (1, size)})
    with pytest.raises(ValueError, match="padded image size may be at most"):
        conv(padding=(size, 0))
    with pytest.raises(ValueError, match="output size may be at most"):
        p.Window.adaptive("pool", (5, 5), (size, 1))
    with pytest.raises(ValueError, match="divisor must be from 1"):
        p.AvgPool(pool((2, 2)), float32, 2 * size)


def test_direct_convolution_refuses_to_write_out_vast_padding():
    problem = p.Conv(conv(padding=(FAR, FAR), dilation=(FAR, FAR)), float32, "direct")
    with pytest.raises(ValueError, match="Use 'auto'"):
        get_device("cpu").plan(problem)


@pytest.mark.parametrize("nbytes", [2**63, 2**64 - 8, 2**70])
def test_a_size_that_would_wrap_round_is_out_of_memory(nbytes):
    with pytest.raises(MemoryError, match=str(nbytes)):
        get_device("cpu").allocate(nbytes)


def test_an_adaptive_window_has_room_for_its_longest():
    for size, out in np.ndindex(30, 30):
        axis = p.Axis.adaptive(size + 1, out + 1)
        assert axis.taps == max(map(axis.length, range(axis.out)))
