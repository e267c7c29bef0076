"""Sharing memory with other libraries. NumPy speaks DLPack for the CPU, and CuPy for a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from pycnn.backends import Device, get_device
from pycnn.backends.plan import ALIGNMENT
from pycnn.core import layout
from pycnn.core.creation import as_dtype, empty
from pycnn.core.recorder import refuse_recording
from pycnn.core.storage import Storage
from pycnn.core.tensor import Tensor
from pycnn.dtypes import bfloat16

_DEVICE_CODES = {"cpu": 1, "cuda": 2}
_LEGACY_STREAM = 1  # the array interface forbids its other name, 0


@contextmanager
def _library(device: Any) -> Iterator[Any]:
    """The device's array library. CuPy orders other streams against its current one."""
    if device.type == "cpu":
        yield np
        return
    import cupy

    with device.stream():
        yield cupy


def _as_array(library: Any, tensor: Tensor, memory: Any) -> Any:
    if library is not np:
        block = library.cuda.UnownedMemory(memory.address, memory.nbytes, memory, _ordinal(tensor))
        memory = library.cuda.MemoryPointer(block, 0)
    return library.ndarray(tensor.shape, tensor.dtype, memory, strides=_byte_strides(tensor))


def _byte_strides(tensor: Tensor) -> tuple[int, ...]:
    strides = layout.view_of(tensor.shape, tensor.dtype).strides
    return tuple(stride * tensor.dtype.itemsize for stride in strides)


def _ordinal(tensor: Tensor) -> int:
    return getattr(tensor.device, "ordinal", 0)


def device_of(tensor: Tensor) -> tuple[int, int]:
    if tensor.device.type not in _DEVICE_CODES:
        raise BufferError(f"The memory of {tensor.device} cannot be shared. Use .numpy().")
    return _DEVICE_CODES[tensor.device.type], _ordinal(tensor)


def export(tensor: Tensor, **options: Any) -> Any:
    device_of(tensor)
    if tensor.requires_grad:
        raise BufferError("A tensor that requires a gradient cannot be shared. Use .detach().")
    if tensor.device.type == "cpu" and tensor.dtype == bfloat16:
        raise BufferError("On the CPU, bfloat16 cannot be shared. Use .float().")
    with _library(tensor.device) as library:
        return _as_array(library, tensor, tensor.memory).__dlpack__(**options)


def cuda_array_interface(tensor: Tensor) -> dict[str, Any]:
    if tensor.device.type != "cuda":
        raise AttributeError(f"A tensor on {tensor.device} has no __cuda_array_interface__.")
    memory: Any = tensor.memory
    gpu: Any = tensor.device
    with gpu.stream() as stream:
        handle = stream.ptr or _LEGACY_STREAM
    return {
        "version": 3,
        "shape": tensor.shape,
        "typestr": tensor.dtype.str,
        # From strides, CuPy would infer that there are bytes at an empty tensor's null address.
        "strides": _byte_strides(tensor) if tensor.numel() else None,
        "data": (memory.address if tensor.numel() else 0, False),
        "stream": handle,
    }


def locate(ext_tensor: Any) -> Device:
    """The device that holds another library's tensor."""
    code, ordinal = ext_tensor.__dlpack_device__()
    if code not in _DEVICE_CODES.values():
        raise BufferError(f"from_dlpack: the data is on device type {code}, not the CPU or CUDA.")
    return get_device("cpu" if code == _DEVICE_CODES["cpu"] else f"cuda:{ordinal}")


def from_dlpack(ext_tensor: Any) -> Tensor:
    """A tensor on the same memory if that lies as ours does (4-D: channels-last), else a copy."""
    refuse_recording("from_dlpack")
    device = locate(ext_tensor)
    with _library(device) as library:
        array = library.from_dlpack(ext_tensor)
        dtype = as_dtype(array.dtype)
        if (storage := _borrowed(device, layout.to_stored(array))) is not None:
            storage.is_shared = True
            return Tensor(storage, array.shape, dtype)
        copy = empty(array.shape, dtype=dtype, device=device)
        _as_array(library, copy, copy.storage.memory)[...] = array
        return copy


def _borrowed(device: Device, stored: Any) -> Storage | None:
    if not stored.flags.c_contiguous or not stored.size:
        return None
    if device.type == "cpu":
        usable = stored.flags.aligned and stored.flags.writeable
        return Storage(device, stored.reshape(-1).view(np.uint8)) if usable else None
    from pycnn.backends.cuda.gpu import GpuMemory

    memory = GpuMemory(stored, stored.data.ptr, stored.nbytes)
    return None if memory.address % ALIGNMENT else Storage(device, memory)
