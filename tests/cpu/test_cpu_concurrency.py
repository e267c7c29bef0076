"""The extension's threads and memory pool, beside Python's own threads and processes."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pycnn import problems as p
from pycnn.backends.cpu import CpuDevice
from pycnn.check import execute, sample
from pycnn.dtypes import float32

CONV = p.Conv(p.ConvShape.checked((8, 16, 20, 20), (32, 16, 3, 3)), float32)


def convolved(seed):
    device = CpuDevice(threads=2)
    assert device.plan(CONV).launches[-1].threads == 2
    return execute(device, CONV, sample(CONV, np.random.default_rng(seed)))["y"].tobytes()


def test_python_threads_get_their_own_results():
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(convolved, range(12))) == list(map(convolved, range(12)))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_after_threads_have_run_gives_the_same_bits():
    expected = convolved(0)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(convolved, [0]).get(timeout=120) == expected


@pytest.mark.exhaustive
def test_more_than_two_to_the_31_elements():
    """Takes 9 GB."""
    device, window = CpuDevice(), p.Window.checked("pool", (1024, 1024), (32, 32), (32, 32))
    shape = p.PoolShape(2049, 1, window)
    pool, total = p.MaxPool(shape, float32), p.Reduce(1, 2049 << 20, 1, float32, "sum")
    x, y, mask = (device.allocate(operand.nbytes) for operand in pool.operands)
    device.run(p.Map("copy", (total.length,), (1.0,), p.View(float32, total.length, (1,))), x)
    x.view(np.float32)[-1] = 7
    indices, result = device.allocate(2 * y.nbytes), device.allocate(4)
    device.run(pool, x, y, mask)
    device.run(p.PoolIndices(shape), mask, indices)
    device.run(total, x, result)
    assert y.view(np.float32)[-2:].tolist() == [1, 7]
    assert indices.view(np.int64)[-1] == 1_048_575
    assert result.view(np.float32)[0] == 2049 << 20

    conv = p.Conv(p.ConvShape(2049, 1, 1, window), float32)
    device.run(conv, x, device.upload(np.ones(1024, np.float32)), y)
    assert y.view(np.float32)[-2:].tolist() == [1024, 1030]
