"""Facts about this machine and its software, for `pycnn info` and for reports."""

import platform
from contextlib import suppress
from functools import cache
from importlib import metadata
from typing import Any

from pycnn.backends import DeviceUnavailable, get_device

_PACKAGES = (
    "pycnn",
    "numpy",
    "cupy-cuda13x",
    "cupy-cuda12x",
    "cuda-bindings",
    "nvidia-cuda-nvrtc",
    "nvidia-cuda-nvrtc-cu12",
    "numba",
    "torch",
    "nvidia-cudnn-cu13",
    "nvidia-cudnn-cu12",
)


@cache
def versions() -> dict[str, str]:
    """Of Python, and of the installed packages that bear on speed."""
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def survey(device: str | None = None) -> dict[str, Any]:
    """Each kind of device, or why it is missing; and the one named, which must exist."""
    chosen = get_device(device)
    names = [name for name in ("cpu", "cuda", "sim") if name != chosen.type]
    return {
        "device": chosen.name,
        "devices": {name: _described(name) for name in (chosen.name, *names)},
        "platform": platform.platform(),
        "versions": versions(),
        "cache": _cache(),
    }


def _described(name: str) -> dict[str, Any]:
    try:
        return {"available": True, **get_device(name).describe()}
    except (DeviceUnavailable, ImportError) as error:  # such as a Numba too old for NumPy
        return {"available": False, "reason": str(error)}


def _cache() -> dict[str, Any]:
    from pycnn.backends.cuda.cache import folder

    sizes = [path.stat().st_size for path in folder().glob("*/*.json.gz")]
    return {"folder": str(folder()), "entries": len(sizes), "bytes": sum(sizes)}
