"""A replay reads its arguments where they lie, and writes its results to their own memory."""

import numpy as np
import pytest

import pycnn
from pycnn.backends import get_device


def test_each_call_has_its_own_arguments_and_results(pool, gpu, machine, rng):
    @pycnn.compile
    def both(a, b):
        return a * 2, b.sum() - 1

    arrays = rng.standard_normal((14, 2, 9), np.float32)  # more than the race of two graphs takes
    results = [both(*(pycnn.tensor(each, device=gpu) for each in pair)) for pair in arrays]
    assert both.traces == 2
    for (a, b), (doubled, total) in zip(arrays, results, strict=True):
        np.testing.assert_array_equal(doubled.numpy(), 2 * a)
        assert total.item() == pytest.approx(b.sum() - 1, abs=1e-5)


def test_a_replay_is_one_graph_and_changes_only_what_moved(machine):
    if "native" not in get_device("cuda").launchers:
        pytest.skip("needs the native launcher")
    total = pycnn.zeros(9, device="cuda")
    add = pycnn.compile(lambda x: (total.add_(x), None)[1])
    a, b = (pycnn.full((9,), value, device="cuda") for value in (1.0, 10.0))
    for _ in range(3):
        add(a)
    launches, changes = len(machine.launches), machine.nodes_changed
    for x in (a, a, b, b):
        add(x)
    assert (len(machine.launches), machine.nodes_changed) == (launches, changes + 1)
    assert total.tolist() == [25.0] * 9


def test_rows_of_a_data_set_are_copied_only_if_they_are_unaligned():
    device = get_device("sim")
    data = pycnn.arange(40.0, device=device).reshape(20, 2)
    negated = pycnn.compile(lambda x: -x)
    launches = []
    for first in range(1, 8):
        rows = data[first : first + 3]
        with device.counting() as counts:
            result = negated(rows)
        launches.append(counts.launches)
        assert result.flatten().tolist() == [-at for at in range(2 * first, 2 * first + 6)]
    assert launches[2:] == [2, 1, 2, 1, 2]
