"""New tensors, from host data or from nothing."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from math import ceil, prod
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict, Unpack

import numpy as np

from pycnn import core, dtypes
from pycnn.backends import Device, get_device
from pycnn.core import layout, sharing
from pycnn.core.context import context
from pycnn.core.mapping import number, promoted, require_fit, result_type
from pycnn.core.storage import Storage, allocate, filling, run
from pycnn.dtypes import Array, DType, float32, float64
from pycnn.problems import Shape

if TYPE_CHECKING:
    from pycnn.core.tensor import Tensor

Where: TypeAlias = str | Device | None


class Options(TypedDict, total=False):
    dtype: Any
    device: Where
    requires_grad: bool
    pin_memory: bool  # a hint, which changes nothing


@lru_cache(64)
def as_dtype(dtype: Any) -> DType:
    native = np.dtype(dtype).newbyteorder("=")
    if native not in dtypes.ALL:
        known = ", ".join(map(str, dtypes.ALL))
        raise TypeError(f"A tensor cannot hold {native}. Convert the data to one of {known}.")
    return dtypes.ALL[dtypes.ALL.index(native)]


def tensor(
    data: Any,
    dtype: Any = None,
    device: Where = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """A copy of the data. An array keeps its dtype, and Python's floats become float32."""
    if isinstance(data, core.Tensor):
        copy = data.detach().to(device=device, dtype=dtype, copy=True)
        return copy.requires_grad_(requires_grad)
    array = np.asarray(data)
    if not isinstance(data, np.ndarray) and dtype is None and array.dtype.kind in "fO":
        dtype = _inferred(data)
    elif dtype is not None and array.size and array.dtype.kind == "i":
        for extreme in (array.min(), array.max()):
            require_fit(int(extreme), as_dtype(dtype))
    array = array.astype(as_dtype(array.dtype if dtype is None else dtype), copy=False)
    return _upload(array, get_device(device)).requires_grad_(requires_grad)


def _inferred(data: Any) -> DType:
    """The type of nested lists with floats. Arrays, tensors and NumPy's scalars keep their own."""

    def types(item: Any) -> set[DType]:
        if not isinstance(item, Sequence):
            return {item.dtype if hasattr(item, "dtype") else result_type(number(item))}
        plain = set(map(type, item)) <= {float}
        return {float32} if plain else set().union(*map(types, item))

    return promoted([((1,), dtype) for dtype in types(data)])


def as_tensor(data: Any, dtype: Any = None, device: Where = None) -> Tensor:
    """A tensor as it is, or an array's own memory, if it has that dtype and device; else a copy."""
    if isinstance(data, core.Tensor):
        return data.to(device=device, dtype=dtype)
    same_type = isinstance(data, np.ndarray) and (dtype is None or data.dtype == dtype)
    if same_type and (device is None or get_device(device).type == "cpu"):
        return sharing.from_array(data, get_device(device))
    return tensor(data, dtype, device)


def legacy(dtype: DType, *args: Any) -> Tensor:
    """PyTorch's oldest constructors take either sizes or nested lists of values."""
    if all(isinstance(each, int | np.integer) for each in args):
        return empty(args or 0, dtype=dtype)
    if len(args) > 1 or not isinstance(args[0], list | range):
        raise TypeError(
            "Make a tensor with pycnn.tensor(values) or pycnn.empty(*sizes). Here a tuple could "
            "be either, and an array or tensor would be shared in PyTorch."
        )
    return tensor(args[0], dtype)


def is_tensor(obj: object) -> bool:
    return isinstance(obj, core.Tensor)


def from_numpy(array: Array) -> Tensor:
    """On the CPU, the array's own memory. If that is not the default device, a read-only copy."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"from_numpy: expected an array, not {type(array).__name__}.")
    return sharing.from_array(array, get_device())


def _upload(array: Array, device: Device) -> Tensor:
    storage = Storage(device, device.upload(layout.to_stored(array)))
    result = core.Tensor(storage, array.shape, as_dtype(array.dtype))
    # Each replay starts from a copy, in case the function goes on to change it in place.
    return result if context.recorder is None else result.clone()


def checked_shape(sizes: tuple[Any, ...]) -> Shape:
    shape = layout.as_shape(sizes)
    if min(shape, default=0) < 0:
        raise ValueError(f"A shape cannot have a negative size, as {shape} does.")
    return shape


def empty(
    *sizes: Any,
    size: Sequence[int] = (),
    dtype: Any = None,
    device: Where = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    shape, dtype = checked_shape(sizes or (size,)), as_dtype(float32 if dtype is None else dtype)
    storage = allocate(get_device(device), prod(shape) * dtype.itemsize)
    return core.Tensor(storage, shape, dtype).requires_grad_(requires_grad)


def full(
    size: Any,
    fill_value: Tensor | float,
    *,
    dtype: Any = None,
    device: Where = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    fill_value = fill_value.item() if isinstance(fill_value, core.Tensor) else number(fill_value)
    if dtype is None:
        dtype = result_type(fill_value)
    shape, dtype = checked_shape((size,)), as_dtype(dtype)
    require_fit(fill_value, dtype)
    (storage,) = run(filling(prod(shape), dtype, fill_value), get_device(device))
    return core.Tensor(storage, shape, dtype).requires_grad_(requires_grad)


def zeros(*sizes: Any, size: Sequence[int] = (), **options: Unpack[Options]) -> Tensor:
    return full(layout.as_shape(sizes or (size,)), 0.0, **options)


def ones(*sizes: Any, size: Sequence[int] = (), **options: Unpack[Options]) -> Tensor:
    return full(layout.as_shape(sizes or (size,)), 1.0, **options)


def options_of(x: Tensor, options: Mapping[str, Any]) -> Options:
    given: Any = {name: value for name, value in options.items() if value is not None}
    return {"dtype": x.dtype, "device": x.device} | given


def _like(make: Any) -> Callable[..., Tensor]:
    """A method such as `new_zeros`, whose tensor gives the default type and device."""
    return lambda self, *args, **options: make(*args, **options_of(self, options))


def _ordered_like(input: Tensor, x: Tensor, memory_format: str) -> Tensor:
    if dims := layout.format_order(memory_format, x.ndim):
        own = layout.Strided(x.shape, layout.dense_strides(x.shape, dims))
        x.layout = layout.simplest(own, own)
    else:
        x.layout = layout.of_result(x.shape, [(x.shape, input.layout)])
    return x


def empty_like(
    input: Tensor, *, memory_format: str = "preserve_format", **options: Unpack[Options]
) -> Tensor:
    return _ordered_like(input, empty(input.shape, **options_of(input, options)), memory_format)


def full_like(
    input: Tensor,
    fill_value: float,
    *,
    memory_format: str = "preserve_format",
    **options: Unpack[Options],
) -> Tensor:
    x = full(input.shape, fill_value, **options_of(input, options))
    return _ordered_like(input, x, memory_format)


def zeros_like(input: Tensor, **options: Any) -> Tensor:
    return full_like(input, 0, **options)


def ones_like(input: Tensor, **options: Any) -> Tensor:
    return full_like(input, 1, **options)


def computed(
    array: Array,
    dtype: Any = None,
    device: Where = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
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
    first, last, step = (x.item() if hasattr(x, "item") else x for x in (*bounds, step))
    natural = result_type(first, last, step)
    dtype = options["dtype"] = as_dtype(
        natural if options.get("dtype") is None else options["dtype"]
    )
    if dtype == dtypes.int64:  # PyTorch cuts fractions off first, but counts by them in other types
        first, last, step = int(first), int(last), int(step)
    if not step or (last - first) * step < 0:
        raise ValueError(f"arange: steps of {step} do not lead from {first} to {last}.")
    count = ceil((last - first) / step)
    if dtype in dtypes.INTEGERS:
        first, step = int(first), int(step)
    return computed(first + step * np.arange(count), **options)


def linspace(start: float, end: float, steps: int, **options: Unpack[Options]) -> Tensor:
    return computed(np.linspace(float(start), float(end), steps), **options)


def eye(n: int, m: int | None = None, **options: Unpack[Options]) -> Tensor:
    return computed(np.eye(n, m), **options)


new_tensor, new_empty, new_full, new_zeros, new_ones = map(
    _like, (tensor, empty, full, zeros, ones)
)
