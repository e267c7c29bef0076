"""PyTorch's memory, streams and threads, as pycnn's devices use them."""

from __future__ import annotations

import ctypes
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch

from pycnn.backends import Device, Memory, get_device
from pycnn.backends.cpu import CpuDevice
from pycnn.dtypes import FLOATS

DTYPES = {getattr(torch, str(dtype)): dtype for dtype in FLOATS}
_cpu_with_threads = cache(lambda count: CpuDevice(threads=count))


def device_of(device: torch.device) -> Device:
    if device.type == "cpu":
        return _cpu_with_threads(torch.get_num_threads())
    return get_device(str(device))


def on_current_stream(device: Any) -> AbstractContextManager[None]:
    """PyTorch reuses a freed tensor's memory at once, which is safe only within its own stream."""
    if device.type == "cpu":
        return nullcontext()
    return device.on_stream(torch.cuda.current_stream(device.ordinal).cuda_stream)


def allocate(device: Any, nbytes: int) -> torch.Tensor:
    """From a pool. On the CPU PyTorch has none, and would fault every page in afresh."""
    if device.type == "cpu":
        return torch.from_numpy(device.allocate(nbytes))
    return torch.empty(nbytes, dtype=torch.uint8, device=device.name)


def memory_at(device: Device, address: int, nbytes: int) -> Memory:
    """It does not keep the bytes alive."""
    if device.type == "cpu":
        return np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(address))
    from pycnn.backends.cuda.gpu import GpuMemory

    return GpuMemory(None, address, nbytes)
