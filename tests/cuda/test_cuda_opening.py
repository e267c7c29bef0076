"""A GPU that cannot be opened says why."""

import sys

import pytest

from pycnn.backends import DeviceUnavailable
from pycnn.backends.cuda import compiler, open_device
from pycnn.backends.cuda.arch import ARCHS


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("cuda:0", {"driver_version": 0}, "no NVIDIA driver"),
        ("cuda:0", {"driver_version": 11080}, "Update the driver"),
        ("cuda:1", {"busy": True}, "busy or unavailable"),
        ("cuda:2", {}, "shows 2 GPU"),
        ("cuda:0", {"arch": ARCHS["sm_75"]._replace(name="sm_61")}, "need sm_75"),
        ("cuda:0", {"arch": ARCHS["sm_75"]._replace(name="sm_990")}, "does not know sm_990"),
    ],
)
def test_an_unusable_gpu_says_why(machine, name, change, reason):
    vars(machine).update(change)
    with pytest.raises(DeviceUnavailable, match=reason):
        open_device(name)


def test_an_old_cupy_is_refused(machine, monkeypatch):
    monkeypatch.setattr("cupy.__version__", "14.0.1")
    with pytest.raises(DeviceUnavailable, match=r"CuPy is 14\.0\.1\. Upgrade it to 14\.1"):
        open_device("cuda:0")
    monkeypatch.setattr("cupy.__version__", "14.1.0")
    open_device("cuda:0")


@pytest.mark.parametrize("name", ["cuda:0", "sim:sm_80"])
def test_an_old_nvrtc_is_refused(machine, monkeypatch, name):
    monkeypatch.setattr(compiler, "version", lambda: (12, 3))
    with pytest.raises(DeviceUnavailable, match=r"NVRTC 12\.4 or later, but found 12\.3"):
        open_device(name)


def test_a_missing_cupy_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(DeviceUnavailable, match=r"pip install 'pycnn\[cuda13\]'"):
        open_device("cuda:0")


@pytest.mark.parametrize("setting", ["LAUNCHER", "POOL", "TUNE", "WORKSPACE_MIB"])
def test_a_bad_setting_is_named(machine, monkeypatch, setting):
    monkeypatch.setenv(f"PYCNN_{setting}", "-1")
    with pytest.raises(ValueError, match=f"PYCNN_{setting} must be"):
        open_device("cuda:0")
