"""The calls of `torch.cuda` with which scripts choose a device, time it and free its memory."""

from pycnn.backends import DeviceUnavailable, get_device
from pycnn.backends.cuda import OPEN_GPUS


def is_available() -> bool:
    try:
        get_device("cuda")
    except DeviceUnavailable:
        return False
    return True


def synchronize(device: str = "cuda") -> None:
    get_device(device).synchronize()


def empty_cache() -> None:
    """Gives the driver the memory that each open GPU keeps for reuse."""
    for gpu in list(OPEN_GPUS):
        gpu.empty_cache()
