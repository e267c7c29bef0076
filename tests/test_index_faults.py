"""An index that is out of range: who hears of it, and what it may change."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from pycnn.check import execute, sample, verify
from pycnn.dtypes import float32, int64
from pycnn.problems import Map, Scatter, Take, Update


def take(device, index):
    x, indices = device.upload(np.ones(3, float32)), device.upload(np.array([index], int64))
    y = device.allocate(4)
    device.run(Take(1, 1, 3, 1, float32), x, indices, device.fault, y)
    return lambda: device.read(y, (), float32)


def test_a_bad_index_is_raised_once_and_only_in_its_own_thread(device):
    with ThreadPoolExecutor(1) as other:
        read_bad = other.submit(take, device, 7).result()
        assert take(device, 1)() == 1
        with pytest.raises(IndexError, match="index 7 is out of range"):
            other.submit(read_bad).result()
        assert other.submit(read_bad).result() == 0


@pytest.mark.parametrize("bad", [5, -6, 2**40, -(2**63)])
@pytest.mark.parametrize(
    "problem",
    [
        Take(2, 4, 5, 9, float32, shared=True, wraps=True),
        Scatter(2, 4, 5, 9, float32, wraps=True),
        Scatter(2, 4, 5, 9, float32, accumulate=True, wraps=True),
    ],
    ids=["take", "scatter", "scatter_add"],
)
def test_a_bad_index_is_recorded_and_touches_nothing(device, problem, bad, rng):
    values = sample(problem, rng)
    values["indices"].flat[4] = bad
    verify(device, problem, values=values)
    assert execute(device, problem, values)["fault"].tolist() == [5, bad]


def test_a_checked_update_changes_nothing_while_a_fault_is_set(device, rng):
    problem = Update("adam", (2100, 3), float32, checked=True)
    values = sample(problem, rng) | {"fault": np.array([10, 12])}
    results = execute(device, problem, values)
    assert {"param0", "steps1", "v1"} < results.keys()
    for name, after in results.items():
        np.testing.assert_array_equal(after, values[name])
    verify(device, problem, values=values)
    unchecked = Update("adam", (2100, 3), float32)
    assert len(device.plan(problem).launches) == len(device.plan(unchecked).launches)


def test_a_checked_map_changes_nothing_while_a_fault_is_set(device, rng):
    problem = replace(Map.dense("copy", 37, float32), checked=True)
    values = sample(problem, rng) | {"fault": np.array([10, 12])}
    np.testing.assert_array_equal(execute(device, problem, values)["y"], values["y"])
    verify(device, problem, values=values)
