"""What the tests of tensors, layers and compilation share."""

import copy
import pickle

import numpy as np
import pytest

import pycnn

COPIERS = [copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))]


def host(value):
    """A pycnn or PyTorch tensor, or anything else that NumPy takes, in float64."""
    return np.asarray(value.detach().numpy() if hasattr(value, "detach") else value, np.float64)


def assert_close(got, expected, tolerance=1e-5):
    """The largest error, over the largest finite value, is within the tolerance."""
    got, expected = host(got), host(expected)
    assert got.shape == expected.shape
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * largest)


def assert_same_state(got, expected, tolerance=1e-5):
    got, expected = got.state_dict(), expected.state_dict()
    assert list(got) == list(expected)
    for name in expected:
        assert_close(got[name], expected[name], tolerance)


def leaf(values, device, dtype=np.float32):
    return pycnn.tensor(np.asarray(values, dtype), device=device, requires_grad=True)


def small_net(nn):
    """Built from pycnn.nn or torch.nn, for images of 3x8x8 in four classes."""
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 8, 3, padding=1, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(128, 4),
    )


def small_batches(count, size=6):
    rng = np.random.default_rng(1)
    return [
        (rng.standard_normal((size, 3, 8, 8), np.float32), rng.integers(0, 4, size))
        for _ in range(count)
    ]


def assert_alike(got, expected):
    """Two nests have the same structure and plain values, and close tensors and floats."""
    if hasattr(expected, "detach") or isinstance(expected, float):
        assert_close(got, expected)
    elif isinstance(expected, dict):
        assert_alike(list(got.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        assert len(got) == len(expected), (got, expected)
        for pair in zip(got, expected, strict=True):
            assert_alike(*pair)
    else:
        assert got == expected


def as_in_torch(program):
    """Makes a test of a generator that takes either library: both must yield the same."""

    def test():
        assert_alike(list(program(pycnn)), expected := list(program(pytest.importorskip("torch"))))
        assert expected

    return test


class Box:
    def __init__(self, value):
        self.value = value

    def put(self, value):
        self.value = value


def both(scenario):
    """What a scenario sees compiled, which must be what it sees eagerly; and its last function."""
    made = []
    expected = scenario(lambda function: function)
    seen = scenario(lambda function: made.append(pycnn.compile(function)) or made[-1])
    assert seen == expected, f"compiled: {seen}\neager: {expected}"
    return made[-1]
