"""Functions that wait for the device."""

from pycnn.backends import get_device
from pycnn.core.context import no_grad, refuse_recording
from pycnn.core.creation import Where
from pycnn.core.tensor import Tensor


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
