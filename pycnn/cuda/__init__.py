"""The calls of `torch.cuda` with which scripts choose, seed, time and empty a device."""

from pycnn.backends import DeviceUnavailable, get_device
from pycnn.backends.cuda import OPEN_GPUS
from pycnn.core.random import seed_device
from pycnn.cuda import amp  # noqa: F401


def is_available() -> bool:
    try:
        get_device("cuda")
    except DeviceUnavailable:
        return False
    return True


def device_count() -> int:
    if not is_available():
        return 0
    import cupy

    return cupy.cuda.runtime.getDeviceCount()


def manual_seed(seed: int) -> None:
    """Restarts the first GPU's random numbers, if there is one."""
    if is_available():
        seed_device(seed, get_device("cuda"))


def manual_seed_all(seed: int) -> None:
    """Restarts the random numbers of the first GPU, and of any other that is in use."""
    for gpu in list(OPEN_GPUS) if is_available() else ():
        seed_device(seed, gpu)


def synchronize(device: str = "cuda") -> None:
    get_device(device).synchronize()


def empty_cache() -> None:
    """Gives the driver the memory that each open GPU keeps for reuse."""
    for gpu in list(OPEN_GPUS):
        gpu.empty_cache()
