import contextlib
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


@pytest.fixture(params=_device_names())
def device(request):
    return get_device(request.param)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
