"""New tensors, from host data or from nothing."""

from __future__ import annotations

from functools import lru_cache
from math import prod
from typing import Any, TypeAlias, TypedDict, Unpack

import numpy as np

from pycnn import dtypes
from pycnn.backends import Device, get_device
from pycnn.core import layout
from pycnn.core.context import context
from pycnn.core.recorder import refuse_recording
from pycnn.core.storage import Storage, allocate, filling, run
from pycnn.core.tensor import Tensor
from pycnn.dtypes import Array, DType, float32, float64
from pycnn.problems import Shape

Where: TypeAlias = str | Device | None


class Options(TypedDict, total=False):
    dtype: Any
    device: Where
    requires_grad: bool


@lru_cache(64)
def as_dtype(dtype: Any) -> DType:
    native = np.dtype(dtype).newbyteorder("=")
    if native not in dtypes.ALL:
        known = ", ".join(map(str, dtypes.ALL))
        raise TypeError(f"A tensor cannot hold {native}. Convert the data to one of {known}.")
    return dtypes.ALL[dtypes.ALL.index(native)]


def tensor(
    data: Any, dtype: Any = None, device: Where = None, requires_grad: bool = False
) -> Tensor:
    """A copy of the data. An array keeps its dtype, and Python's floats become float32."""
    if isinstance(data, Tensor):
        copy = data.detach().to(device=device, dtype=dtype, copy=True)
        return copy.requires_grad_(requires_grad)
    array = np.asarray(data)
    if isinstance(data, np.ndarray):
        refuse_recording("a copy of a NumPy array")
    elif dtype is None and array.dtype == float64 and not isinstance(data, np.generic):
        dtype = float32
    array = array.astype(as_dtype(array.dtype if dtype is None else dtype), copy=False)
    return _upload(array, get_device(device)).requires_grad_(requires_grad)


def as_tensor(data: Any, dtype: Any = None, device: Where = None) -> Tensor:
    """A tensor as it is, with its history, if it has that dtype and device; else a copy."""
    if isinstance(data, Tensor):
        return data.to(device=device, dtype=dtype)
    return tensor(data, dtype, device)


def is_tensor(obj: object) -> bool:
    return isinstance(obj, Tensor)


def from_numpy(array: Array) -> Tensor:
    """A copy of the array on the default device, where new layers are too."""
    return tensor(array)


def _upload(array: Array, device: Device) -> Tensor:
    storage = Storage(device, device.upload(layout.to_stored(array)))
    result = Tensor(storage, array.shape, as_dtype(array.dtype))
    # Each replay starts from a copy, in case the function goes on to change it in place.
    return result if context.recorder is None else result.clone()


def checked_shape(sizes: tuple[Any, ...]) -> Shape:
    shape = layout.as_shape(sizes)
    if min(shape, default=0) < 0:
        raise ValueError(f"A shape cannot have a negative size, as {shape} does.")
    return shape


def empty(
    *size: Any, dtype: Any = None, device: Where = None, requires_grad: bool = False
) -> Tensor:
    shape, dtype = checked_shape(size), as_dtype(float32 if dtype is None else dtype)
    storage = allocate(get_device(device), prod(shape) * dtype.itemsize)
    return Tensor(storage, shape, dtype).requires_grad_(requires_grad)


def full(
    size: Any,
    fill_value: float,
    *,
    dtype: Any = None,
    device: Where = None,
    requires_grad: bool = False,
) -> Tensor:
    if dtype is None:
        dtype = float32 if isinstance(fill_value, float) else type(fill_value)
    shape, dtype = checked_shape((size,)), as_dtype(dtype)
    (storage,) = run(filling(prod(shape), dtype, fill_value), get_device(device))
    return Tensor(storage, shape, dtype).requires_grad_(requires_grad)


def zeros(*size: Any, **options: Unpack[Options]) -> Tensor:
    return full(layout.as_shape(size), 0.0, **options)


def ones(*size: Any, **options: Unpack[Options]) -> Tensor:
    return full(layout.as_shape(size), 1.0, **options)


def options_of(x: Tensor, options: Options) -> Options:
    return {"dtype": x.dtype, "device": x.device, **options}


def empty_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    return empty(input.shape, **options_of(input, options))


def full_like(input: Tensor, fill_value: float, **options: Unpack[Options]) -> Tensor:
    return full(input.shape, fill_value, **options_of(input, options))


def zeros_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    return full_like(input, 0, **options)


def ones_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    return full_like(input, 1, **options)


def computed(
    array: Array, dtype: Any = None, device: Where = None, requires_grad: bool = False
) -> Tensor:
    """An array that depends on nothing but a call's arguments; its floats default to float32."""
    if dtype is None:
        dtype = float32 if array.dtype == float64 else array.dtype
    array = array.astype(as_dtype(dtype), copy=False)
    return _upload(array, get_device(device)).requires_grad_(requires_grad)


def assign(x: Tensor, values: Any) -> Tensor:
    return x.copy_(computed(np.asarray(values), x.dtype, x.device))


def arange(
    start: float, end: float | None = None, step: float = 1, **options: Unpack[Options]
) -> Tensor:
    bounds = (0, start) if end is None else (start, end)
    return computed(np.arange(bounds[0], bounds[1], step), **options)


def linspace(start: float, end: float, steps: int, **options: Unpack[Options]) -> Tensor:
    return computed(np.linspace(start, end, steps), **options)


def eye(n: int, m: int | None = None, **options: Unpack[Options]) -> Tensor:
    return computed(np.eye(n, m), **options)
