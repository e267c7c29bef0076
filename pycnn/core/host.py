"""The host's threads, and functions that wait for the device."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from pycnn.backends import get_device
from pycnn.core import layout
from pycnn.core.context import context
from pycnn.core.recorder import interrupt_recording
from pycnn.dtypes import Array

if TYPE_CHECKING:
    from pycnn.core.creation import Where
    from pycnn.core.tensor import Tensor


def get_num_threads() -> int:
    interrupt_recording("reading the number of threads")
    return get_device("cpu").describe()["threads"]


def set_num_threads(count: int) -> None:
    """How many threads the CPU's kernels use. What is compiled already stays as it is."""
    if count < 1:
        raise ValueError(f"The number of threads must be 1 or more, not {count}.")
    interrupt_recording("setting the number of threads")
    cpu: Any = get_device("cpu")
    cpu.target = cpu.target._replace(threads=count)
    cpu.forget_plans()


def synchronize(device: Where = None) -> None:
    """Waits for a device's work, and raises any error that it has met."""
    interrupt_recording("waiting for the device")
    get_device(device).synchronize()


def announce_read(x: Tensor) -> None:
    interrupt_recording("reading a tensor's value on the host")
    if context.tracer is not None:
        context.tracer.read(x)


def read(x: Tensor) -> Array:
    """A copy of the values, in row-major order."""
    announce_read(x)
    return layout.from_stored(x.storage.read(layout.stored_shape(x.shape), x.dtype))


def tolist(x: Tensor) -> Any:
    return read(x).tolist()


def item(x: Tensor) -> Any:
    if x.numel() != 1:
        raise ValueError(f"A tensor of shape {x.shape} is not a single value.")
    return read(x).item()


def describe(x: Tensor) -> str:
    values = np.array2string(read(x), precision=4, separator=", ", prefix="tensor(")
    tracked = ", requires_grad=True" if x.requires_grad else ""
    return f"tensor({values}, dtype={x.dtype}, device='{x.device}'{tracked})"


def equal(input: Tensor, other: Tensor) -> bool:
    return input.shape == other.shape and bool((input == other).all())


def isclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    a, b = (x.detach() if x.is_floating_point() else x.double() for x in (input, other))
    gap = (a - b).abs()
    near = ((gap <= b.abs() * rtol + atol) & gap.isfinite()) | (input == other)
    return near | (a.isnan() & b.isnan()) if equal_nan else near


def allclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    return bool(isclose(input, other, rtol, atol, equal_nan).all())
