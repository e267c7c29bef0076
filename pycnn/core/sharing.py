"""Sharing memory with other libraries. NumPy speaks DLPack for the CPU, and CuPy for a GPU."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import numpy as np

from pycnn import core
from pycnn.backends import Device, Memory, get_device
from pycnn.backends.plan import ALIGNMENT
from pycnn.core import creation, host, layout, views
from pycnn.core.context import context
from pycnn.core.layout import Layout, Strided
from pycnn.core.recorder import eagerly, interrupt_recording
from pycnn.core.storage import CACHED, Storage
from pycnn.dtypes import Array, bfloat16, uint8
from pycnn.problems import Shape

if TYPE_CHECKING:
    from pycnn.core.tensor import Tensor

_DEVICE_CODES = {"cpu": 1, "cuda": 2}
_LEGACY_STREAM = 1  # the array interface forbids its other name, 0
_COPIED = "It is a copy of an array whose memory it cannot share. Change a clone()."


def _place(x: Tensor) -> Strided | None:
    """Where the elements lie in the root, in bytes, if strides can say it."""
    return _in_bytes(x.shape, x.layout, x.dtype.itemsize)[0]


@lru_cache(CACHED)
def _in_bytes(shape: Shape, place: Layout | None, size: int) -> tuple[Strided | None, bool]:
    """Also tells whether those strides are other than PyTorch's."""
    place = place or layout.plain(shape)
    if (real := place.strided) is None:
        return None, True
    steps = tuple(step * size for step in real.strides)
    return Strided(shape, steps, real.offset * size), not real.steps_like(place.own.strides)


class _Lease:
    """The owner of a NumPy array on a storage's memory. While it lives, that can change unseen."""

    def __init__(self, storage: Storage, memory: Any) -> None:
        self.storage, self.memory = storage, memory
        self.__array_struct__ = memory.__array_struct__

    def __del__(self) -> None:
        self.storage.release()


class Mirror(_Lease):
    """The owner of a copy of a view that no strides describe. Each write to its root renews it."""

    def __init__(self, x: Tensor, place: Layout) -> None:
        x.root.share()
        super().__init__(x.root, x.device.allocate(x.numel() * x.dtype.itemsize))
        self.place, self.values = place, self.memory.view(x.dtype).reshape(x.shape)

    def refresh(self) -> None:
        with eagerly():
            dense: Any = views.copy_out(self.storage, self.place, self.values.dtype).memory
        stored = layout.to_stored(self.values)
        stored[...] = dense.view(stored.dtype).reshape(stored.shape)


def _mirrored(x: Tensor, place: Layout) -> Array:
    mirrors = x.root.mirrors = x.root.mirrors or WeakValueDictionary()
    mirror = mirrors[place] = mirrors.get(place) or Mirror(x, place)
    mirror.refresh()  # another array may have written to the root
    return np.ndarray(x.shape, x.dtype, np.asarray(mirror))


class _Reordered(np.ndarray[Any, Any]):
    """An array on channels-last memory. NumPy copies to reshape it where, for PyTorch's array, it
    would not. Such a copy is read-only, so that a write to it cannot be lost."""

    def _guarded(self, result: Array) -> Array:
        owner: Any = self
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if (
            isinstance(owner, tuple)
            and isinstance(owner[0], _Lease)
            and not np.may_share_memory(self, result)
        ):
            result.flags.writeable = False
        return result

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return self._guarded(np.asarray(self).reshape(*shape, **options))

    def ravel(self, order: Any = "C") -> Any:
        return self._guarded(np.asarray(self).ravel(order))

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.ascontiguousarray(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def _read_only(array: Array) -> Array:
    array.flags.writeable = False
    return array


def numpy(x: Tensor) -> Array:
    """On the CPU, an array on the same memory. Where there can be none, a read-only copy."""
    place, reordered = _in_bytes(x.shape, x.layout, x.dtype.itemsize)
    if x.device.type != "cpu":
        return _read_only(host.read(x))
    host.announce_read(x)
    x.device.raise_faults()
    if place is None:
        return _read_only(_mirrored(x, x.layout or layout.plain(x.shape)))
    whole = np.asarray(_Lease(x.root, x.root.share()))
    array = np.ndarray(x.shape, x.dtype, whole, place.offset, place.strides)
    if x.root.read_only:
        array.flags.writeable = False
    return array.view(_Reordered) if reordered else array


def as_array(x: Tensor, dtype: Any = None, copy: bool | None = None) -> Array:
    if copy is False and (x.device.type != "cpu" or _place(x) is None):
        raise ValueError("This tensor cannot become a NumPy array without a copy.")
    return np.asarray(host.read(x), dtype) if copy else np.array(numpy(x), dtype, copy=copy)


def memory(x: Tensor) -> Memory:
    """The bytes on the device, for a kernel of one's own. Four dimensions lie as NHWC.

    Of a view whose elements do not lie so, it is a copy for reading.
    """
    interrupt_recording("direct access to a tensor's memory")
    if context.tracer is not None:
        context.tracer.read(x)
    x.root.share()
    return x.storage.pinned()


@contextmanager
def _library(device: Any) -> Iterator[Any]:
    """The device's array library. CuPy orders other streams against its current one."""
    if device.type == "cpu":
        yield np
        return
    import cupy

    with device.stream():
        yield cupy


def _on_gpu(cupy: Any, x: Tensor, memory: Any, place: Strided) -> Any:
    block = cupy.cuda.UnownedMemory(memory.address, memory.nbytes, memory, _ordinal(x))
    pointer = cupy.cuda.MemoryPointer(block, place.offset)
    return cupy.ndarray(x.shape, x.dtype, pointer, strides=place.strides)


def _ordinal(x: Tensor) -> int:
    return getattr(x.device, "ordinal", 0)


def _shared(x: Tensor) -> tuple[Any, Strided]:
    if (place := _place(x)) is None:
        raise BufferError("No strides describe this view of channels-last memory. Use .clone().")
    return memory(core.Tensor(x.root, (), x.dtype)), place


def device_of(x: Tensor) -> tuple[int, int]:
    if x.device.type not in _DEVICE_CODES:
        raise BufferError(f"The memory of {x.device} cannot be shared. Use .numpy().")
    return _DEVICE_CODES[x.device.type], _ordinal(x)


def to_dlpack(x: Tensor, **options: Any) -> Any:
    device_of(x)
    if x.requires_grad:
        raise BufferError("A tensor that requires a gradient cannot be shared. Use .detach().")
    if x.device.type == "cpu" and x.dtype == bfloat16:
        raise BufferError("On the CPU, bfloat16 cannot be shared. Use .float().")
    shared = _shared(x)
    with _library(x.device) as library:
        return (numpy(x) if library is np else _on_gpu(library, x, *shared)).__dlpack__(**options)


def cuda_array_interface(x: Tensor) -> dict[str, Any]:
    if x.device.type != "cuda":
        raise AttributeError(f"A tensor on {x.device} has no __cuda_array_interface__.")
    whole, place = _shared(x)
    gpu: Any = x.device
    with gpu.stream() as stream:
        handle = stream.ptr or _LEGACY_STREAM
    return {
        "version": 3,
        "shape": x.shape,
        "typestr": x.dtype.str,
        # From strides, CuPy would infer that there are bytes at an empty tensor's null address.
        "strides": place.strides if x.numel() else None,
        "data": (whole.address + place.offset if x.numel() else 0, False),
        "stream": handle,
    }


def locate(ext_tensor: Any) -> Device:
    """The device that holds another library's tensor."""
    code, ordinal = ext_tensor.__dlpack_device__()
    if code not in _DEVICE_CODES.values():
        raise BufferError(f"from_dlpack: the data is on device type {code}, not the CPU or CUDA.")
    return get_device("cpu" if code == _DEVICE_CODES["cpu"] else f"cuda:{ordinal}")


def from_array(array: Array, device: Device) -> Tensor:
    """A tensor on the array's memory if there can be one, or else a read-only copy."""
    interrupt_recording("sharing a NumPy array")
    x = _borrowed(np.asarray(array), device) if device.type == "cpu" else None
    if x is None:
        x = creation.tensor(array, device=device)
        x.root.read_only = _COPIED if array.size else ""
    return x


def from_dlpack(ext_tensor: Any) -> Tensor:
    """A tensor on the same memory if there can be one, or else a read-only copy."""
    interrupt_recording("from_dlpack")
    device = locate(ext_tensor)
    with _library(device) as library:
        array = library.from_dlpack(ext_tensor)
        if library is np:
            return from_array(array, device)
        if (x := _borrowed(array, device)) is None:
            x = creation.empty(array.shape, dtype=array.dtype, device=device)
            _on_gpu(library, x, x.root.memory, _place(x) or Strided((), ()))[...] = array
            x.root.read_only = _COPIED if array.size else ""
        return x


def _borrowed(array: Any, device: Device) -> Tensor | None:
    dtype = creation.as_dtype(array.dtype)
    lead = 0 if device.type == "cpu" else array.data.ptr % ALIGNMENT
    found = _from_bytes(array.shape, array.strides, lead, dtype.itemsize)
    if dtype != array.dtype or found is None:
        return None
    place, nbytes = found
    if device.type == "cpu":
        flags = array.flags
        if not flags.aligned:
            return None
        if flags.c_contiguous:
            whole = array.ravel().view(uint8)
        else:
            start = array[(slice(1),) * array.ndim].reshape(1).view(uint8)
            whole = np.lib.stride_tricks.as_strided(start, (nbytes,), (1,))
        storage = Storage(device, whole, "" if flags.writeable else "Its array is read-only.")
    else:
        from pycnn.backends.cuda.gpu import GpuMemory

        # A storage starts at an aligned address, as every allocation on a GPU does.
        storage = Storage(device, GpuMemory(array, array.data.ptr - lead, nbytes))
    storage.sharers += 1
    return core.Tensor(storage, array.shape, dtype, place)


@lru_cache(CACHED)
def _from_bytes(
    shape: Shape, strides: Shape, lead: int, size: int
) -> tuple[Layout | None, int] | None:
    """The layout of an array that starts `lead` bytes into a storage, and that storage's size."""
    steps = [stride if length > 1 else 0 for length, stride in zip(shape, strides, strict=True)]
    if 0 in shape or any(step < 0 or step % size for step in (lead, *steps)):
        return None
    own = Strided(shape, tuple(step // size for step in steps), lead // size)
    reach = sum((length - 1) * step for length, step in zip(shape, own.strides, strict=True))
    span = own.offset + reach + 1
    return layout.simplest(own, Strided.contiguous((span,))), span * size
