"""The host's threads, and functions that wait for the device."""

from typing import Any

from pycnn.backends import get_device
from pycnn.core.context import no_grad
from pycnn.core.creation import Where
from pycnn.core.recorder import refuse_recording
from pycnn.core.tensor import Tensor


def get_num_threads() -> int:
    return get_device("cpu").describe()["threads"]


def set_num_threads(count: int) -> None:
    """How many threads the CPU's kernels use. What is compiled already stays as it is."""
    if count < 1:
        raise ValueError(f"The number of threads must be 1 or more, not {count}.")
    cpu: Any = get_device("cpu")
    cpu.target = cpu.target._replace(threads=count)
    cpu.forget_plans()


def synchronize(device: Where = None) -> None:
    """Waits for a device's work, and raises any error that it has met."""
    refuse_recording("waiting for the device")
    get_device(device).synchronize()


def equal(input: Tensor, other: Tensor) -> bool:
    return input.shape == other.shape and bool((input == other).all())


@no_grad()
def allclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8) -> bool:
    gap = (input - other).abs()
    near = (gap <= other.abs() * rtol + atol) & gap.isfinite()
    return bool((near | (input == other)).all())
