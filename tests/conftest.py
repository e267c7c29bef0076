import contextlib
import gc
import os
from importlib.util import find_spec

import numpy as np
import pytest

from pycnn.backends import DeviceUnavailable, get_device

os.environ["PYCNN_DEVICE"] = "cpu"

if find_spec("cupy"):
    from simulated_cuda import hooks, simulate

    hooks.install()  # before anything imports CuPy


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
def machine(monkeypatch):
    """Simulated GPUs beneath the real CuPy. Set `machine.arch` before opening one."""
    pytest.importorskip("cupy")
    if not hooks.install():
        pytest.skip(hooks.REAL_GPU)
    for setting in ("LAUNCHER", "POOL", "TUNE", "WGMMA", "WORKSPACE_MIB"):
        monkeypatch.delenv(f"PYCNN_{setting}", raising=False)
    with simulate() as machine:
        yield machine


@pytest.fixture
def rng():
    return np.random.default_rng(0)
