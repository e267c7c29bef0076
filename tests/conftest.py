import contextlib
import gc
import os

import numpy as np
import pytest

from pycnn.backends import DeviceUnavailable, get_device

os.environ["PYCNN_DEVICE"] = "cpu"


def _device_names():
    names = ["cpu", "sim"]
    with contextlib.suppress(DeviceUnavailable, ImportError):
        names.append(get_device("cuda").type)
    return names


@pytest.fixture(autouse=True, scope="module")
def short_collections():
    """Otherwise each collection walks all that PyTorch, Numba and earlier tests have loaded."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=_device_names())
def device(request):
    return get_device(request.param)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
