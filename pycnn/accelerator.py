"""The calls of `torch.accelerator`. The only accelerator is CUDA."""

from pycnn.backends import Device, get_device
from pycnn.cuda import device_count, empty_cache, is_available, synchronize

__all__ = ["current_accelerator", "device_count", "empty_cache", "is_available", "synchronize"]


def current_accelerator(check_available: bool = False) -> Device | None:
    return get_device("cuda") if is_available() else None
