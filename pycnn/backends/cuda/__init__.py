"""The CUDA back end: on a GPU through CuPy, or on the simulator."""

from importlib.util import find_spec
from typing import TYPE_CHECKING
from weakref import WeakSet

from pycnn.backends import Device, DeviceUnavailable
from pycnn.backends.cuda.arch import ARCHS

if TYPE_CHECKING:
    from pycnn.backends.cuda.gpu import Gpu

OPEN_GPUS: "WeakSet[Gpu]" = WeakSet()

_GET_CUDA = (
    "Install it with `pip install 'pycnn[cuda13]'`, or 'pycnn[cuda12]' for a driver older than 580."
)
_OLDEST_NVRTC = 12, 4  # earlier ones cannot compile signature.cuh


def open_device(name: str) -> Device:
    """The device "cuda:N" or "sim:sm_XX". Where a package is missing, nothing heavy is imported."""
    kind, _, which = name.partition(":")
    if kind == "cuda":
        _require(name, "cupy", _GET_CUDA)
        _require_nvrtc(name, _GET_CUDA)
        from pycnn.backends.cuda.gpu import Gpu

        OPEN_GPUS.add(gpu := Gpu(int(which)))
        return gpu
    if which not in ARCHS:
        raise ValueError(f"The simulator has no architecture {which!r}: use one of {list(ARCHS)}.")
    advice = "Install it with `pip install 'pycnn[sim]'`."
    _require(name, "numba", advice)
    _require_nvrtc(name, advice)
    from pycnn.backends.cuda.simulated import SimulatedGpu

    return SimulatedGpu(ARCHS[which])


def pci_addresses() -> list[str]:
    """Of the GPUs that this process sees, by ordinal. None of them is opened."""
    try:
        from cupy.cuda import runtime

        return [runtime.deviceGetPCIBusId(each) for each in range(runtime.getDeviceCount())]
    except (ImportError, OSError, RuntimeError):  # opening a GPU says what is wrong
        return []


def _require(name: str, package: str, advice: str) -> None:
    if find_spec(package) is None:
        raise DeviceUnavailable(f"The device {name} needs the package {package}. {advice}")


def _require_nvrtc(name: str, advice: str) -> None:
    try:
        from pycnn.backends.cuda import compiler

        found = compiler.version()
    except (ImportError, RuntimeError) as error:
        raise DeviceUnavailable(f"The device {name} needs NVRTC. {advice} ({error})") from error
    if found < _OLDEST_NVRTC:
        oldest, installed = ("{}.{}".format(*each) for each in (_OLDEST_NVRTC, found))
        raise DeviceUnavailable(
            f"The device {name} needs NVRTC {oldest} or later, but found {installed}. {advice}"
        )
