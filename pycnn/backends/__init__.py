"""Back ends, and the choice of a device by name."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path

from pycnn.backends import cudnn
from pycnn.backends.device import Call, Device, Memory
from pycnn.backends.plan import Plan

__all__ = [
    "KERNELS",
    "Call",
    "Device",
    "DeviceUnavailable",
    "Memory",
    "Plan",
    "cudnn",
    "default_choice",
    "default_device",
    "get_device",
]

_PACKAGE = Path(__file__).parents[1]
# The kernel sources lie inside an installed package, and beside it in a checkout.
KERNELS = (_PACKAGE if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent) / "kernels"

_NAME = re.compile(r"cpu|cuda(:\d+)?|sim(:\w+)?")
_FULL_NAMES = {"cuda": "cuda:0", "sim": "sim:sm_80"}
_default: ContextVar[Device | None] = ContextVar("default_device", default=None)


class DeviceUnavailable(RuntimeError):
    """The device is missing here; the message says how to get it."""


def get_device(device: str | Device | None = None) -> Device:
    """The device of that name. By default: PYCNN_DEVICE, else CUDA if it works, else the CPU."""
    if isinstance(device, Device):
        return device
    if not device and (chosen := _default.get()):
        return chosen
    name = device or os.environ.get("PYCNN_DEVICE")
    return _open(_FULL_NAMES.get(name, name)) if name else _best_device()


def default_choice() -> object:
    """Changes whenever the default device may have. It opens no device."""
    return _default.get() or os.environ.get("PYCNN_DEVICE")


@contextmanager
def default_device(device: str | Device | None) -> Iterator[Device]:
    """Makes a device this thread's default, ahead of PYCNN_DEVICE."""
    token = _default.set(chosen := get_device(device))
    try:
        yield chosen
    finally:
        _default.reset(token)


@cache
def _best_device() -> Device:
    try:
        return get_device("cuda")
    except DeviceUnavailable:
        return get_device("cpu")


@cache
def _open(name: str) -> Device:
    if not _NAME.fullmatch(name):
        raise ValueError(f"There is no device {name!r}: use 'cpu', 'cuda[:N]' or 'sim[:sm_80]'.")
    if name == "cpu":
        from pycnn.backends.cpu import CpuDevice

        return CpuDevice()
    from pycnn.backends.cuda import open_device

    return open_device(name)
