"""The simulated machine stays within its block, and off a real GPU."""

import pytest

import pycnn
from pycnn.backends import get_device

pytest.importorskip("cupy")
from simulated_cuda import hooks, simulate


def test_each_machine_is_the_default_device_and_leaves_nothing_behind():
    if not hooks.install():
        pytest.skip(hooks.REAL_GPU)
    cpu = get_device("cpu")
    for arch in ("sm_75", "sm_86"):
        with simulate(arch):
            assert pycnn.rand(1).device is get_device("cuda")
            assert get_device().arch.name == arch and get_device("cpu") is cpu
        assert not pycnn.cuda.is_available() and get_device() is cpu
        pycnn.manual_seed(0)  # which writes to every device that it knows


def test_a_real_gpu_is_left_alone(monkeypatch):
    monkeypatch.setattr(hooks.runtime, "getDeviceCount", lambda: 1)
    monkeypatch.setattr(hooks, "install", hooks.install.__wrapped__)
    with pytest.raises(RuntimeError, match="A real GPU is visible"), simulate():
        pass
