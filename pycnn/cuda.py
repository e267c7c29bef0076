"""The two calls of `torch.cuda` with which scripts choose a device and time it."""

from pycnn.backends import DeviceUnavailable, get_device


def is_available() -> bool:
    try:
        get_device("cuda")
    except DeviceUnavailable:
        return False
    return True


def synchronize(device: str = "cuda") -> None:
    get_device(device).synchronize()
