"""A GPU's tensors, shared with the real CuPy."""

import numpy as np
import pytest

import pycnn

SHAPE = 2, 3, 4, 5


def values(dtype=np.float32):
    return np.arange(np.prod(SHAPE)).reshape(SHAPE).astype(dtype)


@pytest.mark.parametrize("route", ["from_dlpack", "asarray"])
def test_cupy_writes_to_our_memory(cupy, route):
    x = pycnn.tensor(values(), device="cuda")
    theirs = getattr(cupy, route)(x)
    theirs[:, 1] += 1
    np.testing.assert_array_equal(x.numpy(), values() + (np.arange(3) == 1)[:, None, None])


@pytest.mark.parametrize("route", ["from_dlpack", "asarray"])
@pytest.mark.parametrize("shape", [(0,), (0, 3), (2, 0), (2, 0, 4, 5)])
def test_an_empty_tensor_is_shared(cupy, route, shape):
    theirs = getattr(cupy, route)(pycnn.empty(shape, device="cuda"))
    assert theirs.shape == pycnn.from_dlpack(theirs).shape == shape


@pytest.mark.parametrize("dtype", [pycnn.float32, pycnn.bfloat16])
def test_a_round_trip_copies_nothing_and_keeps_the_memory(cupy, dtype):
    x = pycnn.tensor(values(dtype), device="cuda:1")
    address, back = x.memory.address, pycnn.from_dlpack(cupy.from_dlpack(x))
    del x
    pycnn.cuda.empty_cache()
    assert (back.device.name, back.memory.address, back.dtype) == ("cuda:1", address, dtype)
    np.testing.assert_array_equal(back.float().numpy(), values())


def test_channels_first_memory_is_shared(cupy):
    flat = pycnn.tensor(values().ravel(), device="cuda")
    ours = pycnn.from_dlpack(cupy.from_dlpack(flat).reshape(SHAPE))
    ours *= 2
    np.testing.assert_array_equal(ours.numpy(), values() * 2)
    np.testing.assert_array_equal(flat.numpy(), values().ravel() * 2)


def test_misaligned_memory_is_shared(cupy):
    whole = pycnn.tensor(values().ravel(), device="cuda")
    ours = pycnn.from_dlpack(cupy.from_dlpack(whole)[1:])
    whole *= 2
    assert ours.sum().item() == 2 * values().sum()
    ours.fill_(1)
    assert whole.tolist() == [0] + [1] * len(ours)
